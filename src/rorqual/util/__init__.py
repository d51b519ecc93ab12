"""Plumbing that knows nothing of inference: units, files, threads and the host."""
