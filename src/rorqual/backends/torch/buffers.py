"""Copies many small arrays between host and device as one buffer."""

import math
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
        self._device, self._offsets, size = device, {}, 0
        for name, array in arrays.items():
            self._offsets[name] = size
            size += array.nbytes + -array.nbytes % _ALIGNMENT
        self._bytes = torch.empty(size, dtype=torch.uint8, device=device.where)
        kinds = {each.dtype for each in arrays.values()}
        typed = {kind: self._bytes.view(_TYPES[kind.type]) for kind in kinds}
        self.tensors = {
            name: _within(typed[each.dtype], self._offsets[name] // each.itemsize, each.shape)
            for name, each in arrays.items()
        }

    def fill(self, arrays: Arrays) -> dict[str, Tensor]:
        staged = self._device.staging(self._bytes.numel())
        room = staged.numpy()
        for name, array in arrays.items():
            np.ndarray(array.shape, array.dtype, room, self._offsets[name])[...] = array
        self._device.copy(staged, self._bytes)
        return self.tensors


def upload(device: Device, arrays: Arrays) -> dict[str, Tensor]:
    return InputBuffer(device, arrays).fill(arrays)


def upload_into(device: Device, array: NDArray[Any], target: Tensor) -> None:
    staged = device.staging(array.nbytes).view(target.dtype).view(array.shape)
    staged.numpy()[...] = array
    device.copy(staged, target)


def upload_ids(device: Device, ids: Sequence[int] | NDArray[np.int32]) -> Tensor:
    target = torch.empty(len(ids), dtype=torch.int32, device=device.where)
    upload_into(device, np.asarray(ids, np.int32), target)
    return target


def download(device: Device, tensor: Tensor) -> Tensor:
    """Start a copy to the host. The result holds the values once the next event is reached."""
    staged = device.staging(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
    device.copy(tensor, staged)
    return staged


def _within(whole: Tensor, first: int, shape: tuple[int, ...]) -> Tensor:
    """View some of a flat tensor in a shape. One call is quicker than a slice and a view."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return whole.as_strided(shape, strides, first)
