"""The states of recurrent layers. Each instance owns a slice of every recurrent block.

A state is float32, starts from zeros, and follows one sequential rule in prefill and decode.
"""

import math
from dataclasses import dataclass

from rorqual.backends.weights import Tensor


@dataclass(frozen=True, eq=False)
class Convolution:
    """A causal convolution of each channel over the tokens. Its state is its last inputs."""

    weight: Tensor  # [channels, taps]. The last tap meets the token itself.
    bias: Tensor | None = None
    silu: bool = False  # SiLU follows it.

    window = None


@dataclass(frozen=True, eq=False)
class DeltaNet:
    """A gated delta net. Each value head keeps a matrix S, of `key_dim` by `value_dim`.

    Keys and queries are scaled to unit length, and queries then by 1 / sqrt(key_dim). With
    beta = sigmoid(b) and alpha = exp(-exp(log_rates) * softplus(a + step_bias)), a token makes
    S = alpha S + k (beta (v - alpha Sᵀk))ᵀ, and its result is Sᵀq.
    """

    key_heads: int  # Each serves consecutive value heads.
    key_dim: int
    value_dim: int
    log_rates: Tensor  # One for each value head, like the next.
    step_bias: Tensor

    window = None

    @property
    def heads(self) -> int:
        return self.log_rates.shape[0]


@dataclass(frozen=True, eq=False)
class Mamba:
    """Mamba-2's scan. Each head keeps a matrix S, of `key_dim` (the state size) by `value_dim`.

    With dt = softplus(dt + step_bias), clamped to `step_limits`, a token makes
    S = exp(-exp(log_rates) dt) S + B (dt u)ᵀ, and its result is SᵀC + skip u.
    """

    key_heads: int  # The groups of consecutive heads that share B and C.
    key_dim: int
    value_dim: int
    log_rates: Tensor  # One for each head, like the next two.
    step_bias: Tensor
    skip: Tensor
    step_limits: tuple[float, float] = (0.0, math.inf)

    window = None

    @property
    def heads(self) -> int:
        return self.log_rates.shape[0]


Recurrent = Convolution | DeltaNet | Mamba
