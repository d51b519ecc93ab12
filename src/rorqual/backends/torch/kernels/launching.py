"""How kernels are compiled and launched."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

import torch
import triton
import triton.language as tl

from rorqual.util import host

F = TypeVar("F", bound=Callable[..., Any])

INTERPRETED: bool = triton.knobs.runtime.interpret
# The interpreter cannot multiply BF16, so there all that tensor cores would read stays float32.
NARROW, HALF = (torch.float32,) * 2 if INTERPRETED else (torch.bfloat16, torch.float16)
OPERAND = tl.constexpr(tl.float32 if INTERPRETED else tl.bfloat16)
# Triton 3.6 must be told that a tuple within a constant is one too.
constant = (lambda value: value) if INTERPRETED else tl.constexpr

_TURN = threading.Lock() if INTERPRETED else nullcontext()  # The interpreter's state is global.
_COMPILING = ContextVar("compiling", default=False)


class Gpu(NamedTuple):
    capability: int  # Such as 90.
    processors: int
    shared_bytes: int  # The most that a program may have.

    @property
    def is_roomy(self) -> bool:
        return self.shared_bytes > 200 << 10


@cache
def gpu() -> Gpu:
    """Describe the GPU in use. The interpreter counts as one with a single processor."""
    if INTERPRETED:
        return Gpu(0, 1, 227 << 10)
    driver = triton.runtime.driver.active
    facts = driver.utils.get_device_properties(driver.get_current_device())
    return Gpu(
        driver.get_current_target().arch, facts["multiprocessor_count"], facts["max_shared_mem"]
    )


@cache
def options() -> dict[str, bool]:
    """Give the options of every launch. From sm_90 on, one can overlap the end of the last."""
    return {"enable_fp_fusion": False, "launch_pdl": gpu().capability >= 90}


class Kernel:
    """A Triton kernel. Its `tl.int32` arguments may vary with the batch, but not its constants.

    Triton would compile again for a number that is 1 or a multiple of 16, and might then lay a sum
    out otherwise. Nor may it choose where to fuse a multiplication with an addition.

    It must begin with `await_inputs`.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        assert "await_inputs" in function.__code__.co_names
        varying = [name for name, kind in function.__annotations__.items() if kind is tl.int32]
        self.compiled = triton.jit(function, do_not_specialize=varying)

    def __call__(self, grid: tuple[int, ...], *arguments: object, **named: object) -> None:
        with _TURN:
            self.compiled.run(*arguments, grid=grid, warmup=_COMPILING.get(), **named, **options())


@contextmanager
def compiling(where: torch.device) -> Iterator[None]:
    """Compile the kernels that this thread calls, on all cores, and run none.

    One that fails to compile raises its error when it is first run. `tl.target_info` describes the
    compiling thread's GPU, so each must be on this one.
    """
    token = _COMPILING.set(True)
    pool = ThreadPoolExecutor(
        host.usable_cores(), initializer=torch.cuda.set_device, initargs=(where,)
    )
    try:
        with pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            yield
    finally:
        _COMPILING.reset(token)


def inline(function: F) -> F:
    """Declare a function that kernels can call."""
    return cast(F, triton.jit(function))


if INTERPRETED:

    @inline
    def dot(
        a: tl.tensor, b: tl.tensor, total: tl.tensor = None, PRECISION: tl.constexpr = None
    ) -> tl.tensor:
        """Multiply tiles with all rows treated alike, which the interpreter's BLAS would not do."""
        products = tl.sum(a[:, :, None] * b[None, :, :], 1)
        return products if total is None else total + products

    @inline
    def await_inputs() -> None:
        pass

else:
    dot = tl.dot

    @inline
    def await_inputs() -> None:
        """Wait for the kernels before this one, and let the next be launched meanwhile (PDL)."""
        if tl.target_info.cuda_capability_geq(9):
            tl.extra.cuda.gdc_wait()
            tl.extra.cuda.gdc_launch_dependents()


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int, least: int = 1) -> int:
    """Round a tile's side up to a power of two."""
    return max(1 << (size - 1).bit_length(), least)
