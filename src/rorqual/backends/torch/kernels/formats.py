"""FP8 and FP4 in registers. A GPU that lacks the types decodes them by their bits."""

import triton.language as tl

from rorqual.backends.torch.kernels.launching import INTERPRETED, inline

_INTERPRETED = tl.constexpr(INTERPRETED)


@inline
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    if not _INTERPRETED and tl.target_info.cuda_capability_geq(8, 9):
        values = codes.to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        bits = codes.to(tl.uint16)
        half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True)
        values = half.to(tl.float32) * 256.0
    return values


@inline
def from_e2m1(pairs: tl.tensor) -> tl.tensor:
    bits = tl.interleave(pairs & 15, pairs >> 4).to(tl.uint16)
    half = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 16384.0


@inline
def from_e8m0(exponents: tl.tensor) -> tl.tensor:
    return tl.maximum(exponents.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@inline
def to_e4m3(x: tl.tensor) -> tl.tensor:
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - 960
    small = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # That sum has steps of 2^-9.
    return tl.where(size < 0.015625, small, normal) | (x < 0).to(tl.int32) << 7


@inline
def to_e2m1(x: tl.tensor) -> tl.tensor:
    size = tl.minimum(tl.abs(x), 6.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x1FFFFF + (bits >> 22 & 1)) >> 22) - 252
    small = (size + 4194304.0).to(tl.int32, bitcast=True) & 3  # That sum has steps of 1/2.
    return tl.where(size < 1.0, small, normal) | (x < 0).to(tl.int32) << 3


@inline
def spread(scales: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Repeat each column so many times."""
    repeated = tl.broadcast_to(scales[:, :, None], (scales.shape[0], scales.shape[1], BLOCK))
    return tl.reshape(repeated, (scales.shape[0], scales.shape[1] * BLOCK))


@inline
def block_peaks(x: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.max(tl.reshape(tl.abs(x), (x.shape[0], x.shape[1] // BLOCK, BLOCK)), 2)


@inline
def load_rows(rows: tl.tensor, live: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load the first `count` elements at each live pointer, and zeros elsewhere."""
    at = tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + at, live[:, None] & (at < count), 0)


@inline
def store_rows(rows: tl.tensor, x: tl.tensor, live: tl.tensor, count: tl.tensor) -> None:
    at = tl.arange(0, x.shape[1])[None, :]
    tl.store(rows[:, None] + at, x, live[:, None] & (at < count))


@inline
def unpack(
    rows: tl.tensor,
    live: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    POWERS: tl.constexpr,
) -> tl.tensor:
    """Decode rows of a `Form`. BF16 holds all their values exactly."""
    codes = load_rows(rows, live, DIM * BITS // 8, WIDTH * BITS // 8)
    scales = load_rows(rows + DIM * BITS // 8, live, DIM // BLOCK, WIDTH // BLOCK)
    values = from_e4m3(codes) if BITS == 8 else from_e2m1(codes)
    return values * spread(from_e8m0(scales) if POWERS else from_e4m3(scales), BLOCK)
