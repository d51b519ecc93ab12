"""Starts the processes of workers and ranks: directly on this machine, or through Ray."""
