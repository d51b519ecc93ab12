"""Copies many small arrays between host and device as one buffer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rorqual.backends.torch.device import Device

Arrays = Mapping[str, NDArray[Any]]

_ALIGNMENT = 16  # Triton would compile a kernel again for a pointer with less.
_TYPES = {np.int32: torch.int32, np.float32: torch.float32, np.uint8: torch.uint8}


class InputBuffer:
    """A buffer on the device for arrays of these shapes, which a CUDA graph can keep reading."""

    def __init__(self, device: Device, arrays: Arrays) -> None:
        self._device, self._places, size = device, {}, 0
        for name, array in arrays.items():
            self._places[name] = slice(size, size + array.nbytes)
            size += array.nbytes + -array.nbytes % _ALIGNMENT
        self._bytes = torch.empty(size, dtype=torch.uint8, device=device.where)
        self.tensors = {
            name: self._bytes[self._places[name]].view(_TYPES[array.dtype.type]).view(array.shape)
            for name, array in arrays.items()
        }

    def fill(self, arrays: Arrays) -> dict[str, Tensor]:
        staged = self._device.staging(len(self._bytes))
        room = staged.numpy()
        for name, array in arrays.items():
            room[self._places[name]] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self._device.copy(staged, self._bytes)
        return self.tensors


def upload(device: Device, arrays: Arrays) -> dict[str, Tensor]:
    return InputBuffer(device, arrays).fill(arrays)


def upload_ids(device: Device, ids: Sequence[int]) -> Tensor:
    return upload(device, {"ids": np.array(ids, np.int32)})["ids"]


def download(device: Device, tensor: Tensor) -> Tensor:
    """Start a copy to the host. The result holds the values once the next event is reached."""
    staged = device.staging(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
    device.copy(tensor, staged)
    return staged
