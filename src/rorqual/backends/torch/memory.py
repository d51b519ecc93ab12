"""How a device's memory is shared between weights, work and the KV cache."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rorqual.backends.torch.device import Device
from rorqual.core.errors import RorqualError, StartupError
from rorqual.util.units import format_size

_WORKING_MEMORY = 256 << 20  # At least.
GPU_RESERVE = 1 << 30  # For graphs, long contexts' scores and an image encoder.


def check_room(device: Device, weights: int, wanted: int | None) -> None:
    device.release()
    free = device.free_bytes()
    if weights + _WORKING_MEMORY + (wanted or 0) > free:
        raise StartupError(
            f"too little memory: {device.name} has {format_size(free)} free, but the weights take "
            f"{format_size(weights)}, the server {format_size(_WORKING_MEMORY)}"
            + (f" and the KV cache {format_size(wanted)}" if wanted else "")
            + "; take a smaller model or --memory, or spread it with --pipeline-parallel or "
            "--expert-parallel"
        )


def cache_bytes(device: Device, sharers: int, reserve: int = 0) -> int:
    """Size the KV cache by what is free once the weights and the largest step have theirs."""
    free = max(device.free_bytes() - reserve, 0)
    if device.where.type != "cuda":  # The host may need the rest.
        return max(free - _WORKING_MEMORY, 0) // 2 // sharers
    return max(free - GPU_RESERVE, free // 2) * 9 // 10


@contextmanager
def starting(device: Device) -> Iterator[None]:
    """Turn whatever the device refuses at start into a one-line `StartupError`."""
    try:
        with device.active():
            yield
    except (torch.OutOfMemoryError, MemoryError):
        raise StartupError(
            f"too little memory: {device.name} ran out while the model was loaded; "
            "lower --memory, free the device, or take a smaller model"
        ) from None
    except RorqualError:
        raise
    except subprocess.CalledProcessError as error:
        complaint = "Triton could not build its launcher: install a C compiler and Python's headers"
        raise StartupError(complaint) from error
    except Exception as error:  # PyTorch and Triton raise many kinds.
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"{device.name} cannot run this model: {cause}") from error
