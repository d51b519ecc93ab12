"""Where tensors live, and how work is queued there."""

import gc
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rorqual.backends.torch import plain
from rorqual.backends.torch.contract import Kernels
from rorqual.core.errors import StartupError
from rorqual.util import host

Work = Callable[[], object]


class Event(Protocol):
    """A point in a stream of work, with the methods of a CUDA event."""

    def query(self) -> bool:
        """Say whether it has been reached."""

    def wait(self) -> None:
        """Make the current stream wait for it, but not the host."""

    def synchronize(self) -> None:
        """Make the host wait for it."""

    def elapsed_time(self, later: Any, /) -> float:
        """Give the milliseconds from it to a later event."""


Stream = Callable[[Work], Event]  # Queues work in order, on a CUDA stream beside that of the steps.
Capture = Callable[[Work], Work]  # Captures the work as a CUDA graph, and gives its launcher.


@dataclass(frozen=True)
class _Passed:
    at: float = field(default_factory=time.perf_counter)

    def query(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "_Passed") -> float:
        return 1000 * (later.at - self.at)


class Device:
    """Any device that PyTorch has. The host waits for its work, and its kernels are plain."""

    def __init__(self, where: torch.device, kernels: Kernels = plain) -> None:
        self.where, self.kernels = where, kernels
        self.same_bits = kernels is not plain
        self.is_host = where.type == "cpu"
        self.name = "Triton's interpreter" if self.same_bits else str(where)
        self.narrow = torch.float32  # What norms hand to products.

    @property
    def summary(self) -> str:
        if self.same_bits:
            return f"Triton kernels on {self.name}"
        return f"plain PyTorch on {self.name} (without the same-bits promise)"

    @property
    def identity(self) -> str:
        """The facts about the device that change bits."""
        triton = version("triton") if self.same_bits else "plain"
        return f"{self.where.type} {torch.__version__} {triton}"

    def operand(self, stored: torch.dtype) -> torch.dtype:
        """Give the type in which weights are multiplied. A CPU would round its sums to 16 bits."""
        return torch.float32 if self.is_host and not self.same_bits else stored

    def free_bytes(self) -> int:
        try:
            if not self.is_host:
                return torch.accelerator.get_memory_info(self.where)[0]
        except RuntimeError:  # Those that cannot tell share the host's memory, as Apple's do.
            pass
        return host.available_memory()

    def release(self) -> None:
        """Give back the memory that PyTorch keeps for reuse."""
        if not self.is_host:
            gc.collect()
            torch.accelerator.empty_cache()

    def active(self) -> AbstractContextManager[object]:
        """Make the device current, so that this thread can launch kernels."""
        return nullcontext()

    def zeros(self, rows: int, width: int) -> Tensor:
        """Allocate zeroed bytes. The host's take no memory until they are written."""
        if self.is_host:
            return torch.from_numpy(np.zeros((rows, width), np.uint8))
        return torch.zeros(rows, width, dtype=torch.uint8, device=self.where)

    def staging(self, size: int) -> Tensor:
        """Allocate host bytes that can be copied to or from the device without a wait."""
        return torch.empty(size, dtype=torch.uint8)

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Copy to or from a `staging` buffer. The copy is complete at the next event."""
        target.copy_(source)

    def record_event(self) -> Event:
        if not self.is_host:
            torch.accelerator.synchronize(self.where)
        return _Passed()

    def new_stream(self) -> Stream:
        def queue(work: Work) -> Event:
            work()
            return self.record_event()

        return queue

    def capturing(self) -> Capture | None:
        """Give a capturer of CUDA graphs. Its graphs share memory, so they must not overlap."""
        return None

    def prepare_kernels(self, kinds: Iterable[str]) -> None:
        """Do what must come before the first pass with weights of these types."""

    def compiling(self) -> AbstractContextManager[object]:
        """Within this, kernels may be compiled and not run, so that their results mean nothing."""
        return nullcontext()


class Cuda(Device):
    """A CUDA device, for which the host only queues work."""

    def __init__(self, where: torch.device) -> None:
        self._capability = torch.cuda.get_device_capability(where)
        fits = not torch.version.hip and self._capability >= (8, 0) and find_spec("triton")
        super().__init__(where, _triton_kernels(interpreted=False) if fits else plain)
        self.name = torch.cuda.get_device_name(where)
        self.narrow = torch.bfloat16 if fits else torch.float32

    @property
    def identity(self) -> str:
        return f"{super().identity} {self._capability}"

    def operand(self, stored: torch.dtype) -> torch.dtype:
        lacking = stored == torch.bfloat16 and not torch.version.hip and self._capability < (8, 0)
        return torch.float32 if lacking else stored

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.where)[0]

    def active(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.where)

    def staging(self, size: int) -> Tensor:
        # PyTorch keeps pinned buffers for reuse, and hands none out before its copies are done.
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def copy(self, source: Tensor, target: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def record_event(self) -> Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.where))
        return event

    def new_stream(self) -> Stream:
        stream = torch.cuda.Stream(self.where)

        def queue(work: Work) -> Event:
            with self.active(), torch.cuda.stream(stream):
                work()
                return self.record_event()

        return queue

    def capturing(self) -> Capture | None:
        # PyTorch hands its streams out in turn. With a priority, this one is never `new_stream`'s.
        stream, pool = torch.cuda.Stream(self.where, priority=-1), torch.cuda.graph_pool_handle()
        graphs = []  # Failed ones too, since PyTorch refuses a pool whose last graph has gone.

        def capture(work: Work) -> Work:
            graphs.append(graph := torch.cuda.CUDAGraph())
            # Not `torch.cuda.graph`, which would wait for the device. The store's threads carry on.
            with torch.cuda.stream(stream):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
            return graph.replay

        return capture if self.same_bits else None  # The plain kernels read the device.

    def prepare_kernels(self, kinds: Iterable[str]) -> None:
        if self.same_bits:
            from rorqual.backends.torch.probing import prepare_tiles

            with self.active():
                prepare_tiles(self, kinds)

    def compiling(self) -> AbstractContextManager[object]:
        from rorqual.backends.torch.kernels.launching import compiling

        return compiling(self.where)


def open_device(name: str | None, rank: int = 0) -> Device:
    """Open the named device, by default the accelerator. Ranks take its GPUs in turn."""
    if name == "interpreter":
        return Device(torch.device("cpu"), _triton_kernels(interpreted=True))
    present = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if present else 0
    try:
        where = torch.device(name or present or "cpu")
    except RuntimeError:
        raise StartupError(
            f"PyTorch knows no device {name!r}; name one such as cuda, cuda:1, mps or cpu, "
            "or install its maker's plug-in, such as torch_npu for npu"
        ) from None
    if where.type == "cpu":
        return Device(where)
    if not present or where.type != present.type:
        raise StartupError(
            f"device is {name}, but PyTorch {torch.__version__} finds no such device; install its "
            f"driver and a build of PyTorch for it, or set device to {present or 'cpu'}"
        )
    where = torch.device(where.type, rank % count if where.index is None else where.index)
    if where.index >= count:
        raise StartupError(f"device is {name}, but the last one here is {where.type}:{count - 1}")
    return Cuda(where) if where.type == "cuda" else Device(where)


def _triton_kernels(interpreted: bool) -> Kernels:
    if interpreted and "triton" not in sys.modules:  # It reads this once, on import.
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        kernels = import_module("rorqual.backends.torch.kernels")
    except ImportError:
        raise StartupError("Triton is missing: install Rorqual's extra `torch`") from None
    if interpreted != kernels.launching.INTERPRETED:
        advice = "set TRITON_INTERPRET=1" if interpreted else "unset TRITON_INTERPRET"
        raise StartupError(f"Triton is set up for another device; {advice} and start again")
    return kernels
