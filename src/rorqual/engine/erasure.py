"""Erasure of what an engine holds in memory for some tenants."""

from collections.abc import Callable

from rorqual.engine.loop import StepLoop


def erase(loop: StepLoop, selects: Callable[[str], bool]) -> None:
    """Forget the tenants' pages and replies. Their sequences have just been cancelled."""
    raise NotImplementedError
