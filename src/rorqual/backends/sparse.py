"""What the operations for hyper-connections, sparse attention and n-gram tables take.

All but `BlockIndex` are DeepSeek-V4.1's, whose RoPE rotates pairs of neighbouring channels at the
end of a row. Whatever the options say, it caches windows as FP8, and compressed KV as FP4.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.integrity import MappedFile
from rorqual.backends.weights import Matrix, Rope, Tensor


@dataclass(frozen=True, eq=False)
class HyperConnection:
    """Connects one sublayer to n residual streams (mHC), which lie side by side in a row.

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
class CompressorState:
    """Holds the first token of a pair until the second arrives. No full page needs it."""

    dim: int
    window: int = 2


@dataclass(frozen=True, eq=False)
class CompressedKv:
    """A cache with one entry for each `ratio` tokens. An entry is a row and an index key."""

    ratio: int
    dim: int
    index_dim: int
    rope: Rope
    window: None = None


@dataclass(frozen=True, eq=False)
class SparseAttention:
    """Attention over a window and selected entries. All heads share each row as key and value."""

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
class BlockIndex:
    """An indexer's cache: a float32 key for each block of `size` tokens, with the usual RoPE."""

    size: int
    dim: int
    rope: Rope
    window: None = None


class NgramRows(NamedTuple):
    """The bytes of a table of n-grams, which stay on disk."""

    shards: list[NDArray[np.uint8]]  # Each is [rows, bytes]. Only the last may have fewer rows.
    scales: NDArray[np.uint8] | None = None  # E8M0, for each 32 values of E4M3.


@dataclass(frozen=True, eq=False)
class Ngrams:
    """An Engram table. A token has a row for each modulus, from its 2-grams, 3-grams and so on.

    An n-gram's hash is the xor of its tokens' classes times the multipliers, newest first. Each
    modulus has a stretch of the table to itself.
    """

    classes: Tensor
    pad: int  # The class of all that lies before an image or the start.
    multipliers: tuple[int, ...]
    moduli: tuple[int, ...]
    dim: int
    map: Callable[[], NgramRows]
    files: tuple[MappedFile, ...] = ()  # Where those lie.
    separator: int = -1  # For the tokens after this one, it is a start.
    dtype: str = "F8_E4M3"  # Or a type of float, or of GGUF's blocks.
