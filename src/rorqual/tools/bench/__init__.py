"""Measuring a model on this machine, beside what its memory and arithmetic would allow."""
