"""Matrix products, for one map, a stack of maps, or groups of rows with an expert each.

A matrix's shape cuts its inputs into stretches. Each is summed from zero in rising order, and then
their sums are added in order. With few rows, each stretch has a program of its own, so that the
whole GPU reads weights; with many, one program takes them in turn. The additions are the same.

A matrix of several types has a launch for each part, and one more that finishes their sums.
"""

import torch
import triton.language as tl
from torch import Tensor

from rorqual.backends.torch.kernels.launching import (
    INTERPRETED,
    NARROW,
    OPERAND,
    Kernel,
    blocks,
    dot,
    inline,
    padded,
)
from rorqual.backends.torch.kernels.planes import load_weights
from rorqual.backends.torch.kernels.rows import swish
from rorqual.backends.torch.operands import Epilogue, Groups, Weight
from rorqual.backends.torch.planes import Part

# One tile for all batches: another might use other instructions, which may round otherwise.
ROWS, COLUMNS = tl.constexpr(64), tl.constexpr(128)
BUSY = 128  # So many programs keep a large GPU busy.
_PROGRAMS = 256  # Stretches are cut to give about so many. Unlike BUSY, this changes bits.
_LEAST_STRETCH = 256
_SUMMED_ROWS = 8
# TF32 holds a float16 exactly and has the range that activations need. Three make a float32.
_PRECISIONS = {torch.float32: "tf32x3", torch.float16: "tf32"}


def product(x: Tensor, w: Weight, epilogue: Epilogue) -> Tensor:
    columns = blocks(w.outputs, COLUMNS.value)
    wanted = blocks(_PROGRAMS, columns) if w.maps == 1 else 1
    stretch = min(_LEAST_STRETCH * blocks(w.inputs, _LEAST_STRETCH * wanted), w.inputs)
    is_busy = blocks(len(x), ROWS.value) * columns >= BUSY
    split = stretch < w.inputs and not is_busy
    return _run(x, w, None, epilogue, stretch, split=split).view(len(x), -1)


def grouped_product(x: Tensor, w: Weight, groups: Groups, epilogue: Epilogue) -> Tensor:
    return _run(x, w, groups, epilogue, w.inputs, split=False)


