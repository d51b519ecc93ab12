"""GGUF files, presented as the checkpoints that they were converted from."""
