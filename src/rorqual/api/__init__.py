"""The HTTP front: one file for each wire format, over the shared pipeline."""
