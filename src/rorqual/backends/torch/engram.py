"""Tables of n-grams. They are far larger than any device, so the host fetches their rows."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.sparse import Ngrams
from rorqual.backends.step import Chunk


def name_of(ngrams: Ngrams) -> str:
    """Give the name of a table's rows among a step's arrays."""
    return f"ngrams {id(ngrams)}"


class NgramTable:
    def __init__(self, ngrams: Ngrams) -> None:
        self.name = name_of(ngrams)
        self._ngrams, self._tables = ngrams, ngrams.map()
        self._classes = ngrams.classes.read().astype(np.uint64)

    def rows(self, chunk: Chunk) -> NDArray[np.uint8]:
        """Fetch [tokens, moduli, bytes]: E4M3 values, and then their scales."""
        numbers = self._numbers(chunk)
        return np.concatenate([table[numbers].view(np.uint8) for table in self._tables], axis=-1)

    def _numbers(self, chunk: Chunk) -> NDArray[np.int64]:
        ngrams, count = self._ngrams, len(chunk.tokens)
        ids = np.array([*[-1] * len(ngrams.multipliers), *chunk.before, *chunk.tokens])
        ids[[index - count for index in chunk.embeddings]] = -1
        hashes = [np.zeros(count, np.uint64)]
        ended = np.zeros(count, bool)  # Nothing counts from before an image, or the start.
        for back, multiplier in enumerate(ngrams.multipliers):
            tokens = ids[len(ids) - back - count : len(ids) - back]
            ended |= tokens < 0
            classes = np.where(ended, np.uint64(ngrams.pad), self._classes[tokens])
            hashes.append(hashes[-1] ^ classes * np.uint64(multiplier))
        columns = np.stack(hashes[2:], 1).repeat(len(ngrams.moduli) // len(hashes[2:]), axis=1)
        within: NDArray[np.int64] = (columns % np.array(ngrams.moduli, np.uint64)).astype(np.int64)
        return within + np.array([0, *accumulate(ngrams.moduli[:-1])])
