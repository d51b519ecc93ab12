"""The operations that models are written in.

A back end's value `T` is a [tokens, width] matrix over all the tokens of a step.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

from rorqual.backends.recurrent import Convolution, DeltaNet, Mamba
from rorqual.backends.sparse import (
    BlockIndex,
    CompressedKv,
    CompressorState,
    HyperConnection,
    Ngrams,
    Pool,
    SparseAttention,
)
from rorqual.backends.weights import Dtype as Dtype
from rorqual.backends.weights import Matrix as Matrix
from rorqual.backends.weights import Rope as Rope
from rorqual.backends.weights import Tensor as Tensor

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])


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
    squared_relu: bool = False  # In place of all that, f(x) = max(x, 0)².


# What `Ops.gate` applies to its gates. GELU is the approximation by tanh.
Function = Literal["IDENTITY", "SIGMOID", "SILU", "GELU"]
SILU = Activation()
SQUARED_RELU = Activation(squared_relu=True)
# GELU's approximation by tanh, since 1 + tanh(z) = 2 * sigmoid(2z).
GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


class Mla(NamedTuple):
    """Multi-head latent attention: a token caches one row, which all heads take as their key.

    The first channels, one for each of the norm's gains, are normalised and are also the value.
    RoPE applies to the others.
    """

    norm: RmsNorm
    interleaved: bool  # RoPE pairs channels 2i and 2i + 1.


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's attention. Each instance owns a slice of every page, or of every window page."""

    heads: int
    kv_heads: int  # Fewer than `heads` for GQA.
    head_dim: int
    scale: float
    rope: Rope | None  # It takes a head's first channels, two for each frequency.
    window: int | None = None  # The keys that a token sees, its own among them.
    query_norm: RmsNorm | None = None  # Of each head, before RoPE.
    key_norm: RmsNorm | None = None
    sinks: Tensor | None = None  # For each head, the score of one more key, whose value is zero.
    mla: Mla | None = None  # For `attend_mla`, which takes none of the three above.
    value_epsilon: float | None = None  # With one, each head's value has an RMS norm, with no gain.
    # With (beta, period), scores are multiplied by 1 + beta * log(1 + position // period).
    position_scale: tuple[float, int] | None = None


@dataclass(frozen=True, eq=False)
class LastRows:
    """The last rows of a value in each page, at their positions modulo `count`, as bfloat16.

    After a hit in mid-page a row may be a later token's, so only a drafter may use this.
    """

    width: int

    count = 8
    window = None


class Routing(NamedTuple):
    """How a router's logits become scores, which rank a token's experts and weigh those chosen."""

    # Softmax takes neither a bias nor groups.
    scores: Literal["SOFTMAX", "SIGMOID", "ROOT_OF_SOFTPLUS"] = "SOFTMAX"
    normalised: bool = True  # The chosen experts' weights add up to 1.
    bias: Tensor | None = None  # It counts for the rank, but not for the weight.
    groups: int = 1  # Of consecutive experts. A group is worth the sum of its two highest ranks.
    top_groups: int = 1  # The experts come from so many of the best.
    image_bias: Tensor | None = None  # In place of `bias`, for the rows of images.
    scales: Tensor | None = None  # For each expert, a factor of its weight after normalising.


@dataclass(frozen=True, eq=False)
class Experts:
    """MLPs, of which each token takes the router's `top_k`."""

    router: Matrix
    gate_up: Matrix
    down: Matrix
    top_k: int
    routing: Routing = Routing()  # noqa: RUF009 (it is a tuple)
    activation: Activation = SILU
    gated: bool = True  # Otherwise `gate_up` has no up outputs.


def writes_state(operation: F) -> F:
    """Declare that an operation writes to the cache, and so runs for every row of a step."""
    vars(operation)["writes_state"] = True
    return operation


