"""Rounding rows for DeepSeek-V4.1's caches, and attention over a window and chosen entries.

Each token has rows of its own, so a program serves some heads of one token.
"""

import torch
import triton.language as tl
from torch import Tensor

from rorqual.backends.torch.formats import ENTRY, WINDOW, Form
from rorqual.backends.torch.kernels import formats
from rorqual.backends.torch.kernels.attention import LOG2_E, add_keys, begin_softmax
from rorqual.backends.torch.kernels.formats import load_rows, store_rows, unpack
from rorqual.backends.torch.kernels.launching import (
    NARROW,
    OPERAND,
    Kernel,
    await_inputs,
    blocks,
    dot,
    gpu,
    inline,
    padded,
)
from rorqual.backends.torch.operands import KeyRanges, Paged

AT_ONCE = 8  # Heads, outside attention itself.


def pack(x: Tensor, angles: Tensor, form: Form) -> Tensor:
    rows, heads, dim = x.shape
    out = x.new_empty(rows, heads, form.row_bytes(dim), dtype=torch.uint8)
    height = min(padded(heads), AT_ONCE)
    _pack(
        (rows, blocks(heads, height)),
        *(out, x, angles, form.least, form.top),
        HEADS=heads,
        AT_ONCE=height,
        DIM=dim,
        WIDTH=padded(dim),
        ROPE_DIM=angles.shape[1],
        BITS=form.bits,
        BLOCK=form.block,
        POWERS=form.powers,
    )
    return out


def attend_sparse(
    queries: Tensor,
    angles: Tensor,
    window: Tensor,
    ranges: KeyRanges,
    chosen: tuple[Paged, Tensor] | None,
    scale: float,
    sinks: Tensor,
) -> Tensor:
    out, dim = torch.empty_like(queries, dtype=NARROW), queries.shape[1] // len(sinks)
    # Without entries, the window stands in for their pages, and none is read.
    entries, numbers = chosen or (Paged(window, ranges.block_tables, ranges.chunks), None)
    rotated = torch.empty_like(out)
    _rotate_queries(
        (len(queries), blocks(len(sinks), AT_ONCE)),
        *(rotated, queries, angles),
        HEADS=len(sinks),
        AT_ONCE=AT_ONCE,
        DIM=dim,
        WIDTH=padded(dim),
        ROPE_DIM=angles.shape[1],
    )
    # 64 heads fill the instructions of newer tensor cores. Older ones lack the room for them.
    height, keys = (64, 32) if gpu().is_roomy and len(sinks) > 16 else (16, 16)
    _attend_sparse(
        (len(queries), blocks(len(sinks), height)),
        *(out, rotated, angles, sinks, scale * LOG2_E.value),
        *(window, *ranges[:4], ranges.block_tables.shape[1]),
        *(entries.rows, entries.block_tables, entries.block_tables.shape[1], numbers),
        HEADS=len(sinks),
        DIM=dim,
        WIDTH=padded(dim),
        ROPE_DIM=angles.shape[1],
        CHOSEN=0 if numbers is None else numbers.shape[1],
        IN_WINDOW=paging(window, WINDOW),
        IN_ENTRIES=paging(entries.rows, ENTRY),
        HEIGHT=height,
        KEYS=keys,
        num_warps=8,
        num_stages=1,
    )
    return out


def paging(rows: Tensor, form: Form) -> tuple[int, ...]:
    """The constants of `gather`."""
    return *rows.stride()[:2], rows.shape[1], form.bits, form.block, form.powers


