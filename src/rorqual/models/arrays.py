"""Reading a tensor's bytes, whatever file they are in."""

import math
import mmap
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rorqual.errors import StartupError

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}


def read_array(
    path: Path, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> NDArray[Any]:
    try:
        # Anonymous pages go back to the system with the array; malloc would keep some.
        buffer = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        with path.open("rb") as file:
            file.seek(offset)
            if file.readinto(buffer) != len(buffer):
                raise StartupError(f"{path} was truncated while it was being read")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    return np.frombuffer(buffer, dtype).reshape(shape)
