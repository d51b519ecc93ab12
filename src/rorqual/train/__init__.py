"""Training a DSpark drafter on a model's own replies. It needs the extra `torch`."""