@inline
def gather(
    rows: tl.tensor,
    table: tl.tensor,
    number: tl.tensor,
    live: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGING: tl.constexpr,
) -> tl.tensor:
    page = tl.load(table + number // PAGING[2], live, 0).to(tl.int64)
    rows += page * PAGING[0] + number % PAGING[2] * PAGING[1]
    return unpack(rows, live, DIM, WIDTH, PAGING[3], PAGING[4], PAGING[5]).to(OPERAND)


@Kernel
def _pack(
    out: tl.tensor,
    rows: tl.tensor,
    angles: tl.tensor,
    least: tl.float32,
    top: tl.float32,
    HEADS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    POWERS: tl.constexpr,
) -> None:
    await_inputs()
    head = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    row, live = tl.program_id(0) * HEADS + head, head < HEADS
    x = load_rows(rows + row * DIM, live, DIM, WIDTH).to(tl.float32)
    x = _rotate_tail(x, angles + tl.program_id(0) * ROPE_DIM, 1.0, DIM, ROPE_DIM)
    steps = tl.div_rn(tl.maximum(formats.block_peaks(x, BLOCK), least), top)
    if POWERS:
        scales = tl.minimum(tl.maximum((steps.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23, 1), 253)
        x *= formats.spread(formats.from_e8m0(254 - scales), BLOCK)  # An exact inverse.
    else:
        scales = formats.to_e4m3(steps)
        x = tl.div_rn(x, formats.spread(formats.from_e4m3(scales), BLOCK))
    if BITS == 8:
        codes = formats.to_e4m3(x)
    else:
        even, odd = tl.split(tl.reshape(formats.to_e2m1(x), (AT_ONCE, WIDTH // 2, 2)))
        codes = even | odd << 4
    out += row * (DIM * BITS // 8 + DIM // BLOCK)
    store_rows(out, codes, live, DIM * BITS // 8)
    store_rows(out + DIM * BITS // 8, scales, live, DIM // BLOCK)


@Kernel
def _rotate_queries(
    out: tl.tensor,
    queries: tl.tensor,
    angles: tl.tensor,
    HEADS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE_DIM: tl.constexpr,
) -> None:
    """Apply RoPE. Attention would hold queries that it had computed itself in its registers."""
    await_inputs()
    row, head = tl.program_id(0), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    place, live = (row * HEADS + head) * DIM, head < HEADS
    q = load_rows(queries + place, live, DIM, WIDTH)
    store_rows(out + place, _rotate_tail(q, angles + row * ROPE_DIM, 1.0, DIM, ROPE_DIM), live, DIM)


@Kernel
def _attend_sparse(
    out: tl.tensor,
    queries: tl.tensor,
    angles: tl.tensor,
    sinks: tl.tensor,
    scale: tl.float32,
    window: tl.tensor,
    window_tables: tl.tensor,
    chunks: tl.tensor,
    begins: tl.tensor,
    ends: tl.tensor,
    window_table_width: tl.int32,
    entries: tl.tensor,
    tables: tl.tensor,
    table_width: tl.int32,
    numbers: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    CHOSEN: tl.constexpr,
    IN_WINDOW: tl.constexpr,
    IN_ENTRIES: tl.constexpr,
    HEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    await_inputs()
    row, head = tl.program_id(0), tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
    query, live, chunk = row * HEADS + head, head < HEADS, tl.load(chunks + row)
    angles += row * ROPE_DIM
    q = load_rows(queries + query * DIM, live, DIM, WIDTH)
    mix, peak, total = begin_softmax(sinks, head, live, WIDTH)

    table, end = window_tables + chunk * window_table_width, tl.load(ends + row)
    for first in tl.range(tl.load(begins + row), end, KEYS, disable_licm=True):
        key = first + tl.arange(0, KEYS)
        k = gather(window, table, key, key < end, DIM, WIDTH, IN_WINDOW)
        scores = tl.where((key < end)[None, :], dot(q, tl.trans(k)), float("-inf"))
        mix, peak, total = add_keys(mix, peak, total, scores, scale, k)
    if numbers is not None:
        table = tables + chunk * table_width
        for first in tl.range(0, CHOSEN, KEYS, disable_licm=True):
            at = first + tl.arange(0, KEYS)
            entry = tl.load(numbers + row * CHOSEN + at, at < CHOSEN, -1)
            k = gather(entries, table, entry, entry >= 0, DIM, WIDTH, IN_ENTRIES)
            scores = tl.where((entry >= 0)[None, :], dot(q, tl.trans(k)), float("-inf"))
            mix, peak, total = add_keys(mix, peak, total, scores, scale, k)

    # The values had RoPE too, which this undoes.
    mix = _rotate_tail(mix / total[:, None], angles, -1.0, DIM, ROPE_DIM)
    store_rows(out + query * DIM, mix, live, DIM)


@inline
def _rotate_tail(
    x: tl.tensor,
    angles: tl.tensor,
    DIRECTION: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
) -> tl.tensor:
    a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    pair = tl.arange(0, x.shape[1] // 2)[None, :] - (DIM - ROPE_DIM) // 2
    rotates = (pair >= 0) & (pair < ROPE_DIM // 2)
    cosine = tl.load(angles + pair, rotates, 1.0)
    sine = tl.load(angles + ROPE_DIM // 2 + pair, rotates, 0.0) * DIRECTION
    return tl.interleave(a * cosine - b * sine, a * sine + b * cosine)
