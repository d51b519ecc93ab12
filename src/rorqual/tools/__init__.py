"""Benchmarks, planning, the simulator and traces. None of it is on a request's path."""
