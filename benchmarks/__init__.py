"""Rorqual beside its peers and this machine's limits. Run `python -m benchmarks --help`."""
