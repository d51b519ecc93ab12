"""Estimates the memory that a model's weights will take, without reading them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rorqual.backends.blocks import BLOCK_TYPES
from rorqual.backends.cpu.startup import WORKING_MEMORY, choose_weights
from rorqual.backends.encoder_backend import TextEncoder, encoder_formats
from rorqual.backends.opening import require_torch
from rorqual.backends.ops import Drafter, Matrix, Model, Tensor
from rorqual.backends.tracer import find, trace
from rorqual.core.options import EngineOptions
from rorqual.util import host

_BYTES = {"q8": 34 / 32, "q4": 18 / 32, "F32": 4, "F16": 2, "BF16": 2}  # Of a weight.
_HOST_WORK = 32 << 20  # A step's activations and logits.


class Memory(NamedTuple):
    """The memory in which a model would lie."""

    device: str  # "cpu" for the host's.
    free: int
    working: int  # What each model takes there, beside its weights and its KV cache.


def memory_for(options: EngineOptions) -> Memory:
    if options.backend == "torch":
        require_torch()
        from rorqual.backends.torch.device import open_device
        from rorqual.backends.torch.memory import GPU_RESERVE

        if not (device := open_device(options.device)).is_host:
            return Memory(str(device.where), device.free_bytes(), GPU_RESERVE)
    return Memory("cpu", max(host.available_memory() - WORKING_MEMORY, 0), _HOST_WORK)


def weight_bytes(model: Model, options: EngineOptions, drafter: Drafter | None = None) -> int:
    """Add up the matrices of a model, with its vision tower and its drafter."""
    graph, _ = trace(model.forward)
    wanted = options.weights if options.backend == "cpu" else "stored"
    is_encoder = isinstance(model, TextEncoder)
    formats = encoder_formats(wanted) if is_encoder else [choose_weights(graph, wanted)]
    matrices = *find(Matrix, graph), *_matrices_in([model, drafter])
    tensors = {part for matrix in matrices for part in matrix.parts}
    sizes = ((each, _BYTES.get(f) or _stored_bytes(each)) for each in tensors for f in formats)
    return int(sum(math.prod(tensor.shape) * size for tensor, size in sizes))


def _matrices_in(thing: object) -> Iterator[Matrix]:
    """Search the attributes of models, for parts that are traced only once they are loaded."""
    if isinstance(thing, Matrix):
        yield thing
    elif isinstance(thing, tuple | list):
        for each in thing:
            yield from _matrices_in(each)
    elif type(thing).__module__.startswith("rorqual.models") and hasattr(thing, "__dict__"):
        yield from _matrices_in(list(vars(thing).values()))


def _stored_bytes(tensor: Tensor) -> float:
    blocks = BLOCK_TYPES.get(tensor.dtype)
    return blocks.dtype.itemsize / blocks.weights if blocks else _BYTES[tensor.dtype]
