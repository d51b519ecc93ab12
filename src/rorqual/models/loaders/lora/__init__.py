"""LoRA adapters as PEFT saves them, merged into a checkpoint's tensors as those are read."""
