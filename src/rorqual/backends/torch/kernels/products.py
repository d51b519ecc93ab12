"""Matrix products, for one map, a stack of maps, or groups of rows with an expert each.

A matrix's shape cuts its inputs into stretches. Each is summed from zero in rising order, and then
their sums are added in order. With few rows, each stretch has a program of its own, so that the
whole GPU reads weights; with many, one program takes them in turn. The additions are the same.
"""

import torch
import triton.language as tl
from torch import Tensor

from rorqual.backends.torch.kernels.formats import from_e2m1, from_e4m3, from_e8m0, spread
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
from rorqual.backends.torch.kernels.rows import swish
from rorqual.backends.torch.operands import Epilogue, Groups, Weight

# One tile for all batches: another might use other instructions, which may round otherwise.
ROWS, COLUMNS = tl.constexpr(64), tl.constexpr(128)
BUSY = 128  # So many programs keep a large GPU busy.
_PROGRAMS = 256  # Stretches are cut to give about so many. Unlike BUSY, this changes bits.
_LEAST_STRETCH = 256
_SUMMED_ROWS = 8
# TF32 holds a float16 exactly and has the range that activations need. Three make a float32.
_PRECISIONS = {torch.float32: "tf32x3", torch.float16: "tf32"}


def product(x: Tensor, w: Weight, epilogue: Epilogue) -> Tensor:
    rows, columns = len(x), blocks(w.outputs, COLUMNS.value)
    tiles = blocks(rows, ROWS.value)
    out = _result(x, rows * w.maps, w, epilogue)
    wanted = blocks(_PROGRAMS, columns) if w.maps == 1 else 1
    stretch = min(_LEAST_STRETCH * blocks(w.inputs, _LEAST_STRETCH * wanted), w.inputs)
    stretches = blocks(w.inputs, stretch)
    if stretches == 1 or tiles * columns >= BUSY:
        _launch((tiles, columns, w.maps), out, None, x, w, None, epilogue, stretch)
        return out.view(rows, -1)
    sums = x.new_empty(stretches, rows, columns * COLUMNS.value, dtype=torch.float32)
    _launch(
        (tiles, columns, stretches), None, sums, x, w, None, Epilogue(gated=epilogue.gated), stretch
    )
    _add_stretches(
        (blocks(rows, _SUMMED_ROWS), columns),
        *(out, sums, rows, w.bias, *_epilogue(epilogue)),
        OUTPUTS=w.outputs,
        STRETCHES=stretches,
        HEIGHT=_SUMMED_ROWS,
    )
    return out


