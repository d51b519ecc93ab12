"""The indexer, and attention over a window and chosen entries."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from rorqual.backends.torch import formats
from rorqual.backends.torch.formats import ENTRY, INDEX, WINDOW, Form
from rorqual.backends.torch.operands import KeyRanges, Paged
from rorqual.backends.torch.plain.heads import rotated, shares_of
from rorqual.backends.torch.plain.products import falling

_GATHERED = 1 << 16  # Cached rows that are widened at once.


def pack(x: Tensor, angles: Tensor, form: Form) -> Tensor:
    return formats.pack(_rotate_tail(x, angles), form)


def score(queries: Tensor, weights: Tensor, keys: Paged, entries: Tensor) -> Tensor:
    dim = queries.shape[2] * INDEX.block // INDEX.row_bytes(INDEX.block)
    asked = formats.unpack(queries, dim, INDEX).to(weights.dtype)
    scores = []
    for some in entries.tensor_split(-(-entries.numel() // _GATHERED), 1):
        products = asked @ _gather(keys, some, dim, INDEX).to(asked.dtype).mT
        scores.append((products.relu() * weights[..., None]).sum(1))
    return torch.cat(scores, 1).masked_fill(entries < 0, -math.inf)


def score_blocks(queries: Tensor, keys: Paged, counts: Tensor) -> Tensor:
    scores = queries.new_empty(len(queries), keys.block_tables.shape[1] * keys.rows.shape[1])
    for chunk in keys.chunks.unique():
        own, held = keys.chunks == chunk, keys.rows[keys.block_tables[chunk]].flatten(0, 1)
        scores[own] = (queries[own] @ held.to(queries.dtype).T).relu().sum(1)
    blocks = torch.arange(scores.shape[1], device=scores.device)
    return scores.masked_fill(blocks >= counts[:, None], -math.inf)


def highest(scores: Tensor, count: int) -> Tensor:
    width, best = scores.shape[1], falling(scores)[:, :count]
    places = best.where(scores.gather(1, best) > -math.inf, width).sort().values
    return pad(places.where(places < width, -1), (0, count - best.shape[1]), value=-1).int()


def attend_sparse(
    queries: Tensor,
    angles: Tensor,
    window: Tensor,
    ranges: KeyRanges,
    chosen: tuple[Paged, Tensor] | None,
    scale: float,
    sinks: Tensor,
) -> Tensor:
    heads = _rotate_tail(queries.unflatten(1, (len(sinks), -1)), angles)
    widest = int((ranges.ends - ranges.begins).max())
    positions = ranges.begins[:, None] + torch.arange(widest, device=heads.device)
    positions = positions.where(positions < ranges.ends[:, None], -1)
    sources = [(Paged(window, ranges.block_tables, ranges.chunks), positions, WINDOW)]
    sources += [(*chosen, ENTRY)] if chosen else []
    seen = torch.cat([numbers >= 0 for _, numbers, _ in sources], 1)
    mixes, count = [], max(_GATHERED // seen.shape[1], 1)
    for some in (slice(first, first + count) for first in range(0, len(heads), count)):
        parts = [
            _gather(paged._replace(chunks=paged.chunks[some]), numbers[some], heads.shape[2], form)
            for paged, numbers, form in sources
        ]
        rows = torch.cat(parts, 1).to(heads.dtype)
        mixes.append(shares_of(heads[some] @ rows.mT * scale, seen[some], sinks) @ rows)
    return _rotate_tail(torch.cat(mixes), angles, -1).flatten(1)  # The values were rotated too.


def _gather(paged: Paged, numbers: Tensor, dim: int, form: Form) -> Tensor:
    """Gather paged rows by their numbers, with zeros for -1."""
    each, known = paged.rows.shape[1], numbers.clamp(min=0)
    pages = paged.block_tables[paged.chunks[:, None], known // each].where(numbers >= 0, 0)
    return formats.unpack(paged.rows[pages, known % each] * (numbers >= 0)[..., None], dim, form)


def _rotate_tail(x: Tensor, angles: Tensor, direction: int = 1) -> Tensor:
    still, tail = x.tensor_split([x.shape[2] - angles.shape[1]], -1)
    pairs = rotated(tail[..., 0::2], tail[..., 1::2], angles, direction)
    return torch.cat([still, torch.stack(pairs, -1).flatten(-2)], -1)
