"""A tile of weights, decoded in registers from the planes of a `Part`."""

import triton.language as tl

from rorqual.backends.torch.kernels.formats import from_e2m1, from_e4m3, from_e8m0, spread
from rorqual.backends.torch.kernels.launching import constant, inline

# Around this number, a float's last bit counts 1.
_BIAS, _BIAS_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)


@inline
def load_weights(
    planes: tl.tuple,
    table: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    LAYOUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Give DEPTH weights of each row, from an input that is a multiple of DEPTH.

    Those beyond a row's end are finite. A stack's rows are numbered through all its maps.
    """
    w = _numbers(planes.codes, constant(LAYOUTS.codes), rows, first, INPUTS, DEPTH)
    if planes.scales is not None:
        if planes.high is not None:
            high = _numbers(planes.high, constant(LAYOUTS.high), rows, first, INPUTS, DEPTH)
            w |= high << LAYOUTS.codes.bits
        if table is not None:
            w = _looked_up(table, w)
        zero = LAYOUTS.codes.zero
        if planes.zeros is not None:
            zero += _numbers(planes.zeros, constant(LAYOUTS.zeros), rows, first, INPUTS, DEPTH)
        if w.dtype.is_int() and LAYOUTS.codes.zero % 1 == 0:  # A conversion would be far slower.
            w = (w.to(tl.int32) + _BIAS_BITS).to(tl.float32, bitcast=True) - (zero + _BIAS)
        else:
            w = w.to(tl.float32) - zero
        scales = _numbers(planes.scales, constant(LAYOUTS.scales), rows, first, INPUTS, DEPTH)
        if planes.steps is not None:
            scales *= _numbers(planes.steps, constant(LAYOUTS.steps), rows, first, INPUTS, DEPTH)
        if planes.mins is None:
            w *= scales
        else:
            mins = _numbers(planes.mins, constant(LAYOUTS.mins), rows, first, INPUTS, DEPTH)
            if planes.min_steps is not None:
                mins *= _numbers(
                    planes.min_steps, constant(LAYOUTS.min_steps), rows, first, INPUTS, DEPTH
                )
            w = tl.fma(w, scales, -mins)
    return w


@inline
def _looked_up(table: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """Look codes up among 16 signed bytes. Four registers hold those, which spares a gather."""
    words = table.to(tl.pointer_type(tl.int32))
    low = tl.where(codes < 4, tl.load(words), tl.load(words + 1))
    high = tl.where(codes < 12, tl.load(words + 2), tl.load(words + 3))
    return (tl.where(codes < 8, low, high) >> (codes & 3).to(tl.int32) * 8).to(tl.int8)


@inline
def _numbers(
    plane: tl.tensor,
    LAYOUT: tl.constexpr,
    rows: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Give each weight its number of a plane. Numbers that weights share come as float32."""
    PER_ELEMENT: tl.constexpr = LAYOUT.span * 8 // LAYOUT.bits  # The inputs that one serves.
    WIDTH: tl.constexpr = (INPUTS + PER_ELEMENT - 1) // PER_ELEMENT
    COUNT: tl.constexpr = (DEPTH + PER_ELEMENT - 1) // PER_ELEMENT
    tl.static_assert(LAYOUT.bits == 8 or PER_ELEMENT <= DEPTH)
    at = first // (COUNT * PER_ELEMENT) * COUNT + tl.arange(0, COUNT)[None, :]
    x = tl.load(plane + rows // LAYOUT.height * WIDTH + at, at < WIDTH, 0)
    if LAYOUT.kind == "E4M3":
        x = from_e4m3(x)
    elif LAYOUT.kind == "E2M1":
        x = from_e2m1(x)
    elif LAYOUT.kind == "E8M0":
        x = from_e8m0(x)
    else:
        if LAYOUT.bits <= 4:
            x = tl.interleave(x & 15, x >> 4)
        if LAYOUT.bits <= 2:
            x = tl.interleave(x & 3, x >> 2)
        if LAYOUT.bits == 1:
            x = tl.interleave(x & 1, x >> 1)
    if LAYOUT.span > 1:
        x = spread(x.to(tl.float32), DEPTH // x.shape[1])
    return x
