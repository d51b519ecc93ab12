"""Norm, RoPE and the write to the cache, in one pass over a token's heads."""

import triton.language as tl
from torch import Tensor

from rorqual.backends import layout
from rorqual.backends.torch import operands
from rorqual.backends.torch.kernels.formats import block_peaks, load_rows, spread, store_rows
from rorqual.backends.torch.kernels.launching import (
    HALF,
    Kernel,
    await_inputs,
    blocks,
    inline,
    padded,
)
from rorqual.backends.torch.kernels.rows import inverse_size
from rorqual.backends.torch.operands import HeadNorms, Heads, Norm, Slots

PAGE_TOKENS = tl.constexpr(layout.PAGE_TOKENS)
SCALE_BLOCK = tl.constexpr(operands.SCALE_BLOCK)
LARGEST_HALF = tl.constexpr(65504.0)
AT_ONCE = tl.constexpr(8)  # Heads.


def cache_heads(
    qkv: Tensor, heads: int, angles: Tensor | None, norms: HeadNorms, cache: Heads, slots: Slots
) -> Tensor:
    dim = cache.rows.shape[3]
    given = qkv.shape[1] // dim
    kv_heads = cache.kv_heads if given > heads else 0
    queries = qkv.new_empty(len(qkv), heads, dim, dtype=HALF)
    _cache_heads(
        (len(qkv), blocks(heads + 2 * kv_heads, AT_ONCE.value)),
        *(queries, qkv, angles, *cache, *slots),
        *(each for norm in norms for each in (norm[:2] if norm else (None, 0.0))),
        HEADS=heads,
        KV_HEADS=kv_heads,
        GIVEN=given,
        ROTATED=0 if angles is None else angles.shape[1],
        WIDTH=padded(dim, SCALE_BLOCK.value),
        **shape_of(cache),
    )
    return queries


def cache_mla(
    rows: tuple[Tensor, Tensor, Tensor],
    angles: Tensor,
    norm: Norm,
    interleaved: bool,
    cache: Heads,
    slots: Slots,
) -> Tensor:
    rank, dim = len(norm.gain), cache.rows.shape[3]
    count, heads = len(angles), rows[0].shape[1] // rank
    queries = angles.new_empty(count, heads, dim, dtype=HALF)
    _cache_mla(
        (count, blocks(heads, AT_ONCE.value)),
        *(queries, *rows, angles, *cache, *slots, norm.gain, norm.epsilon),
        HEADS=heads,
        RANK=rank,
        INTERLEAVED=interleaved,
        WIDTH=padded(rank),
        ROPE_WIDTH=padded(dim - rank, SCALE_BLOCK.value),
        **shape_of(cache),
    )
    return queries


def shape_of(cache: Heads) -> dict[str, int]:
    return {
        "DIM": cache.rows.shape[3],
        "PAGE_STRIDE": cache.rows.stride(0),
        "SCALES_STRIDE": 0 if cache.scales is None else cache.scales.stride(0),
    }


@Kernel
def _cache_heads(
    queries: tl.tensor,
    qkv: tl.tensor,
    angles: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    offsets: tl.tensor,
    query_gain: tl.tensor,
    query_epsilon: tl.float32,
    key_gain: tl.tensor,
    key_epsilon: tl.float32,
    value_gain: tl.tensor,
    value_epsilon: tl.float32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GIVEN: tl.constexpr,  # The heads in a row of `qkv`.
    ROTATED: tl.constexpr,  # A head's first channels.
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
) -> None:
    await_inputs()
    row, head = tl.program_id(0), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    live, is_query = head < HEADS + 2 * KV_HEADS, head < HEADS
    rotates = head < HEADS + KV_HEADS
    source = tl.where(head < GIVEN, head, head - KV_HEADS)  # Keys serve for missing values.
    x = load_rows(qkv + (row * GIVEN + source) * DIM, live, DIM, WIDTH).to(tl.float32)
    if query_gain is not None:
        x = tl.where(is_query[:, None], _normed(x, query_gain, query_epsilon, DIM), x)
    if key_gain is not None:
        x = tl.where((rotates & ~is_query)[:, None], _normed(x, key_gain, key_epsilon, DIM), x)
    if value_gain is not None:
        x = tl.where(rotates[:, None], x, _normed(x, value_gain, value_epsilon, DIM))
    if angles is not None:
        turns = rotates[:, None] & (tl.arange(0, WIDTH) < ROTATED)[None, :]
        x = tl.where(turns, _rotated(x, angles + row * ROTATED, ROTATED, False), x)
    store_rows(queries + (row * HEADS + head) * DIM, _within_half(x), is_query, DIM)
    page, slot = tl.load(pages + row), (head - HEADS) * PAGE_TOKENS + tl.load(offsets + row)
    _write(cache, scales, x, page, slot, live & ~is_query, 0, DIM, DIM, PAGE_STRIDE, SCALES_STRIDE)


