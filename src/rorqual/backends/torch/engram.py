"""Tables of n-grams. They are far larger than any device, so the host fetches their rows."""

from itertools import accumulate

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rorqual.backends.blocks import BLOCK_TYPES, widen
from rorqual.backends.sparse import Ngrams
from rorqual.backends.step import Chunk

_FLOATS = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
}


def name_of(ngrams: Ngrams) -> str:
    """Give the name of a table's rows among a step's arrays."""
    return f"ngrams {id(ngrams)}"


class NgramTable:
    def __init__(self, ngrams: Ngrams) -> None:
        self.name = name_of(ngrams)
        self._ngrams, self._table = ngrams, ngrams.map()
        self.width = len(ngrams.moduli) * ngrams.dim
        self._classes = ngrams.classes.read().astype(np.uint64)

    def rows(self, chunk: Chunk) -> NDArray[np.float32]:
        """Fetch each token's rows, end to end."""
        numbers, (shards, scales) = self._numbers(chunk).ravel(), self._table
        owners, places = np.divmod(numbers, len(shards[0]))
        codes = np.empty((len(numbers), shards[0].shape[1]), np.uint8)
        for owner in np.unique(owners):
            codes[owners == owner] = shards[owner][places[owners == owner]]
        if (dtype := self._ngrams.dtype) in BLOCK_TYPES:
            values = widen(codes.view(BLOCK_TYPES[dtype].dtype), dtype)
        else:
            values = codes.view(_FLOATS[dtype]).astype(np.float32)
        if scales is not None:
            factors = scales[numbers].view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
            values *= factors.repeat(self._ngrams.dim // scales.shape[1], axis=1)
        return values.reshape(len(chunk.tokens), -1)

    def _numbers(self, chunk: Chunk) -> NDArray[np.int64]:
        ngrams, count = self._ngrams, len(chunk.tokens)
        ids = np.array([*[-1] * len(ngrams.multipliers), *chunk.before, *chunk.tokens])
        ids[[index - count for index in chunk.embeddings]] = -1
        hashes = [np.zeros(count, np.uint64)]
        ended = np.zeros(count, bool)  # Nothing counts from before an image, or the start.
        for back, multiplier in enumerate(ngrams.multipliers):
            tokens = ids[len(ids) - back - count : len(ids) - back]
            ended |= (tokens < 0) | ((tokens == ngrams.separator) & (back > 0))
            classes = np.where(ended, np.uint64(ngrams.pad), self._classes[tokens])
            hashes.append(hashes[-1] ^ classes * np.uint64(multiplier))
        columns = np.stack(hashes[2:], 1).repeat(len(ngrams.moduli) // len(hashes[2:]), axis=1)
        within: NDArray[np.int64] = (columns % np.array(ngrams.moduli, np.uint64)).astype(np.int64)
        return within + np.array([0, *accumulate(ngrams.moduli[:-1])])