class Ops(Protocol[T]):
    """The operations. None lets one token's result depend on the rest of the step."""

    def embed(self, table: Matrix, scale: float = 1.0) -> T:
        """The table's row for each token, times `scale`."""

    def input_embeddings(self, width: int, otherwise: T | None = None) -> T:
        """The row that the step gives for a token, such as an image's, or else `otherwise`'s."""

    def rms_norm(self, x: T, gain: Tensor, epsilon: float, *, residual: T | None = None) -> T:
        """residual + the norm of x."""

    def layer_norm(self, x: T, gain: Tensor, bias: Tensor, epsilon: float) -> T: ...

    def group_norm(self, x: T, size: int, gain: Tensor, epsilon: float) -> T:
        """An RMS norm of each group of `size` channels. The gain is one group's, or all of x's."""

    def gate(self, x: T, gates: T, function: Function, *, residual: T | None = None) -> T:
        """residual + x * function(gates). Each gate serves an equal share of x's channels."""

    def add(self, x: T, y: T | None = None, *, scale: float = 1.0) -> T:
        """scale * (x + y)."""

    def soft_cap(self, x: T, cap: float) -> T:
        """cap * tanh(x / cap)."""

    def clamp(self, x: T, least: float, most: float) -> T: ...

    def columns(self, x: T, first: int, count: int) -> T:
        """Some consecutive channels of x."""

    def gather(self, x: T, order: Tensor) -> T:
        """The channels of x that `order` lists, as I32."""

    def concatenate(self, x: T, y: T) -> T:
        """The channels of x, and then those of y."""

    def linear(self, x: T, w: Matrix, *, scale: float = 1.0, residual: T | None = None) -> T:
        """residual + scale * w(x). Each map of a stack has its own share of x and of the result."""

    def activate(self, x: T, w: Matrix, activation: Activation) -> T:
        """f(w(x)), for a map that is not gated."""

    def exact_gelu(self, x: T) -> T: ...

    def swiglu(self, x: T, gate_up: Matrix, activation: Activation = SILU) -> T:
        """By default, silu(gate(x)) * up(x)."""

    @writes_state
    def attend(self, qkv: T, attention: Attention) -> T:
        """Apply RoPE to queries and keys, cache keys and values, and attend over the cache.

        If `qkv` has no values, the keys serve as those too, before their norm and RoPE.
        """

    def attend_cached(self, queries: T, attention: Attention, query_norm: RmsNorm | None) -> T:
        """Attend over the keys and values that an earlier layer has cached."""

    @writes_state
    def attend_mla(self, queries: T, rope_queries: T, kv: T, attention: Attention) -> T:
        """Attend with MLA. A head's query is its share of `queries`, then of `rope_queries`."""

    @writes_state
    def cache(self, kv: T, attention: Attention) -> None:
        """As `attend` or `attend_mla`, for tokens that have no queries."""

    @writes_state
    def delay(self, x: T, rows: LastRows) -> T:
        """Give each token the row of the token before it, or zeros, and keep x's for later."""

    def recall(self, rows: LastRows) -> T:
        """What `delay` would give, for chunks of one token."""

    def mix_experts(
        self,
        x: T,
        experts: Experts,
        *,
        scale: float = 1.0,
        residual: T | None = None,
        routed_by: T | None = None,
    ) -> T:
        """residual + scale * the mix of each token's experts. The router reads x by default."""

    @writes_state
    def convolve(self, x: T, convolution: Convolution) -> T: ...

    @writes_state
    def delta_rule(self, qkv: T, gates: T, net: DeltaNet) -> T:
        """Run a gated delta net. A row of `gates` is every head's b, and then every head's a."""

    @writes_state
    def selective_scan(self, ubc: T, steps: T, mamba: Mamba) -> T:
        """Run Mamba-2's scan. A row of `ubc` is u, B and C, and one of `steps` each head's dt."""

    @writes_state
    def cache_block_keys(self, keys: T, index: BlockIndex) -> None:
        """Cache the key of each token that ends a block, with RoPE at the block's start."""

    def select_blocks(self, queries: T, index: BlockIndex, count: int) -> T:
        """Select the finished blocks with the highest Σ max(0, query · key) over the heads.

        Among equals, the earliest win.
        """

    def attend_selected(self, queries: T, attention: Attention, selection: T, size: int) -> T:
        """Attend over the selected blocks of `size` cached tokens, and any unfinished one."""

    # The rest are DeepSeek-V4.1's. Qwen3.8-Flash-Next shares its streams and n-grams.

    def spread_streams(self, x: T, count: int) -> T:
        """Copy x into `count` residual streams."""

    def weigh_streams(self, streams: T, connection: HyperConnection) -> T:
        """Compute the hyper-connection's weights for each token."""

    def merge_streams(self, streams: T, shares: T | tuple[float, ...], count: int) -> T:
        """Sum the streams, by fixed shares or by those of a hyper-connection's weights."""

    def update_streams(self, streams: T, y: T, weights: T) -> T:
        """Mix the streams, and add a sublayer's output `y` to each."""

    @writes_state
    def compress(self, x: T, state: CompressorState) -> T:
        """Pool each pair of tokens by the softmax of their gates, into the second token's row.

        A row of `x` is a value and then its gate. The first token of a pair gets zeros.
        """

    @writes_state
    def cache_entries(self, rows: T, keys: T, compressed: CompressedKv) -> None:
        """Cache an entry for each token that ends a group, with RoPE at the group's start."""

    def select(
        self,
        queries: T,
        weights: T,
        compressed: CompressedKv,
        count: int,
        pool: Pool | None = None,
        within: T | None = None,
    ) -> tuple[T, T]:
        """Select the entries with the highest Σ weight * max(0, query · key).

        Among equals, the earliest win. With a `pool`, it searches `within` an earlier indexer's
        blocks, or else chooses the blocks itself. Only then may its second result be used.
        """

    @writes_state
    def attend_sparse(
        self,
        queries: T,
        kv: T,
        attention: SparseAttention,
        compressed: CompressedKv | None = None,
        selection: T | None = None,
    ) -> T:
        """Cache `kv` in the window, and attend over the window and the selected entries."""

    @writes_state
    def cache_window(self, kv: T, attention: SparseAttention) -> None:
        """As `attend_sparse`, for tokens that have no queries."""

    def look_up(self, ngrams: Ngrams) -> T:
        """The table's rows for the n-grams that end at each token."""

    def inject(
        self, streams: T, keys_and_value: T, norm: RmsNorm, *, residual: T | None = None
    ) -> T:
        """residual + the value for each stream, as far as that matches its key. Images get none."""


