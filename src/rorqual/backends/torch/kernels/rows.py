"""Norms, gates, and the weights of residual streams. No sum is split between programs."""

import math

import torch
import triton.language as tl
from torch import Tensor

from rorqual.backends.ops import GELU, SILU, Function
from rorqual.backends.torch.kernels.launching import (
    NARROW,
    Kernel,
    await_inputs,
    blocks,
    inline,
    padded,
)
from rorqual.backends.torch.operands import Norm, Sinkhorn

_GATED_CHANNELS = 1024  # Of one program.


def normalise(x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
    out = torch.empty_like(x, dtype=NARROW if residual is None else torch.float32)
    width = x.shape[-1]
    _normalise(
        (x.numel() // width,),
        *(out, x, *norm, residual),
        WIDTH=width,
        GAINS=norm.gain.numel() // width,
        BLOCK=padded(width),
        num_warps=min(padded(blocks(width, 128)), 8),
    )
    return out


def gate(x: Tensor, gates: Tensor, function: Function, residual: Tensor | None) -> Tensor:
    out, (rows, width) = torch.empty_like(x, dtype=torch.float32), x.shape
    activation = GELU if function == "GELU" else SILU
    _gate(
        (rows, blocks(width, _GATED_CHANNELS)),
        *(out, x, gates, residual, activation.slope, activation.cubic),
        FUNCTION=function,
        WIDTH=width,
        GATES=gates.shape[1],
        BLOCK=min(padded(width), _GATED_CHANNELS),
    )
    return out


def weigh_streams(streams: Tensor, raw: Tensor, sinkhorn: Sinkhorn) -> Tensor:
    base, scale, rounds, floor, epsilon = sinkhorn
    out, (rows, width), count = torch.empty_like(raw), streams.shape, math.isqrt(len(base) + 1) - 1
    _weigh_streams(
        (rows,),
        *(out, streams, raw, base, scale, floor, epsilon),
        WIDTH=width,
        BLOCK=min(padded(width), 4096),
        COUNT=count,
        ALL=padded(count),
        ROUNDS=rounds,
    )
    return out


def inject(streams: Tensor, keys_and_value: Tensor, norm: Norm) -> Tensor:
    out, width = torch.empty_like(streams), keys_and_value.shape[1] - streams.shape[1]
    _inject(
        (len(streams), streams.shape[1] // width),
        *(out, streams, keys_and_value, norm.gain, norm.epsilon, 1 / math.sqrt(width)),
        WIDTH=width,
        BLOCK=padded(width),
        num_warps=8,
    )
    return out


@inline
def inverse_size(x: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Give 1 / RMS over the last axis, which has zeros beyond its WIDTH."""
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / WIDTH + epsilon)


@inline
def swish(x: tl.tensor, slope: tl.tensor, cubic: tl.tensor) -> tl.tensor:
    """Apply an `Activation`'s function, which is SiLU for a slope of 1 and a cubic of 0."""
    return x / (1 + tl.exp(tl.minimum(-x * (slope + cubic * x * x), 80.0)))


@Kernel
def _normalise(
    out: tl.tensor,
    rows: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.float32,
    bias: tl.tensor,
    residual: tl.tensor,
    WIDTH: tl.constexpr,
    GAINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    at = tl.arange(0, BLOCK)
    place, inside = tl.program_id(0) * WIDTH + at, at < WIDTH
    x = tl.load(rows + place, inside, 0.0).to(tl.float32)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    gain += tl.program_id(0) % GAINS * WIDTH
    x = x * inverse_size(x, epsilon, WIDTH) * tl.load(gain + at, inside, 0.0)
    if bias is not None:
        x += tl.load(bias + at, inside, 0.0)
    if residual is not None:
        x += tl.load(residual + place, inside, 0.0)
    tl.store(out + place, x, inside)


@Kernel
def _gate(
    out: tl.tensor,
    rows: tl.tensor,
    gates: tl.tensor,
    residual: tl.tensor,
    slope: tl.float32,
    cubic: tl.float32,
    FUNCTION: tl.constexpr,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place, inside = row * WIDTH + at, at < WIDTH
    factors = tl.load(gates + row * GATES + at // (WIDTH // GATES), inside, 0.0).to(tl.float32)
    if FUNCTION == "SIGMOID":
        factors = tl.sigmoid(factors)
    elif FUNCTION != "IDENTITY":
        factors = swish(factors, slope, cubic)
    x = tl.load(rows + place, inside, 0.0) * factors
    if residual is not None:
        x += tl.load(residual + place, inside, 0.0)
    tl.store(out + place, x, inside)


@Kernel
def _weigh_streams(
    out: tl.tensor,
    streams: tl.tensor,
    raw: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    floor: tl.float32,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
    ALL: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0)
    squares = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        channel = first + tl.arange(0, BLOCK)
        x = tl.load(streams + row * WIDTH + channel, channel < WIDTH, 0.0)
        squares += x * x
    inverse = tl.rsqrt(tl.sum(squares) / WIDTH + epsilon)
    out, raw = out + row * COUNT * (COUNT + 2), raw + row * COUNT * (COUNT + 2)

    at = tl.arange(0, ALL)
    shares = _logits(raw, base, inverse * tl.load(scale), at, at < COUNT)
    tl.store(out + at, tl.sigmoid(shares) + floor, at < COUNT)
    gains = _logits(raw, base, inverse * tl.load(scale + 1), COUNT + at, at < COUNT)
    tl.store(out + COUNT + at, 2 * tl.sigmoid(gains), at < COUNT)

    cell = (2 + at[:, None]) * COUNT + at[None, :]
    inside = (at < COUNT)[:, None] & (at < COUNT)[None, :]
    mix = tl.where(inside, _logits(raw, base, inverse * tl.load(scale + 2), cell, inside), -1e30)
    mix = tl.exp(mix - tl.max(mix, 1, keep_dims=True))
    mix = tl.where(inside, mix / tl.sum(mix, 1, keep_dims=True) + floor, 0.0)
    for index in range(ROUNDS):
        if index > 0:
            mix /= tl.where(inside, tl.sum(mix, 1, keep_dims=True) + floor, 1.0)
        mix /= tl.where(inside, tl.sum(mix, 0, keep_dims=True) + floor, 1.0)
    tl.store(out + cell, mix, inside)


@inline
def _logits(
    raw: tl.tensor, base: tl.tensor, factor: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    return tl.load(raw + at, inside, 0.0) * factor + tl.load(base + at, inside, 0.0)


@Kernel
def _inject(
    out: tl.tensor,
    streams: tl.tensor,
    keys_and_value: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.float32,
    scale: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, stream, count = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    at = tl.arange(0, BLOCK)
    place, inside = (row * count + stream) * WIDTH + at, at < WIDTH
    found = keys_and_value + row * (count + 1) * WIDTH + at
    x, key = tl.load(streams + place, inside, 0.0), tl.load(found + stream * WIDTH, inside, 0.0)
    match = tl.sum(x * tl.load(gain + stream * WIDTH + at, inside, 0.0) * key) * scale
    match *= inverse_size(x, epsilon, WIDTH) * inverse_size(key, epsilon, WIDTH)
    root = tl.sqrt(tl.maximum(tl.abs(match), 1e-6))
    gate = tl.sigmoid(tl.where(match < 0, -root, root))
    tl.store(out + place, gate * tl.load(found + count * WIDTH, inside, 0.0), inside)
