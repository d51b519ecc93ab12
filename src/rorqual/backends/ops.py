"""The operations that models are written in, and the descriptions of their weights.

A model holds no arrays. It describes where its weights lie, and each back end loads them in its
own format. A back end's value `T` is a [tokens, width] matrix over all the tokens of a step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar

from numpy.typing import NDArray

T = TypeVar("T")
Dtype = Literal["F32", "F16", "BF16", "Q8_0", "Q5_0", "Q4_0", "IQ4_NL", "Q4_K", "Q5_K", "Q6_K"]


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array in a checkpoint, read only when a back end needs it."""

    name: str
    shape: tuple[int, ...]
    dtype: Dtype
    file: Path  # The shard that holds it.
    read: Callable[[], NDArray[Any]]  # For a quantised type, the last axis is of blocks.
    final: bool = False  # Its precision was chosen for serving, so by default it is kept.


@dataclass(frozen=True, eq=False)
class Matrix:
    """A linear map: the parts, each [outputs, inputs], stacked along their outputs.

    For experts, every part has a leading axis of experts. A gated map holds all its gate
    outputs, then as many up outputs.
    """

    parts: tuple[Tensor, ...]
    biases: tuple[Tensor, ...] = ()  # None, or one [outputs] for each part. Not for experts.

    @property
    def experts(self) -> int:
        shape = self.parts[0].shape
        return shape[0] if len(shape) == 3 else 1

    @property
    def outputs(self) -> int:
        return sum(part.shape[-2] for part in self.parts)

    @property
    def inputs(self) -> int:
        return self.parts[0].shape[-1]


@dataclass(frozen=True)
class Rope:
    """Channels i and i + head_dim / 2 of a head turn by position * frequencies[i] radians."""

    frequencies: tuple[float, ...]  # float32 values, the same on every machine.
    amplitude: float = 1.0


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's attention. Each instance owns a slice of every page, or of every window page."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int | None = None  # The keys that a token sees, its own among them.


@dataclass(frozen=True, eq=False)
class Experts:
    """Gated MLPs, of which each token takes the router's `top_k`, mixed by their softmax."""

    router: Matrix
    gate_up: Matrix
    down: Matrix
    top_k: int


class Ops(Protocol[T]):
    """No operation lets one token's result depend on the rest of the step."""

    def embed(self, table: Matrix, scale: float = 1.0) -> T:
        """The table's row for each token, times `scale`."""

    def given(self, width: int, otherwise: T | None = None) -> T:
        """The row that the step gives for a token, such as an image's, or else `otherwise`'s."""

    def rms_norm(self, x: T, gain: Tensor, epsilon: float) -> T: ...

    def linear(self, x: T, w: Matrix, *, scale: float = 1.0, residual: T | None = None) -> T:
        """residual + scale * w(x)."""

    def swiglu(self, x: T, gate_up: Matrix) -> T:
        """silu(gate(x)) * up(x)."""

    def attend(self, qkv: T, attention: Attention) -> T:
        """Rotate queries and keys, cache keys and values, and attend over the cache."""

    def cache(self, kv: T, attention: Attention) -> None:
        """As `attend`, for tokens that have no queries."""

    def mix_experts(self, x: T, experts: Experts, *, scale: float = 1.0, residual: T) -> T:
        """residual + scale * the mix of each token's experts."""


@dataclass(frozen=True)
class Outputs(Generic[T]):
    """A back end computes a value only for the tokens that need it."""

    logits: T
    final: T  # What the head reads.
    layers: Sequence[T]  # What each layer hands on.


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def max_context(self) -> int: ...

    def forward(self, ops: Ops[T]) -> Outputs[T]: ...


class Network(Protocol):
    """What a stage runs: it takes one whole sequence at a time, and keeps nothing."""

    def forward(self, ops: Ops[T]) -> Sequence[T]: ...


@dataclass(frozen=True, eq=False)
class MarkovHead:
    """With e = table[the token before], a draft is drawn from its logits + head(e).

    The log-odds that it is accepted, if those before it are, are confidence · (final, e, 1).
    """

    table: Matrix
    head: Matrix
    confidence: Tensor
    temperatures: tuple[float, ...]  # They divide the log-odds, one for each token of the block.


class Drafter(Protocol):
    """Proposes a block of tokens from the target's last token and its states for those before."""

    @property
    def mask_token(self) -> int: ...

    @property
    def markov(self) -> MarkovHead: ...

    def remember(self, ops: Ops[T], layers: Sequence[T]) -> None:
        """Cache its context. This runs as part of each of the target's steps."""

    def forward(self, ops: Ops[T]) -> Outputs[T]:
        """Over the last token and then masks, which see the context and each other."""
