"""How kernels are compiled and launched."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from types import MappingProxyType
from typing import Any, TypeVar, cast

import torch
import triton
import triton.language as tl

F = TypeVar("F", bound=Callable[..., Any])

INTERPRETED: bool = triton.knobs.runtime.interpret
# The interpreter cannot multiply BF16, so there all that tensor cores would read stays float32.
NARROW, HALF = (torch.float32,) * 2 if INTERPRETED else (torch.bfloat16, torch.float16)
OPERAND = tl.constexpr(tl.float32 if INTERPRETED else tl.bfloat16)

_TURN = threading.Lock() if INTERPRETED else nullcontext()  # The interpreter's state is global.


class Kernel:
    """A Triton kernel. Its `tl.int32` arguments may vary with the batch, but not its constants.

    Triton would compile again for a number that is 1 or a multiple of 16, and might then lay a sum
    out otherwise. Nor may it choose where to fuse a multiplication with an addition.
    """

    OPTIONS = MappingProxyType({"enable_fp_fusion": False})

    def __init__(self, function: Callable[..., None]) -> None:
        varying = [name for name, kind in function.__annotations__.items() if kind is tl.int32]
        self.compiled = triton.jit(function, do_not_specialize=varying)

    def __call__(self, grid: tuple[int, ...], *arguments: object, **named: object) -> None:
        with _TURN:
            self.compiled[grid](*arguments, **named, **self.OPTIONS)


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

else:
    dot = tl.dot


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int, least: int = 1) -> int:
    """Round a tile's side up to a power of two."""
    return max(1 << (size - 1).bit_length(), least)
