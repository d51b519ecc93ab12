"""Attention over pages of keys and values."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.torch.operands import (
    SCALE_BLOCK,
    HeadNorms,
    Heads,
    HeadShape,
    KeyRanges,
    Norm,
    Plan,
    PlanLimits,
    Slots,
)
from rorqual.backends.torch.plain.rows import normalise

_LARGEST_HALF = 65504


def cache_heads(
    qkv: Tensor, heads: int, angles: Tensor | None, norms: HeadNorms, cache: Heads, slots: Slots
) -> Tensor:
    def prepared(x: Tensor, norm: Norm | None, angles: Tensor | None) -> Tensor:
        x = normalise(x, norm, None) if norm else x
        return x if angles is None else with_rope(x, angles)

    queries, given = qkv.unflatten(1, (-1, cache.rows.shape[3])).tensor_split([heads], 1)
    if given.shape[1]:
        keys = prepared(given[:, : cache.kv_heads], norms.key, angles)
        values = prepared(given[:, -cache.kv_heads :], norms.value, None)
        _write(torch.cat([keys, values], 1), cache, slots)
    return prepared(queries, norms.query, angles)


def cache_mla(
    rows: tuple[Tensor, Tensor, Tensor],
    angles: Tensor,
    norm: Norm,
    interleaved: bool,
    cache: Heads,
    slots: Slots,
) -> Tensor:
    def joined(nope: Tensor, rope: Tensor) -> Tensor:
        pairs = (rope[..., 0::2], rope[..., 1::2]) if interleaved else rope.chunk(2, -1)
        return torch.cat([nope, *rotated(pairs[0], pairs[1], angles)], -1)

    (queries, rope, kv), rank = rows, len(norm.gain)
    _write(joined(normalise(kv[:, None, :rank], norm, None), kv[:, None, rank:]), cache, slots)
    return joined(queries.unflatten(1, (-1, rank)), rope.unflatten(1, (-1, angles.shape[1])))


def with_rope(x: Tensor, angles: Tensor) -> Tensor:
    """Apply RoPE to the first channels of [rows, heads, channels]."""
    first, second, still = x.tensor_split([angles.shape[1] // 2, angles.shape[1]], -1)
    return torch.cat([*rotated(first, second, angles), still], -1)


def rotated(a: Tensor, b: Tensor, angles: Tensor, direction: int = 1) -> tuple[Tensor, Tensor]:
    """Apply RoPE to the pairs of channels in `a` and `b`, each [rows, heads, channels]."""
    cosines, sines = angles[:, None].chunk(2, -1)
    sines = sines * direction
    return a * cosines - b * sines, a * sines + b * cosines


def plan_limits(shape: HeadShape, rows: int) -> PlanLimits:
    return PlanLimits(tokens=64)


def attend(
    queries: Tensor,
    cache: Heads,
    ranges: KeyRanges,
    plan: Plan,
    scale: float,
    sinks: Tensor | None,
    value_dim: int,
) -> Tensor:
    out = queries.new_empty(*queries.shape[:2], value_dim)
    for first, count, chunk, begin, end, *_ in (item for item in plan.work.tolist() if item[1]):
        rows, positions = plan.order[first:][:count], torch.arange(begin, end, device=out.device)
        held = positions if ranges.selected is None else ranges.selected[rows[0], positions]
        planes = _read(cache, ranges.block_tables[chunk], held).to(out.dtype)
        keys, values = planes[:, : cache.kv_heads], planes[:, -cache.kv_heads :, :value_dim]
        grouped = queries[rows].unflatten(1, (cache.kv_heads, -1))
        scores = torch.einsum("thgd,khd->thgk", grouped, keys).flatten(1, 2) * scale
        seen = (ranges.begins[rows, None] <= positions) & (positions < ranges.ends[rows, None])
        weights = shares_of(scores, seen, sinks).unflatten(1, (cache.kv_heads, -1))
        out[rows] = torch.einsum("thgk,khd->thgd", weights, values).flatten(1, 2)
    return out.flatten(1)


def shares_of(scores: Tensor, seen: Tensor, sinks: Tensor | None) -> Tensor:
    """Give the softmax of [rows, heads, keys], over the keys that each row has `seen`."""
    scores = scores.masked_fill(~seen[:, None], -math.inf)
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], -1).softmax(-1)[..., :-1]


def _write(planes: Tensor, cache: Heads, slots: Slots) -> None:
    if cache.scales is None:
        planes = planes.clamp(-_LARGEST_HALF, _LARGEST_HALF)
    else:
        dim = planes.shape[2]
        blocks = pad(planes, (0, -dim % SCALE_BLOCK)).unflatten(2, (-1, SCALE_BLOCK))
        scales = (blocks.abs().amax(-1) / 127).clamp(2**-14, _LARGEST_HALF).half()
        cache.scales[slots.pages, :, slots.offsets] = scales
        planes = (blocks / scales[..., None] + 0.5).floor().clamp(-127, 127).flatten(2)[..., :dim]
    cache.rows[slots.pages, :, slots.offsets] = planes.to(cache.rows.dtype)


def _read(cache: Heads, table: Tensor, positions: Tensor) -> Tensor:
    place = (table[positions // PAGE_TOKENS], slice(None), positions % PAGE_TOKENS)
    rows = cache.rows[place].float()
    if cache.scales is None:
        return rows
    return rows * cache.scales[place].repeat_interleave(SCALE_BLOCK, -1)[..., : rows.shape[2]]
