"""The frequencies of rotary position embeddings, with their scalings for long contexts.

All arithmetic is decimal, since the last bits of libm's `pow` and `log` differ between machines.
"""

import decimal
import math
from decimal import Decimal
from functools import cache
from typing import Annotated

import msgspec
import numpy as np

from rorqual.backends.ops import Rope

Count = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
Positive = Annotated[float, msgspec.Meta(ge=1e-15, le=1e15)]
Weight = Annotated[float, msgspec.Meta(ge=0, le=1e6)]

TAU = Decimal(math.tau)
# The settings that each type cannot do without.
REQUIRED: dict[str, tuple[str, ...]] = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),  # It departs from the default only beyond max_position_embeddings.
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}


class RopeConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    rope_type: str | None = None
    type: str | None = None  # The older name of rope_type.
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e15)] | None = None
    partial_rotary_factor: float | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    beta_fast: Weight | None = None
    beta_slow: Weight | None = None
    mscale: Weight | None = None
    mscale_all_dim: Weight | None = None
    truncate: bool = True
    finetuned: bool | None = None  # Written by some YaRN checkpoints, and only descriptive.

    def __post_init__(self) -> None:
        if self.kind not in REQUIRED:
            raise ValueError(f"rope_type {self.kind!r:.40} is not one of {', '.join(REQUIRED)}")
        if missing := [name for name in REQUIRED[self.kind] if getattr(self, name) is None]:
            raise ValueError(f"rope_type {self.kind!r} needs {' and '.join(missing)}")
        if self.kind == "default" and self.factor not in (None, 1):
            raise ValueError("factor needs a rope_type that says how to scale")
        if self.partial_rotary_factor not in (None, 1):
            raise ValueError(
                f"partial_rotary_factor = {self.partial_rotary_factor} is not supported"
            )
        if (self.low_freq_factor or 0) > (self.high_freq_factor or math.inf):
            raise ValueError("low_freq_factor must not exceed high_freq_factor")

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"


@cache
def build_rope(config: RopeConfig, head_dim: int, max_context: int) -> Rope:
    with decimal.localcontext(decimal.Context(prec=40, rounding=decimal.ROUND_HALF_EVEN)):
        log_theta = Decimal(config.rope_theta or 10000).ln()
        plain = [(-log_theta * channel / head_dim).exp() for channel in range(0, head_dim, 2)]
        trained = Decimal(config.original_max_position_embeddings or max_context)
        factor = Decimal(config.factor) if config.factor else max_context / trained
        amplitude = Decimal(1)
        # Each scaling slows some share of each frequency down by `factor`.
        match config.kind:
            case "linear":
                shares = [Decimal(1)] * len(plain)
            case "llama3":
                shares = [_llama3_share(config, f * trained / TAU) for f in plain]
            case "yarn":
                shares = _yarn_shares(config, head_dim, log_theta, trained)
                amplitude = _yarn_amplitude(config, factor)
            case _:
                shares = [Decimal(0)] * len(plain)
        scaled = (f * (1 - share + share / factor) for f, share in zip(plain, shares, strict=True))
        return Rope(tuple(map(_to_float32, scaled)), _to_float32(amplitude))


def _llama3_share(config: RopeConfig, turns: Decimal) -> Decimal:
    """By the turns that a channel makes over the context that the model was trained on."""
    low, high = Decimal(config.low_freq_factor or 0), Decimal(config.high_freq_factor or 0)
    return 1 - _ramp(turns, low, high)


def _yarn_shares(
    config: RopeConfig, head_dim: int, log_theta: Decimal, trained: Decimal
) -> list[Decimal]:
    def pair_that_makes(turns: float) -> Decimal:
        return head_dim * (trained / (Decimal(turns) * TAU)).ln() / (2 * log_theta)

    low, high = pair_that_makes(config.beta_fast or 32), pair_that_makes(config.beta_slow or 1)
    if config.truncate:
        low, high = Decimal(math.floor(low)), Decimal(math.ceil(high))
    low, high = max(low, Decimal(0)), min(high, Decimal(head_dim - 1))
    return [_ramp(Decimal(pair), low, high) for pair in range(head_dim // 2)]


def _yarn_amplitude(config: RopeConfig, factor: Decimal) -> Decimal:
    def gain(weight: float) -> Decimal:
        return 1 + Decimal(weight) * max(factor, Decimal(1)).ln() / 10

    if config.attention_factor:
        return Decimal(config.attention_factor)
    if config.mscale and config.mscale_all_dim:
        return gain(config.mscale) / gain(config.mscale_all_dim)
    return gain(1)


def _ramp(x: Decimal, low: Decimal, high: Decimal) -> Decimal:
    """0 up to `low`, 1 from `high`, and a straight line between."""
    if low == high:
        return Decimal(x > low)
    return min(max((x - low) / (high - low), Decimal(0)), Decimal(1))


def _to_float32(value: Decimal) -> float:
    return float(np.float32(float(value)))
