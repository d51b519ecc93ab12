"""Around the experts' products: choosing experts, sorting pairs by them, and mixing results."""

import torch
import triton.language as tl
from torch import Tensor

from rorqual.backends.torch import operands
from rorqual.backends.torch.kernels.launching import Kernel, await_inputs, blocks, inline, padded
from rorqual.backends.torch.operands import Groups, Router

NEVER = tl.constexpr(float("-inf"))
BLOCK, PADDING = tl.constexpr(1024), tl.constexpr(operands.PADDING)


def route(logits: Tensor, router: Router, image_rows: Tensor) -> tuple[Tensor, Tensor]:
    (rows, count), routing = logits.shape, router.routing
    experts = logits.new_empty(rows, router.top_k, dtype=torch.int32)
    shares = logits.new_empty(rows, router.top_k)
    _route(
        (rows,),
        *(experts, shares, logits, router.biases, router.scales, image_rows),
        SCORES=routing.scores,
        NORMALISED=routing.normalised,
        GROUPS=routing.groups,
        SIZE=count // routing.groups,
        TOP_GROUPS=routing.top_groups,
        TOP_K=router.top_k,
        ALL_GROUPS=padded(routing.groups),
        ALL_SIZE=padded(count // routing.groups),
        ALL_K=padded(router.top_k),
        num_warps=1,
    )
    return experts, shares


def group(experts: Tensor, count: int) -> Groups:
    groups = Groups(experts.new_empty(experts.numel()), experts.new_empty(count))
    _group((count,), *groups, experts, experts.numel())
    return groups


def combine(outputs: Tensor, shares: Tensor, scale: float, residual: Tensor | None) -> Tensor:
    (rows, top_k), width = shares.shape, outputs.shape[1]
    out = shares.new_empty(rows, width)
    grid = (rows, blocks(width, BLOCK.value))
    _combine(grid, out, outputs, shares, residual, scale, WIDTH=width, TOP_K=top_k)
    return out


@Kernel
def _route(
    experts: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    biases: tl.tensor,
    scales: tl.tensor,
    image_rows: tl.tensor,
    SCORES: tl.constexpr,
    NORMALISED: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    ALL_GROUPS: tl.constexpr,
    ALL_SIZE: tl.constexpr,
    ALL_K: tl.constexpr,
) -> None:
    await_inputs()
    row, groups, members = tl.program_id(0), tl.arange(0, ALL_GROUPS), tl.arange(0, ALL_SIZE)
    real = (groups < GROUPS)[:, None] & (members < SIZE)[None, :]
    expert = tl.where(real, groups[:, None] * SIZE + members[None, :], GROUPS * SIZE)
    x = tl.load(logits + row * GROUPS * SIZE + expert, real, NEVER)
    if SCORES == "SOFTMAX":
        ranks, scores = x, tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(x) if SCORES == "SIGMOID" else tl.sqrt(softplus(x))
        bias = biases + (tl.load(image_rows + row) >= 0).to(tl.int32) * GROUPS * SIZE
        ranks = scores + tl.load(bias + expert, real, NEVER)

    if TOP_GROUPS < GROUPS:
        first = members[None, :] == tl.argmax(ranks, 1)[:, None]
        worth = tl.max(ranks, 1) + tl.max(tl.where(first, NEVER, ranks), 1)
        for _ in range(TOP_GROUPS):
            worth = tl.where(groups == tl.argmax(worth, 0), NEVER, worth)
        ranks = tl.where((worth == NEVER)[:, None], ranks, NEVER)

    places = tl.arange(0, ALL_K)
    chosen, weights = tl.zeros((ALL_K,), tl.int32), tl.zeros((ALL_K,), tl.float32)
    for k in range(TOP_K):
        # Even NaN must give an expert that exists.
        best = tl.min(tl.where(real & (ranks == tl.max(ranks)), expert, GROUPS * SIZE - 1))
        chosen = tl.where(places == k, best, chosen)
        weights = tl.where(places == k, tl.sum(tl.where(expert == best, scores, 0.0)), weights)
        ranks = tl.where(expert == best, NEVER, ranks)
    if NORMALISED:
        weights /= tl.sum(weights) + 1e-20
    if scales is not None:
        weights *= tl.load(scales + chosen)
    chosen = tl.where(tl.load(image_rows + row) == PADDING, -1, chosen)
    tl.store(experts + row * TOP_K + places, chosen, places < TOP_K)
    tl.store(shares + row * TOP_K + places, weights, places < TOP_K)


@inline
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # The logarithm of 1 + small, with the rounding of that sum taken out again.
    rounded = (1 + small) - 1
    tail = tl.log(1 + small) * (small / tl.maximum(rounded, 1e-30))
    return tl.maximum(x, 0.0) + tl.where(rounded > 0, tail, small)


@Kernel
def _group(order: tl.tensor, loads: tl.tensor, experts: tl.tensor, pairs: tl.int32) -> None:
    await_inputs()
    expert, start = tl.program_id(0), 0
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        theirs = tl.load(experts + pair, pair < pairs, -1)
        start += tl.sum(((theirs >= 0) & (theirs < expert)).to(tl.int32))
    end = start
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = (tl.load(experts + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine, 0) - 1, pair, mine > 0)
        end += tl.sum(mine)
    tl.store(loads + expert, end - start)


@Kernel
def _combine(
    out: tl.tensor,
    outputs: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    scale: tl.float32,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    await_inputs()
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(TOP_K):
        pair = row * TOP_K + k
        total += tl.load(shares + pair) * tl.load(outputs + pair * WIDTH + at, at < WIDTH, 0.0)
    total *= scale
    if residual is not None:
        total += tl.load(residual + row * WIDTH + at, at < WIDTH, 0.0)
    tl.store(out + row * WIDTH + at, total, at < WIDTH)
