"""From a conversation to token ids, through a model's chat template."""