def grouped_product(x: Tensor, w: Weight, groups: Groups, epilogue: Epilogue) -> Tensor:
    pairs = len(groups.order)
    out = _result(x, pairs, w, epilogue)
    # Only the device knows the groups, so there are programs for as many tiles as there can be.
    tiles = min(pairs, w.maps + pairs // ROWS.value)
    _launch((tiles, blocks(w.outputs, COLUMNS.value)), out, None, x, w, groups, epilogue, w.inputs)
    return out


def _result(x: Tensor, rows: int, w: Weight, epilogue: Epilogue) -> Tensor:
    """Allocate the output. An activation's is narrow, since it goes into another product."""
    dtype = NARROW if epilogue.activation else torch.float32
    return x.new_empty(rows, w.outputs // 2 if epilogue.gated else w.outputs, dtype=dtype)


def _epilogue(epilogue: Epilogue) -> tuple[object, ...]:
    activation = epilogue.activation and tuple(map(float, epilogue.activation))
    return activation, epilogue.scale, epilogue.residual, epilogue.gated


def _launch(
    grid: tuple[int, ...],
    out: Tensor | None,
    sums: Tensor | None,
    x: Tensor,
    w: Weight,
    groups: Groups | None,
    epilogue: Epilogue,
    stretch: int,
) -> None:
    precision = _PRECISIONS.get(w.dtype)
    _multiply(
        grid,
        *(out, sums, x if precision else x.to(NARROW), w.values, w.scales),
        *(groups or (None, None)),
        *(len(x), len(groups.order) // len(x) if groups else 1, w.bias, *_epilogue(epilogue)),
        MAPS=w.maps,
        ALL_MAPS=padded(w.maps),
        OUTPUTS=w.outputs,
        INPUTS=w.inputs,
        FORMAT=w.format,
        SCALE_ROWS=w.scale_rows,
        PRECISION=precision,
        STRETCH=stretch,
        DEPTH=32 if precision and not INTERPRETED else 64,
        num_warps=4,
        num_stages=3,
    )


@Kernel
def _multiply(
    out: tl.tensor,
    sums: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    loads: tl.tensor,
    rows: tl.int32,
    pairs_per_row: tl.int32,
    bias: tl.tensor,
    activation: tl.tuple,
    scale: tl.float32,
    residual: tl.tensor,
    GATED: tl.constexpr,
    MAPS: tl.constexpr,
    ALL_MAPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
    STRETCH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    if order is not None:
        which, pair, live = _tile_of_group(order, loads, MAPS, ALL_MAPS)
        if which >= MAPS:
            return
    else:
        which = tl.program_id(2) % MAPS
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        pair, live = row * MAPS + which, row < rows
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    output = _output_of(column, OUTPUTS, GATED)
    x_rows = x + (pair // pairs_per_row).to(tl.int64)[:, None] * INPUTS
    w_rows = (which.to(tl.int64) * OUTPUTS + output)[:, None]
    scale_rows = (which.to(tl.int64) * tl.cdiv(OUTPUTS, SCALE_ROWS) + output // SCALE_ROWS)[:, None]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for stretch in range(tl.cdiv(INPUTS, STRETCH) if sums is None else 1):
        first = (stretch if sums is None else tl.program_id(2)) * STRETCH
        part = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(0, STRETCH, DEPTH):
            at = first + step + tl.arange(0, DEPTH)[None, :]
            a = tl.load(x_rows + at, live[:, None] & (at < INPUTS), 0.0)
            b = _weights(values, scales, w_rows, scale_rows, first + step, INPUTS, DEPTH, FORMAT)
            if PRECISION is None:
                part = dot(a, tl.trans(b.to(OPERAND)), part)
            else:
                part = dot(a.to(tl.float32), tl.trans(b.to(tl.float32)), part, PRECISION)
        total += part

    if sums is None:
        _finish(out, total, pair, live, which, bias, activation, scale, residual, OUTPUTS, GATED)
    else:
        place = (tl.program_id(2) * rows + pair) * (tl.num_programs(1) * COLUMNS)
        tl.store(sums + place[:, None] + column[None, :], total, live[:, None])


@Kernel
def _add_stretches(
    out: tl.tensor,
    sums: tl.tensor,
    rows: tl.int32,
    bias: tl.tensor,
    activation: tl.tuple,
    scale: tl.float32,
    residual: tl.tensor,
    GATED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STRETCHES: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    row = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((HEIGHT, COLUMNS), tl.float32)
    for stretch in range(STRETCHES):
        place = (stretch * rows + row) * (tl.num_programs(1) * COLUMNS)
        total += tl.load(sums + place[:, None] + column[None, :], (row < rows)[:, None], 0.0)
    _finish(out, total, row, row < rows, 0, bias, activation, scale, residual, OUTPUTS, GATED)


@inline
def _tile_of_group(
    order: tl.tensor, loads: tl.tensor, MAPS: tl.constexpr, ALL_MAPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Give this program's expert, its pairs, and which of those are real."""
    experts = tl.arange(0, ALL_MAPS)
    load = tl.load(loads + experts, experts < MAPS, 0)
    tiles = (load + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32))
    at = (tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    live = at < tl.sum(tl.where(experts == expert, load, 0))
    return expert, tl.load(order + tl.sum(tl.where(earlier, load, 0)) + at, live, 0), live


@inline
def _output_of(column: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """Map columns to outputs. Gates alternate with ups within a tile; spares repeat the last."""
    column = tl.minimum(column, OUTPUTS - 1)
    return column // 2 + column % 2 * (OUTPUTS // 2) if GATED else column


@inline
def _weights(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    scale_rows: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    PER_VALUE: tl.constexpr = 2 if FORMAT == "MXFP4" else 1
    at = first // DEPTH * (DEPTH // PER_VALUE) + tl.arange(0, DEPTH // PER_VALUE)[None, :]
    w = tl.load(values + rows * (INPUTS // PER_VALUE) + at, at < INPUTS // PER_VALUE, 0)
    if FORMAT != "floats":
        block = first // 32 + tl.arange(0, DEPTH // 32)[None, :]
        factors = tl.load(scales + scale_rows * (INPUTS // 32) + block, block < INPUTS // 32, 0)
        if FORMAT == "FP8":
            w = from_e4m3(w) * spread(factors, 32)
        else:
            w = from_e2m1(w) * spread(from_e8m0(factors), 32)
    return w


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
