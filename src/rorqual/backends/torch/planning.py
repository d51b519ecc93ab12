"""Plans attention on the host: which queries each program takes, and over which keys.

Keys share a softmax in spans at fixed positions, and a query's spans merge in order. So a tile of
queries can be split between programs at the ends of spans, with no change to its bits.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.torch.operands import PlanLimits, WorkItem

Integers = NDArray[np.integer]

# The first spans have the least size. Then every further `DOUBLING` spans have twice that of the
# last, so that a long context needs few partial results.
LEAST_SPAN, DOUBLING = 512, 16
_SIZES = np.array([LEAST_SPAN << max(i // DOUBLING - 1, 0) for i in range(17 * DOUBLING)])
_STARTS = np.array([0, *accumulate(_SIZES.tolist())])
_SHORT = 8  # The tokens of a stream that is decoding or verifying drafts, at most.


def count_spans(keys: int) -> int:
    return int(_STARTS.searchsorted(keys))


def most_items(rows: int, chunks: int, limits: PlanLimits) -> int:
    return min(rows, chunks + rows // limits.tokens) + limits.items


def plan(
    lengths: Sequence[int] | Integers, begins: Integers, ends: Integers, limits: PlanLimits
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Give the `work` and the `slots` of a `Plan`, for chunks of these lengths and their rows."""
    lengths = np.asarray(lengths, int)
    chunk, index = _expand(-(-lengths // limits.tokens))
    count = np.minimum(lengths[chunk] - index * limits.tokens, limits.tokens)
    place = count.cumsum() - count
    begin, end = begins[place], ends[place + count - 1]
    first_span = _STARTS.searchsorted(begin, "right") - 1
    spans = _STARTS.searchsorted(end) - first_span
    pieces = _pieces(end - begin, spans, count, limits)
    kept = np.where(pieces > 1, spans, 0)  # Partial results, for each of a tile's rows.
    slot = (kept * count).cumsum() - kept * count
    items = WorkItem(place, count, chunk, begin, end, _SIZES[first_span], slot, kept)
    if kept.any():
        items = _cut(items, pieces)
    longest_first = (items.first_key - items.end_key).argsort(kind="stable")
    of_rows = kept.repeat(count)
    slots = np.array([of_rows.cumsum() - of_rows, of_rows], np.int32).T.copy()
    return np.array(items, np.int32).T.take(longest_first, 0), slots


def _cut(tiles: WorkItem, pieces: Integers) -> WorkItem:
    """Cut each tile's keys into so many pieces, at the ends of spans."""
    tile, piece = _expand(pieces)
    whole = WorkItem(*np.array(tiles)[:, tile])
    begin, end = whole.first_key, whole.end_key
    cuts = begin + (end - begin) * np.array([piece, piece + 1]) // pieces[tile]
    first, last = np.minimum(_STARTS[_STARTS.searchsorted(cuts)], end)
    first = np.where(piece > 0, first, begin)
    span, tile_span = _STARTS.searchsorted([first, begin], "right") - 1
    slot = whole.slot + span - tile_span
    return whole._replace(first_key=first, end_key=last, span_size=_SIZES[span], slot=slot)


def _pieces(keys: Integers, spans: Integers, tokens: Integers, limits: PlanLimits) -> Integers:
    """Cut each tile into even shares of all the work, as far as there are slots for its results.

    Streams have the first claim, the longest first. Prompts are cut either all or not at all,
    since a step would wait for any that was left whole.
    """
    shares = np.rint(keys * limits.items / max(keys.sum(), 1)).astype(int)
    pieces = np.minimum(np.maximum(shares, 1), spans)
    needed = np.where(pieces > 1, spans * tokens, 0)
    if needed.sum() > limits.slots:
        claims = np.lexsort((-keys, tokens > _SHORT))
        pieces[claims[needed[claims].cumsum() > limits.slots]] = 1
        pieces[tokens > _SHORT] = 1
    return pieces


def _expand(counts: Integers) -> tuple[Integers, Integers]:
    """Give each of so many things its owner, and its number among that owner's."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
