"""FP8 and FP4 as bytes, by integer operations that every device has.

All rounding is to nearest, ties to even. FP4 has its even channels in the low nibbles.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Form(NamedTuple):
    """A packed row is its codes, and then a byte of scale for each `block` of them."""

    bits: int  # E4M3 or E2M1.
    block: int
    least: float  # A block's peak counts as no smaller.
    powers: bool  # Its scales are E8M0, or else E4M3.

    @property
    def top(self) -> float:
        return 448.0 if self.bits == 8 else 6.0

    def row_bytes(self, dim: int) -> int:
        return dim * self.bits // 8 + dim // self.block


WINDOW = Form(8, 32, 1e-4, powers=True)
ENTRY = Form(4, 16, 6 * 2.0**-9, powers=False)
INDEX = Form(4, 32, 6 * 2.0**-126, powers=True)


def from_e4m3(codes: Tensor) -> Tensor:
    """Decode FP8, whose bits are those of a float16 256 times smaller, subnormals included."""
    bits = codes.view(torch.int8).to(torch.int16) << 7 & ~0x4000
    return bits.view(torch.float16).float() * 256


def from_e2m1(pairs: Tensor) -> Tensor:
    nibbles = torch.stack([pairs << 4, pairs & 0xF0], -1).flatten(-2)
    bits = nibbles.view(torch.int8).to(torch.int16) << 5 & ~0x7000
    return bits.view(torch.float16).float() * 2**14


def from_e8m0(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).clamp(min=1 << 22).view(torch.float32)  # 2^-127 is subnormal.


def scaled(values: Tensor, scales: Tensor) -> Tensor:
    """Apply scales, each of which serves an equal stretch of the last axis."""
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def unpack(rows: Tensor, dim: int, form: Form) -> Tensor:
    codes, scales = rows.tensor_split([dim * form.bits // 8], -1)
    values = from_e4m3(codes) if form.bits == 8 else from_e2m1(codes)
    return scaled(values, from_e8m0(scales) if form.powers else from_e4m3(scales))


def pack(x: Tensor, form: Form) -> Tensor:
    blocks = x.float().unflatten(-1, (-1, form.block))
    peaks = blocks.abs().amax(-1).clamp(min=form.least)
    steps = peaks / torch.full_like(peaks, form.top)  # A GPU would multiply by a scalar's inverse.
    if form.powers:
        scales = ((steps.view(torch.int32) + 0x7FFFFF) >> 23).clamp(1, 253).to(torch.uint8)
    else:
        scales = _to_e4m3(steps)
    steps = from_e8m0(scales) if form.powers else from_e4m3(scales)
    shrunk = (blocks / steps[..., None]).flatten(-2)
    if form.bits == 8:
        return torch.cat([_to_e4m3(shrunk), scales], -1)
    codes = _to_e2m1(shrunk)
    return torch.cat([codes[..., 0::2] | codes[..., 1::2] << 4, scales], -1)


def _to_e4m3(x: Tensor) -> Tensor:
    size = x.abs().clamp(max=448)
    bits = size.view(torch.int32)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    small = (size * 2**9).round().int()
    return (torch.where(size < 2**-6, small, normal) | (x < 0).int() << 7).to(torch.uint8)


def _to_e2m1(x: Tensor) -> Tensor:
    size = x.abs()
    # Its values are half apart up to 2, one apart up to 4, and then two.
    large = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    codes = torch.where(size < 2, (2 * size).round(), large).clamp(max=7)
    return codes.to(torch.uint8) | (x < 0).to(torch.uint8) << 3
