"""Erasure of what an engine holds in memory for some tenants."""

from collections.abc import Callable

from rorqual.engine.loop import StepLoop


def erase(loop: StepLoop, selects: Callable[[str], bool]) -> None:
    """Forget the tenants' pages and replies. Their sequences have just been cancelled.

    A step in flight may still write to those pages, but steps run in order, so they can be reused.
    """
    loop.transfers.erase(selects)
    loop.scheduler.pool.erase(selects)  # Window pages go with the pages that they are found by.
    if loop.speculator:
        loop.speculator.replies.erase(selects)
