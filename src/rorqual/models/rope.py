"""The frequencies of rotary position embeddings (RoPE), with their scalings for long contexts.

The last bits of libm's `pow` and `log` differ between machines, so those two are decimal. The rest
is exactly rounded float32, in the order of transformers, which the models were trained with.
"""

import decimal
import math
from decimal import Decimal
from functools import cache
from typing import Annotated, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from rorqual.backends.ops import Rope

Count = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
Positive = Annotated[float, msgspec.Meta(ge=1e-15, le=1e15)]
Theta = Annotated[float, msgspec.Meta(gt=1, le=1e15)]
Weight = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]
Floats = NDArray[np.float32]
_EXACT = decimal.Context(prec=40, rounding=decimal.ROUND_HALF_EVEN)

# The settings that each type cannot do without.
REQUIRED: dict[str, tuple[str, ...]] = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),  # It departs from the default only beyond max_position_embeddings.
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "proportional": (),  # A whole head's frequencies, of which partial_rotary_factor's share turn.
}


class RopeConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    may_be_partial: ClassVar[bool] = False

    rope_type: str | None = None
    type: str | None = None  # The older name of rope_type.
    rope_theta: Theta | None = None
    partial_rotary_factor: Fraction | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    attn_factor: Positive | None = None  # It multiplies the gain that attention_factor replaces.
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: Weight | None = None
    mscale_all_dim: Weight | None = None
    truncate: bool = True
    divisors: tuple[Positive, ...] = ()  # One for each frequency: how GGUF holds llama3 scaling.
    finetuned: bool | None = None  # Written by some YaRN checkpoints, and only descriptive.

    def __post_init__(self) -> None:
        if self.kind not in REQUIRED:
            raise ValueError(f"rope_type {self.kind!r:.40} is not one of {', '.join(REQUIRED)}")
        if missing := [name for name in REQUIRED[self.kind] if getattr(self, name) is None]:
            raise ValueError(f"rope_type {self.kind!r} needs {' and '.join(missing)}")
        if self.kind == "default" and self.factor not in (None, 1):
            raise ValueError("factor needs a rope_type that says how to scale")
        if self.attn_factor and (self.kind != "yarn" or self.attention_factor):
            raise ValueError("attn_factor needs rope_type 'yarn', and no attention_factor")
        if self.kind == "proportional":
            if self.may_be_partial:
                raise ValueError("rope_type 'proportional' is not supported in this family")
        elif self.partial_rotary_factor not in (None, 1) and not self.may_be_partial:
            raise ValueError(
                f"partial_rotary_factor = {self.partial_rotary_factor} is not supported"
            )
        if (self.low_freq_factor or 0) > (self.high_freq_factor or math.inf):
            raise ValueError("low_freq_factor must not exceed high_freq_factor")

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"


class PartialRopeConfig(RopeConfig, frozen=True, kw_only=True):
    """The settings of a RoPE that may leave a head's last channels as they are."""

    may_be_partial = True


@cache
def build_rope(config: RopeConfig, head_dim: int, max_context: int) -> Rope:
    with decimal.localcontext(_EXACT):
        log_theta = Decimal(config.rope_theta or 10000).ln()
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
        periods = np.array(
            [float((log_theta * Decimal(x)).exp()) for x in exponents.tolist()], np.float32
        )
        trained = config.original_max_position_embeddings or max_context
        factor = config.factor or max_context / trained
        frequencies, amplitude = np.reciprocal(periods), 1.0
        match config.kind:
            case "linear":
                frequencies /= factor
            case "proportional":
                frequencies /= config.factor or 1
                frequencies[int((config.partial_rotary_factor or 1) * head_dim // 2) :] = 0
            case "llama3":
                kept = _llama3_kept(config, frequencies, trained)
                frequencies = (1 - kept) * frequencies / factor + kept * frequencies
            case "yarn":
                kept = _yarn_kept(config, head_dim, log_theta, trained)
                frequencies = 1 / (factor * periods) * (1 - kept) + frequencies * kept
                amplitude = _yarn_amplitude(config, factor) * (config.attn_factor or 1)
    if config.divisors:
        frequencies = frequencies / np.array(config.divisors, np.float32)
    return Rope(tuple(frequencies.tolist()), float(np.float32(amplitude)))


def _llama3_kept(config: RopeConfig, frequencies: Floats, trained: int) -> Floats:
    """Give each frequency's unscaled share, by its rotations over the trained context."""
    wavelengths = np.reciprocal(frequencies) * math.tau
    rotations = np.reciprocal(wavelengths) * trained
    return _ramp(rotations, config.low_freq_factor or 0, config.high_freq_factor or 0)


def _yarn_kept(config: RopeConfig, head_dim: int, log_theta: Decimal, trained: int) -> Floats:
    """Give each frequency's unscaled share, by its index."""

    def pair_that_makes(rotations: float) -> float:
        return float(head_dim * Decimal(trained / (rotations * math.tau)).ln() / (2 * log_theta))

    low, high = pair_that_makes(config.beta_fast or 32), pair_that_makes(config.beta_slow or 1)
    if config.truncate:
        low, high = math.floor(low), math.ceil(high)
    pairs = np.arange(head_dim // 2, dtype=np.float32)
    return 1 - _ramp(pairs, max(low, 0), min(high, head_dim - 1))


def yarn_gain(factor: float, weight: float) -> float:
    """Give how much YaRN sharpens attention, to make up for a context so many times longer."""
    return 1 + 0.1 * weight * float(Decimal(max(factor, 1)).ln(_EXACT))


def _yarn_amplitude(config: RopeConfig, factor: float) -> float:
    if config.attention_factor:
        return config.attention_factor
    if config.mscale and config.mscale_all_dim:
        return yarn_gain(factor, config.mscale) / yarn_gain(factor, config.mscale_all_dim)
    return yarn_gain(factor, 1)


def _ramp(x: Floats, low: float, high: float) -> Floats:
    """Give 0 up to `low`, 1 from `high`, and a straight line between."""
    return np.clip((x - low) / (high - low or 0.001), 0, 1)