@Kernel
def _cache_mla(
    queries: tl.tensor,
    still: tl.tensor,
    rope_part: tl.tensor,
    kv: tl.tensor,
    angles: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    offsets: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.float32,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
) -> None:
    await_inputs()
    REST: tl.constexpr = DIM - RANK
    row, head = tl.program_id(0), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    query, live, angles = row * HEADS + head, head < HEADS, angles + row * REST
    x = load_rows(still + query * RANK, live, RANK, WIDTH)
    store_rows(queries + query * DIM, _within_half(x), live, RANK)
    tail = load_rows(rope_part + query * REST, live, REST, ROPE_WIDTH)
    tail = _rotated(tail, angles, REST, INTERLEAVED)
    store_rows(queries + query * DIM + RANK, _within_half(tail), live, REST)

    one = tl.arange(0, 1)
    mine, source = one == tl.program_id(1), kv + (row + one) * DIM
    page, slot = tl.load(pages + row), tl.load(offsets + row) + one
    key = _normed(load_rows(source, mine, RANK, WIDTH), gain, epsilon, RANK)
    _write(cache, scales, key, page, slot, mine, 0, RANK, DIM, PAGE_STRIDE, SCALES_STRIDE)
    end = _rotated(load_rows(source + RANK, mine, REST, ROPE_WIDTH), angles, REST, INTERLEAVED)
    _write(cache, scales, end, page, slot, mine, RANK, REST, DIM, PAGE_STRIDE, SCALES_STRIDE)


@inline
def _normed(x: tl.tensor, gain: tl.tensor, epsilon: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    at = tl.arange(0, x.shape[1])[None, :]
    return x * inverse_size(x, epsilon, DIM) * tl.load(gain + at, at < DIM, 0.0)


@inline
def _rotated(
    x: tl.tensor, angles: tl.tensor, DIM: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    """Apply RoPE. Give every pair's first channel, and then every pair's second."""
    at = tl.arange(0, x.shape[1])[None, :]
    pair = at % (DIM // 2)
    first = tl.broadcast_to(2 * pair if INTERLEAVED else pair, x.shape)
    a, b = tl.gather(x, first, 1), tl.gather(x, first + (1 if INTERLEAVED else DIM // 2), 1)
    cosine = tl.load(angles + pair, at < DIM, 0.0)
    sine = tl.load(angles + DIM // 2 + pair, at < DIM, 0.0)
    return tl.where(at < DIM // 2, a * cosine - b * sine, a * sine + b * cosine)


@inline
def _within_half(x: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, -LARGEST_HALF), LARGEST_HALF)


@inline
def _write(
    cache: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    page: tl.tensor,
    slot: tl.tensor,
    live: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
) -> None:
    """Write COUNT channels from FIRST on. A slot counts the page's rows through all its planes."""
    page = page.to(tl.int64)
    if scales is None:
        x = _within_half(x)
    else:
        steps = tl.maximum(tl.div_rn(block_peaks(x, SCALE_BLOCK), 127.0), 2.0**-14)
        steps = _within_half(steps).to(tl.float16)
        places = scales + page * SCALES_STRIDE + slot * tl.cdiv(DIM, SCALE_BLOCK)
        store_rows(places + FIRST // SCALE_BLOCK, steps, live, (COUNT - 1) // SCALE_BLOCK + 1)
        x = tl.floor(tl.div_rn(x, spread(steps.to(tl.float32), SCALE_BLOCK)) + 0.5)
        x = tl.minimum(tl.maximum(x, -127.0), 127.0)
    store_rows(cache + page * PAGE_STRIDE + slot * DIM + FIRST, x, live, COUNT)
