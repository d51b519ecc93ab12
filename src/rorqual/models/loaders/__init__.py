"""The readers of checkpoints: the hub, safetensors and GGUF."""
