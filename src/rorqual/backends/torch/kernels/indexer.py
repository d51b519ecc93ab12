"""The indexers of sparse attention: they score keys, and keep the best without sorting."""

import torch
import triton.language as tl
from torch import Tensor

from rorqual.backends.torch.formats import INDEX
from rorqual.backends.torch.kernels.formats import load_rows, unpack
from rorqual.backends.torch.kernels.launching import (
    OPERAND,
    Kernel,
    await_inputs,
    blocks,
    dot,
    inline,
    padded,
)
from rorqual.backends.torch.kernels.sparse import gather, paging
from rorqual.backends.torch.operands import Paged

KEYS, BLOCK_KEYS, BLOCK = tl.constexpr(128), tl.constexpr(64), tl.constexpr(2048)
NEVER = tl.constexpr(float("-inf"))


def score(queries: Tensor, weights: Tensor, keys: Paged, entries: Tensor) -> Tensor:
    (rows, width), heads = entries.shape, weights.shape[1]
    dim = queries.shape[2] * INDEX.block // INDEX.row_bytes(INDEX.block)
    out = weights.new_empty(rows, width)
    _score(
        (rows, blocks(width, KEYS.value)),
        *(out, queries, weights, *keys, keys.block_tables.shape[1], entries, width),
        HEADS=heads,
        HEIGHT=padded(heads, 16),
        DIM=dim,
        WIDTH=padded(dim),
        PAGING=paging(keys.rows, INDEX),
    )
    return out


def score_blocks(queries: Tensor, keys: Paged, counts: Tensor) -> Tensor:
    (rows, heads, dim), pages = queries.shape, keys.block_tables.shape[1]
    out = queries.new_empty(rows, pages * keys.rows.shape[1])
    _score_blocks(
        (rows, blocks(out.shape[1], BLOCK_KEYS.value)),
        *(out, queries, *keys, pages, counts),
        HEADS=heads,
        DIM=dim,
        WIDTH=padded(dim),
        PAGE_KEYS=keys.rows.shape[1],
        PAGE_STRIDE=keys.rows.stride(0),
    )
    return out


def highest(scores: Tensor, count: int) -> Tensor:
    out = scores.new_full((len(scores), count), -1, dtype=torch.int32)
    _highest((len(scores),), out, scores, scores.shape[1], COUNT=count, num_warps=8)
    return out


@Kernel
def _score(
    out: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    tables: tl.tensor,
    chunks: tl.tensor,
    table_width: tl.int32,
    entries: tl.tensor,
    width: tl.int32,
    HEADS: tl.constexpr,
    HEIGHT: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGING: tl.constexpr,
) -> None:
    await_inputs()
    row, at = tl.program_id(0), tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    entry = tl.load(entries + row * width + at, at < width, -1)
    scores = tl.full((KEYS,), NEVER, tl.float32)
    if tl.max(entry) >= 0:
        head = tl.arange(0, HEIGHT)
        query, live = row * HEADS + head, head < HEADS
        q = unpack(queries + query * PAGING[1], live, DIM, WIDTH, PAGING[3], PAGING[4], PAGING[5])
        table = tables + tl.load(chunks + row) * table_width
        k = gather(keys, table, entry, entry >= 0, DIM, WIDTH, PAGING)
        products = tl.maximum(dot(k, tl.trans(q.to(OPERAND))), 0.0)  # Heads are too few for wgmma.
        sums = tl.sum(products * tl.load(weights + query, live, 0.0)[None, :], 1)
        scores = tl.where(entry >= 0, sums, NEVER)
    tl.store(out + row * width + at, scores, at < width)


@Kernel
def _score_blocks(
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    tables: tl.tensor,
    chunks: tl.tensor,
    table_width: tl.int32,
    counts: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_KEYS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> None:
    await_inputs()
    row, block = tl.program_id(0), tl.program_id(1) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
    live, width, at = block < tl.load(counts + row), table_width * PAGE_KEYS, tl.arange(0, WIDTH)
    page = tl.load(tables + tl.load(chunks + row) * table_width + block // PAGE_KEYS, live, 0)
    k = load_rows(
        keys + page.to(tl.int64) * PAGE_STRIDE + block % PAGE_KEYS * DIM, live, DIM, WIDTH
    )
    scores = tl.zeros((BLOCK_KEYS,), tl.float32)
    for head in range(HEADS):
        q = tl.load(queries + (row * HEADS + head) * DIM + at, at < DIM, 0.0)
        scores += tl.maximum(tl.sum(k * q[None, :], 1), 0.0)
    tl.store(out + row * width + block, tl.where(live, scores, NEVER), block < width)


@Kernel
def _highest(out: tl.tensor, scores: tl.tensor, width: tl.int32, COUNT: tl.constexpr) -> None:
    """Find the top scores by bisecting on a floor, with floats numbered in their order."""
    await_inputs()
    out, scores = out + tl.program_id(0) * COUNT, scores + tl.program_id(0) * width
    low, high = tl.full((), -0x7F7FFFFF, tl.int64), tl.full((), 0x7F800000, tl.int64)
    reaching, above = _count_from(scores, width, _numbered(low)), 0
    while (reaching > COUNT) & (low < high):
        middle = low + (high - low + 1) // 2
        count = _count_from(scores, width, _numbered(middle))
        if count >= COUNT:
            low, reaching = middle, count
        else:
            high, above = middle - 1, count

    floor, ties, kept = _numbered(low), tl.where(reaching > COUNT, COUNT - above, COUNT), 0
    for first in range(0, width, BLOCK):
        at = first + tl.arange(0, BLOCK)
        x = tl.load(scores + at, at < width, NEVER)
        tied = (x == floor).to(tl.int32)
        taken = ((x > floor) | ((x == floor) & (tl.cumsum(tied, 0) <= ties))).to(tl.int32)
        place = kept + tl.cumsum(taken, 0) - 1
        tl.store(out + place, at, (taken > 0) & (place < COUNT))
        kept += tl.sum(taken)
        ties -= tl.sum(tied)


@inline
def _numbered(number: tl.tensor) -> tl.tensor:
    size = tl.abs(number).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(number < 0, -size, size)


@inline
def _count_from(scores: tl.tensor, width: tl.tensor, floor: tl.tensor) -> tl.tensor:
    counts = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, width, BLOCK):
        at = first + tl.arange(0, BLOCK)
        counts += (tl.load(scores + at, at < width, NEVER) >= floor).to(tl.int32)
    return tl.sum(counts)
