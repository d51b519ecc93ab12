"""What the families with hashed tables of n-grams share."""

import math
import mmap
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.integrity import MappedFile


def prime_moduli(least: int, heads: int, nth: int) -> tuple[int, ...]:
    """Give the moduli of a model's nth table. Tables take the primes from `least` on in turn."""
    numbers = count(max(least, 2))
    primes = (n for n in numbers if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    return tuple(islice(primes, nth * heads, (nth + 1) * heads))


def map_rows(file: MappedFile, rows: int) -> NDArray[np.uint8]:
    file.memory.madvise(mmap.MADV_RANDOM)  # Or each row would bring its neighbours in too.
    return np.frombuffer(file.memory, np.uint8, file.size, file.start).reshape(rows, -1)