def _run(
    x: Tensor, w: Weight, groups: Groups | None, epilogue: Epilogue, stretch: int, *, split: bool
) -> Tensor:
    """Give a row for each pair of a row and a map. With `split`, each stretch has its programs."""
    pairs = len(groups.order) if groups else len(x) * w.maps
    narrow = NARROW if epilogue.activation else torch.float32  # It goes into another product.
    out = x.new_empty(pairs, w.outputs // 2 if epilogue.gated else w.outputs, dtype=narrow)
    activation = epilogue.activation and tuple(map(float, epilogue.activation))
    finish = (out, w.bias, activation, epilogue.scale, epilogue.residual, epilogue.gated)
    tiling = (*(groups or (None, None)), pairs, w.maps, padded(w.maps))
    stretches = blocks(w.inputs, stretch) if split else 1

    def tiles(height: int) -> int:
        # Only the device knows the groups, so there are programs for as many tiles as there can be.
        return min(pairs, w.maps + pairs // height) if groups else w.maps * blocks(len(x), height)

    def multiply(part: Part, sums: Tensor | None) -> None:
        precision = _PRECISIONS.get(part.dtype)
        _multiply(
            (tiles(ROWS.value), blocks(part.outputs, COLUMNS.value), stretches),
            *(sums, x if precision else x.to(NARROW), pairs // len(x) if groups else 1),
            *(part.planes, part.table, *tiling),
            *(finish if sums is None else (None, None, None, 1.0, None, False)),
            LAYOUTS=part.layouts,
            OUTPUTS=part.outputs,
            ALL_OUTPUTS=w.outputs,
            INPUTS=w.inputs,
            PRECISION=precision,
            STRETCH=stretch,
            SPLIT=split,
            DEPTH=32 if precision and not INTERPRETED else 64,
            num_warps=4,
            num_stages=3,
        )

    if len(w.parts) == 1 and not split:
        multiply(w.parts[0], None)
        return out
    sums = x.new_empty(stretches, pairs, w.outputs, dtype=torch.float32)
    for part, own in zip(w.parts, sums.split([each.outputs for each in w.parts], 2), strict=True):
        multiply(part, own)
    grid = (tiles(_SUMMED_ROWS), blocks(w.outputs, COLUMNS.value))
    _add_stretches(
        grid, sums, *tiling, *finish, OUTPUTS=w.outputs, STRETCHES=stretches, HEIGHT=_SUMMED_ROWS
    )
    return out


@Kernel
def _multiply(
    sums: tl.tensor,
    x: tl.tensor,
    pairs_per_row: tl.int32,
    planes: tl.tuple,
    table: tl.tensor,
    order: tl.tensor,
    loads: tl.tensor,
    pairs: tl.int32,
    MAPS: tl.constexpr,
    ALL_MAPS: tl.constexpr,
    out: tl.tensor,
    bias: tl.tensor,
    activation: tl.tuple,
    scale: tl.float32,
    residual: tl.tensor,
    GATED: tl.constexpr,
    LAYOUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ALL_OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    STRETCH: tl.constexpr,
    SPLIT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    which, pair, live = _tile(order, loads, pairs, MAPS, ALL_MAPS, ROWS)
    if which >= MAPS:
        return
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x_rows = x + (pair // pairs_per_row).to(tl.int64)[:, None] * INPUTS
    w_rows = (which.to(tl.int64) * OUTPUTS + _output_of(column, OUTPUTS, GATED))[:, None]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for stretch in range(1 if SPLIT else tl.cdiv(INPUTS, STRETCH)):
        first = (tl.program_id(2) if SPLIT else stretch) * STRETCH
        part = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(0, STRETCH, DEPTH):
            at = first + step + tl.arange(0, DEPTH)[None, :]
            a = tl.load(x_rows + at, live[:, None] & (at < INPUTS), 0.0)
            b = load_weights(planes, table, w_rows, first + step, LAYOUTS, INPUTS, DEPTH)
            if PRECISION is None:
                part = dot(a, tl.trans(b.to(OPERAND)), part)
            else:
                part = dot(a.to(tl.float32), tl.trans(b.to(tl.float32)), part, PRECISION)
        total += part

    if sums is None:
        _finish(out, total, pair, live, which, bias, activation, scale, residual, OUTPUTS, GATED)
    else:
        place = (tl.program_id(2) * pairs + pair).to(tl.int64)[:, None] * ALL_OUTPUTS
        tl.store(sums + place + column[None, :], total, live[:, None] & (column < OUTPUTS)[None, :])


@Kernel
def _add_stretches(
    sums: tl.tensor,
    order: tl.tensor,
    loads: tl.tensor,
    pairs: tl.int32,
    MAPS: tl.constexpr,
    ALL_MAPS: tl.constexpr,
    out: tl.tensor,
    bias: tl.tensor,
    activation: tl.tuple,
    scale: tl.float32,
    residual: tl.tensor,
    GATED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STRETCHES: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    which, pair, live = _tile(order, loads, pairs, MAPS, ALL_MAPS, HEIGHT)
    if which >= MAPS:
        return
    output = _output_of(tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), OUTPUTS, GATED)
    total = tl.zeros((HEIGHT, COLUMNS), tl.float32)
    for stretch in range(STRETCHES):
        place = (stretch * pairs + pair).to(tl.int64)[:, None] * OUTPUTS
        total += tl.load(sums + place + output[None, :], live[:, None], 0.0)
    _finish(out, total, pair, live, which, bias, activation, scale, residual, OUTPUTS, GATED)


@inline
def _tile(
    order: tl.tensor,
    loads: tl.tensor,
    pairs: tl.tensor,
    MAPS: tl.constexpr,
    ALL_MAPS: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Give this program's map, its pairs, and which of those are real. A spare one has no map."""
    if order is None:
        which = tl.program_id(0) % MAPS
        pair = (tl.program_id(0) // MAPS * HEIGHT + tl.arange(0, HEIGHT)) * MAPS + which
        live = pair < pairs
    else:
        experts = tl.arange(0, ALL_MAPS)
        load = tl.load(loads + experts, experts < MAPS, 0)
        tiles = (load + HEIGHT - 1) // HEIGHT
        earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
        which = tl.sum(earlier.to(tl.int32))
        tile = tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0))
        at = tile * HEIGHT + tl.arange(0, HEIGHT)
        live = at < tl.sum(tl.where(experts == which, load, 0))
        pair = tl.load(order + tl.sum(tl.where(earlier, load, 0)) + at, live, 0)
    return which, pair, live


@inline
def _output_of(column: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """Map columns to outputs. Gates alternate with ups within a tile; spares repeat the last."""
    column = tl.minimum(column, OUTPUTS - 1)
    return column // 2 + column % 2 * (OUTPUTS // 2) if GATED else column


@inline
def _finish(
    out: tl.tensor,
    y: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    which: tl.tensor,
    bias: tl.tensor,
    activation: tl.tuple,
    scale: tl.tensor,
    residual: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    if bias is not None:
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        y += tl.load(bias + which * OUTPUTS + _output_of(column, OUTPUTS, GATED))[None, :]
    if activation is not None:
        slope, cubic, limit, shift, squared_relu = activation
        if GATED:
            y, up = tl.split(tl.reshape(y, (y.shape[0], COLUMNS // 2, 2)))
            y = tl.minimum(y, limit)
        y = tl.where(squared_relu != 0, y * tl.maximum(y, 0.0), swish(y, slope, cubic))
        if GATED:
            y *= tl.minimum(tl.maximum(up, -limit), limit) + shift
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    at = tl.program_id(1) * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    place, inside = row.to(tl.int64)[:, None] * WIDTH + at, live[:, None] & (at < WIDTH)
    y *= scale
    if residual is not None:
        y += tl.load(residual + place, inside, 0.0)
    tl.store(out + place, y, inside)
