"""The operations that DeepSeek-V4.1 adds: residual streams, sparse attention and n-gram tables.

RoPE here turns neighbouring channels together, at the end of a row. A cache has one format whatever
the options say: FP8 for windows, and FP4 for entries and their index keys.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from numpy.typing import NDArray

from rorqual.backends.integrity import MappedFile
from rorqual.backends.weights import Matrix, Rope, Tensor

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Connection:
    """How one sublayer meets n streams, which lie side by side in a row.

    Its weights are n shares for the next sublayer's input, n gains for this one's output, and an
    n by n matrix that mixes the streams. They come from base + scale * map(the normed streams).
    """

    map: Matrix
    base: Tensor
    scale: Tensor  # One for each of the three.
    rounds: int  # Of Sinkhorn's normalisation.
    floor: float
    epsilon: float


@dataclass(frozen=True, eq=False)
class Pairs:
    """Where the first token of a pair waits for the second. No full page needs it."""

    dim: int
    window: int = 2


@dataclass(frozen=True, eq=False)
class Entries:
    """A compressed cache: a row and an index key for each `ratio` tokens."""

    ratio: int
    dim: int
    index_dim: int
    rope: Rope
    window: None = None


@dataclass(frozen=True, eq=False)
class SparseAttention:
    """All heads read the same rows, as keys and as values: a window, and chosen entries."""

    dim: int
    scale: float
    rope: Rope
    sinks: Tensor
    window: int
    in_decoder: bool = False  # Under replay, only a prompt's last window of tokens comes this far.


class Pool(NamedTuple):
    """The blocks of entries within which later indexers search."""

    blocks: int
    block_size: int


@dataclass(frozen=True, eq=False)
class Ngrams:
    """A token has a row for each modulus, shared out among its 2-grams, 3-grams and so on.

    An n-gram's hash is the xor of its tokens' classes times the multipliers, newest first. Each
    modulus has a stretch of the table to itself.
    """

    classes: Tensor
    pad: int  # The class of all that lies before an image or the start.
    multipliers: tuple[int, ...]
    moduli: tuple[int, ...]
    dim: int
    map: Callable[[], tuple[NDArray[Any], NDArray[Any]]]  # E4M3 rows and E8M0 scales, left on disk.
    files: tuple[MappedFile, ...] = ()  # Where those lie.


class SparseOps(Protocol[T]):
    def spread_streams(self, x: T, count: int) -> T: ...

    def weigh_streams(self, streams: T, connection: Connection) -> T: ...

    def merge_streams(self, streams: T, shares: T | tuple[float, ...], count: int) -> T:
        """Their sum, by these shares or by those of a connection's weights."""

    def update_streams(self, streams: T, y: T, weights: T) -> T: ...

    def compress(self, x: T, pairs: Pairs) -> T:
        """For a pair's second token, both values pooled by the softmax of their gates; else zeros.

        A row of `x` is a value and then its gate.
        """

    def cache_entries(self, rows: T, keys: T, entries: Entries) -> None:
        """From each token that completes a group, turned by the group's first position."""

    def select(
        self,
        queries: T,
        weights: T,
        entries: Entries,
        count: int,
        pool: Pool | None = None,
        within: T | None = None,
    ) -> tuple[T, T | None]:
        """The entries with the highest Σ weight * max(0, query · key), the earliest among equals.

        With a `pool`, it searches `within` one, or else also gives one.
        """

    def attend_sparse(
        self,
        queries: T,
        kv: T,
        attention: SparseAttention,
        chosen: tuple[Entries, T] | None = None,
    ) -> T: ...

    def cache_window(self, kv: T, attention: SparseAttention) -> None:
        """As `attend_sparse`, for tokens that have no queries."""

    def look_up(self, ngrams: Ngrams) -> T: ...

    def inject(self, streams: T, keys_and_value: T, gain: Tensor, epsilon: float) -> T:
        """Add the value to each stream, as far as that matches its key. Images pass unchanged."""
