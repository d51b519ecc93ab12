"""Turns requests into steps for a back end, and their results into events."""

from rorqual.engine.engine import Engine

__all__ = ["Engine"]
