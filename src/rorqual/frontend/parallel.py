"""Shares the tokenising of a long prompt among cores. The library works without the GIL."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from rorqual.util import host
from rorqual.util.cancellation import checkpoint, in_this_scope

SHARE = 2**14  # Characters that are worth another thread; some 5 ms of work.
_MOST_THREADS = 8  # Python's own part of the work leaves little for more.

Encoder = Callable[[str], list[int]]


def encode_each(encode: Encoder, texts: Sequence[str]) -> list[list[int]]:
    """Tokenise texts on this thread, and on any helpers that are free. It waits for no other's."""
    results: list[list[int]] = [[]] * len(texts)
    left = deque(enumerate(texts))

    def work() -> None:
        while item := _take(left):
            checkpoint()
            results[item[0]] = encode(item[1])

    threads = min(sum(map(len, texts)) // SHARE, len(texts), _threads())
    helping = [_helpers().submit(in_this_scope(work)) for _ in range(threads - 1)]
    try:
        work()
    finally:
        left.clear()
        begun = [helper for helper in helping if not helper.cancel()]
    for helper in begun:
        helper.result()
    return results


def _take(left: deque[tuple[int, str]]) -> tuple[int, str] | None:
    with suppress(IndexError):
        return left.popleft()
    return None


@cache
def _threads() -> int:
    return min(host.usable_cores(), _MOST_THREADS)


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_threads() - 1, "rorqual-tokenise")
