"""Norms, gates, and the weights of residual streams."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rorqual.backends.ops import Function
from rorqual.backends.torch.operands import Norm, Sinkhorn

_FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "IDENTITY": lambda x: x,
    "SIGMOID": torch.sigmoid,
    "SILU": torch.nn.functional.silu,
    "GELU": partial(torch.nn.functional.gelu, approximate="tanh"),
}


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def normalise(x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
    x = widened(x)
    if norm.bias is not None:
        x = x - x.mean(-1, keepdim=True)
    x = x * _inverse_size(x, norm.epsilon) * norm.gain
    if norm.bias is not None:
        x = x + norm.bias
    return x if residual is None else residual + x


def gate(x: Tensor, gates: Tensor, function: Function, residual: Tensor | None) -> Tensor:
    factors = _FUNCTIONS[function](widened(gates))
    y = (x.unflatten(1, (gates.shape[1], -1)) * factors[..., None]).flatten(1)
    return y if residual is None else residual + y


def weigh_streams(streams: Tensor, raw: Tensor, sinkhorn: Sinkhorn) -> Tensor:
    base, scale, rounds, floor, epsilon = sinkhorn
    n = math.isqrt(len(base) + 1) - 1
    scales = torch.cat([scale[0].expand(n), scale[1].expand(n), scale[2].expand(n * n)])
    logits = raw * _inverse_size(streams, epsilon) * scales + base
    shares, gains, mix = logits.split([n, n, n * n], -1)
    mix = mix.unflatten(-1, (n, n)).softmax(-1) + floor
    for index in range(rounds):
        if index:
            mix = mix / (mix.sum(-1, keepdim=True) + floor)
        mix = mix / (mix.sum(-2, keepdim=True) + floor)
    return torch.cat([shares.sigmoid() + floor, 2 * gains.sigmoid(), mix.flatten(-2)], -1)


def inject(streams: Tensor, keys_and_value: Tensor, norm: Norm) -> Tensor:
    keys, value = keys_and_value.tensor_split([streams.shape[1]], -1)
    width = value.shape[1]
    x, keys, gain = (each.unflatten(-1, (-1, width)) for each in (streams, keys, norm.gain))
    sizes = _inverse_size(x, norm.epsilon) * _inverse_size(keys, norm.epsilon)
    match = (x * gain * keys).sum(-1, keepdim=True) * sizes / math.sqrt(width)
    gate = match.abs().clamp(min=1e-6).sqrt().copysign(match).sigmoid()
    return (gate * value[:, None]).flatten(1)


def _inverse_size(x: Tensor, epsilon: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
