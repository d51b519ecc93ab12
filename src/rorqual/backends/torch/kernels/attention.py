"""Attention over pages of keys and values.

A program takes one item of a plan (`planning.py`) and one KV head. If the item has all of its
tile's keys, the program merges their spans in order. If not, it leaves each span's result for a
second kernel. The arithmetic is the same, and a key that a query does not see changes nothing.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from rorqual.backends.torch import planning
from rorqual.backends.torch.kernels import tiling
from rorqual.backends.torch.kernels.caching import PAGE_TOKENS, SCALE_BLOCK, shape_of
from rorqual.backends.torch.kernels.formats import load_rows, spread, store_rows
from rorqual.backends.torch.kernels.launching import (
    NARROW,
    Kernel,
    await_inputs,
    blocks,
    dot,
    inline,
    padded,
)
from rorqual.backends.torch.operands import Heads, HeadShape, KeyRanges, Plan, PlanLimits, WorkItem

NOTHING = tl.constexpr(-1e30)  # The peak of no keys. Two infinities would differ by NaN.
LOG2_E = tl.constexpr(math.log2(math.e))
BUSY = 512  # So many programs keep a large GPU busy.
_MOST_PARTIAL_FLOATS = 1 << 26
_TAIL = tl.constexpr(16)  # A partial result ends with its peak and total, and stays aligned.
_ITEM_FIELDS, _DOUBLING = tl.constexpr(len(WorkItem._fields)), tl.constexpr(planning.DOUBLING)


def plan_limits(shape: HeadShape, rows: int) -> PlanLimits:
    tile = tiling.for_attention(shape, rows)
    tokens = max(tile.height // (shape.heads // shape.kv_heads), 1)
    slots = _MOST_PARTIAL_FLOATS // (shape.heads * (_width(shape.value_dim) + _TAIL.value))
    return PlanLimits(tokens, blocks(BUSY, _programs(shape, tile)), slots)


def attend(
    queries: Tensor,
    cache: Heads,
    ranges: KeyRanges,
    plan: Plan,
    scale: float,
    sinks: Tensor | None,
    value_dim: int,
) -> Tensor:
    rows, heads, dim = queries.shape
    shape, width = HeadShape(heads, cache.kv_heads, dim, value_dim), _width(value_dim)
    tile = tiling.for_attention(shape, rows)
    out = queries.new_empty(rows, heads * value_dim, dtype=NARROW)
    floats = max(plan.capacity, 1) * heads * (width + _TAIL.value)
    partials = queries.new_empty(floats, dtype=torch.float32)
    constants = {"HEADS": heads, "VALUE_DIM": value_dim, "WIDTH": width}
    _attend(
        (_programs(shape, tile), len(plan.work)),
        *(out, partials, queries, *cache, sinks, ranges.block_tables, ranges.begins, ranges.ends),
        *(ranges.selected, plan.order, plan.work, ranges.block_tables.shape[1]),
        scale * LOG2_E.value,
        SELECTED=0 if ranges.selected is None else ranges.selected.shape[1],
        KV_HEADS=cache.kv_heads,
        SHARED=cache.rows.shape[1] == 1,
        REST_WIDTH=_width(dim - value_dim),
        HEIGHT=tile.height,
        KEYS=tile.keys if cache.scales is None else max(tile.keys // 2, 16),  # Widening takes room.
        VALUES=min(tile.values, width),
        **constants,
        **shape_of(cache),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if plan.capacity:
        grid = (rows, blocks(heads, 4))
        _merge_spans(grid, out, partials, sinks, plan.slots, HEIGHT=4, **constants)
    return out


def _width(channels: int) -> int:
    return padded(channels, SCALE_BLOCK.value)


def _programs(shape: HeadShape, tile: tiling.AttentionTile) -> int:
    """Count those of one item. A token's heads, and its values, may need several tiles."""
    tiles = blocks(shape.heads // shape.kv_heads, tile.height)
    return shape.kv_heads * tiles * blocks(shape.value_dim, tile.values)


@Kernel
def _attend(
    out: tl.tensor,
    partials: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,
    tables: tl.tensor,
    begins: tl.tensor,
    ends: tl.tensor,
    selected: tl.tensor,
    order: tl.tensor,
    work: tl.tensor,
    table_width: tl.int32,
    scale: tl.float32,
    SELECTED: tl.constexpr,  # The positions in a row of `selected`.
    KV_HEADS: tl.constexpr,
    SHARED: tl.constexpr,  # A key starts with its value.
    REST_WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,  # The channels of a result that one program sums.
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
) -> None:
    await_inputs()
    GROUP: tl.constexpr = HEADS // KV_HEADS
    REST: tl.constexpr = DIM - VALUE_DIM
    PARTS: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    item = work + tl.program_id(1) * _ITEM_FIELDS
    order, count = order + tl.load(item), tl.load(item + 1)
    table = tables + tl.load(item + 2) * table_width
    lowest, highest, span_size = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    result, spans = tl.load(item + 6), tl.load(item + 7)
    if lowest >= highest:
        return
    kv_head = tl.program_id(0) // PARTS % KV_HEADS
    channel = tl.program_id(0) % PARTS * VALUES if PARTS > 1 else 0
    # Pairs of a token and a query head.
    pair = tl.program_id(0) // (PARTS * KV_HEADS) * HEIGHT + tl.arange(0, HEIGHT)
    row, live = tl.load(order + tl.minimum(pair // GROUP, count - 1)), pair < count * GROUP
    head = kv_head * GROUP + pair % GROUP
    query = row * HEADS + head
    begin, end = tl.load(begins + row), tl.load(ends + row)
    latest_begin, earliest_end = tl.max(begin), tl.min(end)
    q = load_rows(queries + query * DIM, live, VALUE_DIM, WIDTH)
    if SHARED:
        q_rest = load_rows(queries + query * DIM + VALUE_DIM, live, REST, REST_WIDTH)

    mix, peak, total = begin_softmax(sinks, head, live, VALUES)
    span_mix, span_peak, span_total = begin_softmax(None, head, live, VALUES)
    span_end = (lowest // span_size + 1) * span_size
    # Addresses that were worked out before the loop would take the registers that its sums need.
    for first in tl.range(lowest // KEYS * KEYS, highest, KEYS, disable_licm=True):
        key = first + tl.arange(0, KEYS)
        held = (lowest <= key) & (key < highest)
        position = key
        if selected is not None:
            position = tl.load(selected + tl.load(order) * SELECTED + key, held, 0)
        page = tl.load(table + position // PAGE_TOKENS, held, 0).to(tl.int64)
        slot = kv_head * PAGE_TOKENS + position % PAGE_TOKENS
        place = (page * PAGE_STRIDE, page * SCALES_STRIDE, held)
        k = _read(cache, scales, place, slot, 0, VALUE_DIM, WIDTH, DIM, q.dtype)
        scores = dot(q, tl.trans(k))
        if SHARED:
            rest = _read(cache, scales, place, slot, VALUE_DIM, REST, REST_WIDTH, DIM, q.dtype)
            scores = dot(q_rest, tl.trans(rest), scores)
        else:
            slot += KV_HEADS * PAGE_TOKENS
        if SHARED and PARTS == 1:
            v = k
        else:
            v = _read(
                cache, scales, place, slot, channel, VALUE_DIM - channel, VALUES, DIM, q.dtype
            )
        if (first < latest_begin) | (earliest_end < first + KEYS):
            seen = (begin[:, None] <= key[None, :]) & (key[None, :] < end[:, None])
            scores = tl.where(seen, scores, float("-inf"))
        span_mix, span_peak, span_total = add_keys(
            span_mix, span_peak, span_total, scores, scale, v
        )

        if first + KEYS >= tl.minimum(span_end, highest):
            if spans == 0:
                mix, peak, total = _merged(mix, peak, total, span_mix, span_peak, span_total)
            else:
                own = (result + pair // GROUP * spans) * HEADS + head
                partial = partials + own * (WIDTH + _TAIL)
                store_rows(partial + channel, span_mix, live, VALUES)
                tl.store(partial + WIDTH, span_peak, live)
                tl.store(partial + WIDTH + 1, span_total, live)
            span_mix, span_peak, span_total = begin_softmax(None, head, live, VALUES)
            span_size = tl.where(span_end >= span_size * 2 * _DOUBLING, span_size * 2, span_size)
            span_end, result = span_end + span_size, result + 1
    if spans == 0:
        mix *= tl.div_rn(1.0, total)[:, None]
        store_rows(out + query * VALUE_DIM + channel, mix, live, VALUE_DIM - channel)


@Kernel
def _merge_spans(
    out: tl.tensor,
    partials: tl.tensor,
    sinks: tl.tensor,
    slots: tl.tensor,
    HEIGHT: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    await_inputs()
    AT_ONCE: tl.constexpr = 8  # Spans, whose loads then overlap.
    row, head = tl.program_id(0), tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
    slot, spans = tl.load(slots + 2 * row), tl.load(slots + 2 * row + 1)
    if spans == 0:
        return
    mix, peak, total = begin_softmax(sinks, head, head < HEADS, WIDTH)
    for first in range(0, spans, AT_ONCE):
        for span in tl.static_range(AT_ONCE):
            partial = partials + ((slot + first + span) * HEADS + head) * (WIDTH + _TAIL)
            live = (head < HEADS) & (first + span < spans)
            span_mix = load_rows(partial, live, WIDTH, WIDTH)
            span_peak = tl.load(partial + WIDTH, live, NOTHING)
            span_total = tl.load(partial + WIDTH + 1, live, 0.0)
            mix, peak, total = _merged(mix, peak, total, span_mix, span_peak, span_total)
    mix *= tl.div_rn(1.0, tl.where(head < HEADS, total, 1.0))[:, None]
    store_rows(out + (row * HEADS + head) * VALUE_DIM, mix, head < HEADS, VALUE_DIM)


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
    scale: tl.tensor,
    values: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Go on with an online softmax, in base 2. A key that is not seen scores -infinity."""
    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
    fade, weights = tl.exp2(peak - higher), tl.exp2(tl.fma(scores, scale, -higher[:, None]))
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
    return tl.fma(mix, a[:, None], next_mix * b[:, None]), higher, total * a + next_total * b


@inline
def _read(
    cache: tl.tensor,
    scales: tl.tensor,
    place: tl.tuple,
    slot: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Read so many channels of some keys or values, from the `first` on."""
    page, scales_page, held = place
    x = load_rows(cache + page + slot * DIM + first, held, count, WIDTH).to(DTYPE)
    if scales is not None:
        steps = scales + scales_page + slot * tl.cdiv(DIM, SCALE_BLOCK) + first // SCALE_BLOCK
        steps = load_rows(steps, held, (count - 1) // SCALE_BLOCK + 1, WIDTH // SCALE_BLOCK)
        x *= spread(steps.to(DTYPE), SCALE_BLOCK)
    return x
