"""The Mamba-2 layer of Granite 4 H and Nemotron-H, and the settings that they spell alike."""

import math
from typing import Any, NamedTuple

from rorqual.backends.ops import Ops, T
from rorqual.backends.recurrent import Mamba
from rorqual.models.blocks import read_convolution, read_norm
from rorqual.models.config import DecoderConfig
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import split_outputs

StepLimits = tuple[float, float]
NO_LIMITS = (0.0, math.inf)
_NEWER_KINDS = {"mamba": "linear_attention", "attention": "full_attention"}
_LARGEST_FLOAT32 = 3.4e38


class MambaSettings(NamedTuple):
    heads: int
    head_dim: int
    groups: int
    state_size: int
    taps: int
    conv_bias: bool
    projection_bias: bool
    step_limits: StepLimits


def read_layer_types(config: dict[str, Any]) -> object:
    """Give the kinds of layers, from under either key, as transformers 5 names them."""
    kinds = config.get("layer_types") or config.get("layers_block_type")
    if not isinstance(kinds, list):
        return kinds
    return [_NEWER_KINDS.get(str(each), each) for each in kinds]


def read_step_limits(given: object) -> StepLimits:
    """Read a time_step_limit. JSON has no infinity, so configs have three ways to write it."""
    match given:
        case None:
            return NO_LIMITS
        case [low, {"__float__": "Infinity"}]:
            return read_step_limits([low, math.inf])
        case [int() | float() as low, int() | float() as high] if 0 <= low <= min(high, 1e15):
            return low, high if high < _LARGEST_FLOAT32 else math.inf
    raise ValueError(f"time_step_limit = {given!r:.60} must be two numbers from 0 up, in order")


class MambaMixer:
    def __init__(
        self, weights: Checkpoint, config: DecoderConfig, name: str, settings: MambaSettings
    ) -> None:
        heads, head_dim, groups, state_size, taps, conv_bias, bias, step_limits = settings
        hidden, inner = config.hidden_size, heads * head_dim
        channels = inner + 2 * groups * state_size
        sizes = (inner, channels, heads)
        fused = weights.linear(hidden, {f"{name}.in_proj": sum(sizes)}, bias=bias)
        self.z, self.ubc, self.steps = split_outputs(fused, sizes)
        self.convolution = read_convolution(
            weights, f"{name}.conv1d", channels, taps, bias=conv_bias, silu=True
        )
        rates, step_bias, skip = (
            weights.tensor(f"{name}.{each}", heads) for each in ("A_log", "dt_bias", "D")
        )
        self.mamba = Mamba(groups, state_size, head_dim, rates, step_bias, skip, step_limits)
        self.group_size = inner // groups
        self.norm = read_norm(weights, config, f"{name}.norm", inner)
        self.out = weights.linear(inner, {f"{name}.out_proj": hidden}, bias=bias)

    def __call__(self, ops: Ops[T], x: T, residual: T | None = None, scale: float = 1.0) -> T:
        ubc = ops.convolve(ops.linear(x, self.ubc), self.convolution)
        mixed = ops.selective_scan(ubc, ops.linear(x, self.steps), self.mamba)
        gated = ops.gate(mixed, ops.linear(x, self.z), "SILU")
        normed = ops.group_norm(gated, self.group_size, *self.norm)
        return ops.linear(normed, self.out, scale=scale, residual=residual)