@dataclass(frozen=True)
class Outputs(Generic[T]):
    """The results of a forward pass. A back end computes each only for the tokens that need it."""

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
    """What an encoder runner runs: it takes one whole sequence at a time, and keeps no state."""

    def forward(self, ops: Ops[T]) -> Sequence[T]: ...


@dataclass(frozen=True, eq=False)
class MarkovHead:
    """The part of a drafter that makes each draft depend on the one before it.

    With e = table[the token before], a draft is sampled from its logits + head(e). The log-odds
    that it is accepted, if those before it are, are confidence · (final, e, 1).
    """

    table: Matrix
    head: Matrix
    confidence: Tensor
    temperatures: tuple[float, ...]  # They divide the log-odds, one for each token of the block.


class Drafter(Protocol):
    """Proposes tokens from the target's last token and its states for those before."""

    def check(self, table: Matrix, layers: int) -> None:
        """Raise `StartupError` unless it was made for a target with these embeddings and layers."""

    def remember(self, ops: Ops[T], layers: Sequence[T]) -> None:
        """Cache its context. This runs as part of each of the target's steps."""

    def forward(self, ops: Ops[T]) -> Outputs[T]:
        """Predict the token after the last one or the last draft. It runs once for each draft."""


@runtime_checkable
class BlockDrafter(Drafter, Protocol):
    """A drafter that runs once, on the last token and then masks, which all see each other."""

    @property
    def mask_token(self) -> int: ...

    @property
    def markov(self) -> MarkovHead: ...


@runtime_checkable
class KnowsFrequentTokens(Protocol):
    """A drafter that may list the tokens which were frequent in its training."""

    @property
    def frequent_tokens(self) -> Sequence[int] | None: ...


@runtime_checkable
class SelfDrafting(Protocol):
    """A model that takes no drafter but the one that its checkpoint may hold."""

    @property
    def drafter(self) -> Drafter | None: ...


@runtime_checkable
class MultiTokenPredicting(Protocol):
    """A model whose checkpoint may hold an MTP head, which is then its default drafter."""

    def mtp_head(self) -> Drafter | None: ...
