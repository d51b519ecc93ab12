"""The operations that models are written in.

A back end's value `T` is a [tokens, width] matrix over all the tokens of a step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

from rorqual.backends.sparse import SparseOps
from rorqual.backends.weights import Dtype as Dtype
from rorqual.backends.weights import Matrix as Matrix
from rorqual.backends.weights import Rope as Rope
from rorqual.backends.weights import Tensor as Tensor

T = TypeVar("T")


class RmsNorm(NamedTuple):
    gain: Tensor
    epsilon: float


class Activation(NamedTuple):
    """f(x) = x * sigmoid(x * (slope + cubic * x²)).

    A gated map gives f(min(gate, limit)) * (clamp(up, -limit, limit) + shift).
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


SILU = Activation()
# GELU's approximation by tanh, since 1 + tanh(z) = 2 * sigmoid(2z).
GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


class Mla(NamedTuple):
    """Each token caches one row of `head_dim` channels, which all heads take as their key.

    The first channels, one for each of the norm's gains, are normalised and are also the value.
    The others turn.
    """

    norm: RmsNorm
    interleaved: bool  # Channels 2i and 2i + 1 turn together.


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's attention. Each instance owns a slice of every page, or of every window page."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int | None = None  # The keys that a token sees, its own among them.
    query_norm: RmsNorm | None = None  # Of each head, before it turns.
    key_norm: RmsNorm | None = None
    sinks: Tensor | None = None  # For each head, the score of one more key, whose value is zero.
    latent: Mla | None = None  # For `attend_latent`, which takes none of the three above.


class Routing(NamedTuple):
    """How a router's logits become scores, which rank a token's experts and weigh those chosen."""

    # Softmax takes neither a bias nor groups.
    scores: Literal["SOFTMAX", "SIGMOID", "ROOT_OF_SOFTPLUS"] = "SOFTMAX"
    normalised: bool = True  # The chosen experts' weights add up to 1.
    bias: Tensor | None = None  # It counts for the rank, but not for the weight.
    groups: int = 1  # Of consecutive experts. A group is worth the sum of its two highest ranks.
    top_groups: int = 1  # The experts come from so many of the best.
    given_bias: Tensor | None = None  # In place of `bias`, for the rows of images.


@dataclass(frozen=True, eq=False)
class Experts:
    """Gated MLPs, of which each token takes the router's `top_k`."""

    router: Matrix
    gate_up: Matrix
    down: Matrix
    top_k: int
    routing: Routing = Routing()  # noqa: RUF009 (it is a tuple)
    activation: Activation = SILU


class Ops(SparseOps[T], Protocol[T]):
    """No operation lets one token's result depend on the rest of the step."""

    def embed(self, table: Matrix, scale: float = 1.0) -> T:
        """The table's row for each token, times `scale`."""

    def given(self, width: int, otherwise: T | None = None) -> T:
        """The row that the step gives for a token, such as an image's, or else `otherwise`'s."""

    def rms_norm(self, x: T, gain: Tensor, epsilon: float, *, residual: T | None = None) -> T:
        """residual + the norm of x."""

    def layer_norm(self, x: T, gain: Tensor, bias: Tensor, epsilon: float) -> T: ...

    def linear(self, x: T, w: Matrix, *, scale: float = 1.0, residual: T | None = None) -> T:
        """residual + scale * w(x). Each map of a stack has its own share of x and of the result."""

    def gelu(self, x: T, w: Matrix) -> T:
        """GELU(w(x)), in its approximation by tanh."""

    def exact_gelu(self, x: T) -> T: ...

    def swiglu(self, x: T, gate_up: Matrix, activation: Activation = SILU) -> T:
        """By default, silu(gate(x)) * up(x)."""

    def attend(self, qkv: T, attention: Attention) -> T:
        """Rotate queries and keys, cache keys and values, and attend over the cache."""

    def attend_latent(self, queries: T, turning: T, kv: T, attention: Attention) -> T:
        """Each head's query is its share of `queries`, then its share of `turning`."""

    def cache(self, kv: T, attention: Attention) -> None:
        """As `attend`, for tokens that have no queries."""

    def mix_experts(self, x: T, experts: Experts, *, scale: float = 1.0, residual: T) -> T:
        """residual + scale * the mix of each token's experts."""


@dataclass(frozen=True)
class Outputs(Generic[T]):
    """A back end computes a value only for the tokens that need it."""

    logits: T
    final: T  # What the heads read.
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

    def check(self, table: Matrix, layers: int) -> None:
        """Raise `StartupError` unless it was made for a target with these embeddings and layers."""

    def remember(self, ops: Ops[T], layers: Sequence[T]) -> None:
        """Cache its context. This runs as part of each of the target's steps."""

    def forward(self, ops: Ops[T]) -> Outputs[T]:
        """Over the last token and then masks, which see the context and each other."""


@runtime_checkable
class SelfDrafting(Protocol):
    """A model whose checkpoint may hold a drafter."""

    @property
    def drafter(self) -> Drafter | None: ...
