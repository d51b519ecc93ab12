"""Attention over pages of keys and values.

Keys share a softmax in spans at fixed positions, and spans merge in order. With few queries, each
span has a program of its own; with many, one program takes them in turn. The arithmetic is the
same, and a key that a query does not see changes nothing for it.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from rorqual.backends.torch.kernels.caching import PAGE_TOKENS, SCALE_BLOCK, shape_of
from rorqual.backends.torch.kernels.formats import load_rows, spread, store_rows
from rorqual.backends.torch.kernels.launching import NARROW, Kernel, blocks, dot, inline, padded
from rorqual.backends.torch.operands import Heads, KeyRanges, Tiles

SPAN = tl.constexpr(256)
NOTHING = tl.constexpr(-1e30)  # The peak of no keys. Two infinities would differ by NaN.
LOG2_E = tl.constexpr(math.log2(math.e))
BUSY = 512  # So many programs keep a large GPU busy.
_MOST_PARTIAL_FLOATS = 1 << 25
_TAIL = tl.constexpr(4)  # A partial result ends with its peak and total, and stays aligned.


def attend(
    queries: Tensor,
    cache: Heads,
    ranges: KeyRanges,
    tiles: Tiles,
    scale: float,
    sinks: Tensor | None,
    value_dim: int,
) -> Tensor:
    rows, heads, dim = queries.shape
    out = queries.new_empty(rows, heads * value_dim, dtype=NARROW)
    group, width = heads // cache.kv_heads, padded(value_dim, SCALE_BLOCK.value)
    height, keys = (64, 64) if width <= 128 else (16, 32)  # Two sums must fit the registers.
    grid = (len(tiles.bounds), cache.kv_heads * blocks(tiles.longest * group, height))
    everything = ranges.block_tables.shape[1] * PAGE_TOKENS.value
    spans = min(blocks(ranges.reach, SPAN.value) + 1, blocks(everything, SPAN.value))
    floats = rows * heads * spans * (width + _TAIL.value)
    apart = spans > 1 and math.prod(grid) < BUSY and floats <= _MOST_PARTIAL_FLOATS
    partials = queries.new_empty(floats if apart else 1, dtype=torch.float32)
    shape = {"HEADS": heads, "VALUE_DIM": value_dim, "WIDTH": width}
    _attend(
        (*grid, spans if apart else 1),
        *(out, partials, queries, *cache, sinks, *ranges[:4], ranges.selected),
        *(tiles.order, tiles.bounds, ranges.block_tables.shape[1]),
        *(spans, int(apart), scale * LOG2_E.value),
        SELECTED=0 if ranges.selected is None else ranges.selected.shape[1],
        KV_HEADS=cache.kv_heads,
        SHARED=cache.rows.shape[1] == 1,
        REST_WIDTH=padded(dim - value_dim, SCALE_BLOCK.value),
        HEIGHT=height,
        KEYS=keys,
        **shape,
        **shape_of(cache),
        num_warps=4 if width <= 64 else 8,
        num_stages=2,
    )
    if apart:
        grid = (rows, blocks(heads, 4))
        _merge_spans(
            grid, out, partials, sinks, ranges.begins, ranges.ends, spans, HEIGHT=4, **shape
        )
    return out


@Kernel
def _attend(
    out: tl.tensor,
    partials: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,
    tables: tl.tensor,
    chunks: tl.tensor,
    begins: tl.tensor,
    ends: tl.tensor,
    selected: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    table_width: tl.int32,
    spans: tl.int32,
    apart: tl.int32,  # No constant, so that both ways share the instructions of their sums.
    scale: tl.float32,
    SELECTED: tl.constexpr,  # The positions in a row of `selected`.
    KV_HEADS: tl.constexpr,
    SHARED: tl.constexpr,  # A key starts with its value.
    REST_WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    REST: tl.constexpr = DIM - VALUE_DIM
    kv_head, first_pair = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS * HEIGHT
    order += tl.load(tiles + 2 * tl.program_id(0))
    count = tl.load(tiles + 2 * tl.program_id(0) + 1)
    if first_pair >= count * GROUP:
        return
    pair = first_pair + tl.arange(0, HEIGHT)  # Of a token and a query head.
    row, live = tl.load(order + tl.minimum(pair // GROUP, count - 1)), pair < count * GROUP
    head = kv_head * GROUP + pair % GROUP
    query = (row * HEADS + head).to(tl.int64)
    begin, end = tl.load(begins + row), tl.load(ends + row)
    lowest, highest = tl.min(begin), tl.max(end)
    table = tables + tl.load(chunks + tl.load(order)) * table_width
    q = load_rows(queries + query * DIM, live, VALUE_DIM, WIDTH)
    if SHARED:
        q_rest = load_rows(queries + query * DIM + VALUE_DIM, live, REST, REST_WIDTH)

    first_span, end_span = lowest // SPAN + tl.program_id(2), tl.cdiv(highest, SPAN)
    if apart != 0:
        end_span = tl.minimum(end_span, first_span + 1)
    mix, peak, total = begin_softmax(sinks, head, live, WIDTH)
    for span in range(first_span, end_span):
        span_mix, span_peak, span_total = begin_softmax(None, head, live, WIDTH)
        start = tl.maximum(span * SPAN, lowest // KEYS * KEYS)
        for first in range(start, tl.minimum((span + 1) * SPAN, highest), KEYS):
            key = first + tl.arange(0, KEYS)
            held = (lowest <= key) & (key < highest)
            position = key
            if selected is not None:
                position = tl.load(selected + tl.load(order) * SELECTED + key, held, 0)
            page = tl.load(table + position // PAGE_TOKENS, held, 0).to(tl.int64)
            slot = kv_head * PAGE_TOKENS + position % PAGE_TOKENS
            place = (page * PAGE_STRIDE, page * SCALES_STRIDE, held)
            k = _read(cache, scales, place, slot, 0, VALUE_DIM, WIDTH, DIM).to(q.dtype)
            scores = dot(q, tl.trans(k))
            if SHARED:
                rest = _read(cache, scales, place, slot, VALUE_DIM, REST, REST_WIDTH, DIM)
                scores, v = dot(q_rest, tl.trans(rest.to(q.dtype)), scores), k
            else:
                slot += KV_HEADS * PAGE_TOKENS
                v = _read(cache, scales, place, slot, 0, VALUE_DIM, WIDTH, DIM).to(q.dtype)
            seen = (begin[:, None] <= key[None, :]) & (key[None, :] < end[:, None])
            span_mix, span_peak, span_total = add_keys(
                span_mix, span_peak, span_total, scores * scale, seen, v
            )
        if apart == 0:
            mix, peak, total = _merged(mix, peak, total, span_mix, span_peak, span_total)
        else:
            partial = partials + (query * spans + span - begin // SPAN) * (WIDTH + _TAIL)
            mine = live & (begin < (span + 1) * SPAN) & (span * SPAN < end)
            store_rows(partial, span_mix, mine, WIDTH)
            tl.store(partial + WIDTH, span_peak, mine)
            tl.store(partial + WIDTH + 1, span_total, mine)
    if apart == 0:
        store_rows(out + query * VALUE_DIM, tl.div_rn(mix, total[:, None]), live, VALUE_DIM)


@Kernel
def _merge_spans(
    out: tl.tensor,
    partials: tl.tensor,
    sinks: tl.tensor,
    begins: tl.tensor,
    ends: tl.tensor,
    spans: tl.int32,
    HEIGHT: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
    query, live = row * HEADS + head, head < HEADS
    mix, peak, total = begin_softmax(sinks, head, live, WIDTH)
    for span in range(tl.cdiv(tl.load(ends + row), SPAN) - tl.load(begins + row) // SPAN):
        partial = partials + (query * spans + span) * (WIDTH + _TAIL)
        span_mix = load_rows(partial, live, WIDTH, WIDTH)
        span_peak = tl.load(partial + WIDTH, live, 0.0)
        span_total = tl.load(partial + WIDTH + 1, live, 1.0)
        mix, peak, total = _merged(mix, peak, total, span_mix, span_peak, span_total)
    store_rows(out + query * VALUE_DIM, tl.div_rn(mix, total[:, None]), live, VALUE_DIM)


@inline
def begin_softmax(
    sinks: tl.tensor, head: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Start an online softmax: the weighted values, the top score, and the sum of weights."""
    if sinks is None:
        peak, total = tl.full(head.shape, NOTHING, tl.float32), tl.zeros(head.shape, tl.float32)
    else:
        peak, total = tl.load(sinks + head, live, 0.0) * LOG2_E, tl.full(head.shape, 1, tl.float32)
    return tl.zeros((head.shape[0], WIDTH), tl.float32), peak, total


@inline
def add_keys(
    mix: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    scores: tl.tensor,
    seen: tl.tensor,
    values: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    scores = tl.where(seen, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    fade, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
    mix = dot(weights.to(values.dtype), values, mix * fade[:, None])
    return mix, higher, total * fade + tl.sum(weights, 1)


@inline
def _merged(
    mix: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    next_mix: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    higher = tl.maximum(peak, next_peak)
    a, b = tl.exp2(peak - higher), tl.exp2(next_peak - higher)
    return mix * a[:, None] + next_mix * b[:, None], higher, total * a + next_total * b


@inline
def _read(
    cache: tl.tensor,
    scales: tl.tensor,
    place: tl.tuple,
    slot: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    page, scales_page, held = place
    x = load_rows(cache + page + slot * DIM + FIRST, held, COUNT, WIDTH)
    if scales is not None:
        steps = scales + scales_page + slot * tl.cdiv(DIM, SCALE_BLOCK) + FIRST // SCALE_BLOCK
        steps = load_rows(steps, held, (COUNT - 1) // SCALE_BLOCK + 1, WIDTH // SCALE_BLOCK)
        x = x.to(tl.float32) * spread(steps.to(tl.float32), SCALE_BLOCK)
    return x
