"""Matrix products, for one map, a stack of maps, or groups of rows with an expert each.

One program sums all of an output's inputs, in rising order, so its tile changes no bit. Only a
matrix with too few outputs to keep a GPU busy is cut into stretches of inputs (split-K), whatever
the batch. Their sums are then added in order.

A matrix of several types has a launch for each part, and one more that finishes their sums.
"""

import torch
import triton.language as tl
from torch import Tensor

from rorqual.backends.torch.kernels import tiling
from rorqual.backends.torch.kernels.launching import (
    NARROW,
    OPERAND,
    Kernel,
    await_inputs,
    blocks,
    dot,
    inline,
    padded,
)
from rorqual.backends.torch.kernels.planes import load_weights
from rorqual.backends.torch.kernels.rows import swish
from rorqual.backends.torch.operands import Epilogue, Groups, Weight
from rorqual.backends.torch.planes import Part

_THIN_OUTPUTS, _THIN_INPUTS, _STRETCH = 256, 4096, 512
_SUMMED_ROWS, _SUMMED_COLUMNS = 8, 128
# TF32 holds a float16 exactly and has the range that activations need. Three make a float32.
_PRECISIONS = {torch.float32: "tf32x3", torch.float16: "tf32"}


def product(x: Tensor, w: Weight, epilogue: Epilogue) -> Tensor:
    return _run(x, w, None, epilogue).view(len(x), -1)


def grouped_product(x: Tensor, w: Weight, groups: Groups, epilogue: Epilogue) -> Tensor:
    return _run(x, w, groups, epilogue)


def describe(part: Part, maps: int, grouped: bool, pairs: int) -> tiling.Product:
    operands = "TF32" if part.dtype in _PRECISIONS else "packed" if part.is_packed else "BF16"
    sizes = (maps, part.outputs, part.inputs, grouped, tiling.round_pairs(pairs))
    return tiling.Product(part.kind, operands, *sizes)


def _run(x: Tensor, w: Weight, groups: Groups | None, epilogue: Epilogue) -> Tensor:
    """Give a row for each pair of a row and a map."""
    pairs = len(groups.order) if groups else len(x) * w.maps
    # It goes into another product or, from an expert, perhaps to another GPU.
    narrow = NARROW if epilogue.activation or groups else torch.float32
    out = x.new_empty(pairs, w.outputs // 2 if epilogue.gated else w.outputs, dtype=narrow)
    activation = epilogue.activation and tuple(map(float, epilogue.activation))
    finish = (out, w.bias, activation, epilogue.scale, epilogue.residual, epilogue.gated)
    grouping = (*(groups or (None, None)), pairs, w.maps, padded(w.maps))

    is_thin = w.maps * w.outputs <= _THIN_OUTPUTS and w.inputs > _THIN_INPUTS
    stretch = _STRETCH if is_thin else w.inputs
    stretches = blocks(w.inputs, stretch)

    def tiles(height: int) -> int:
        # Only the device knows the groups, so there are programs for as many tiles as there can be.
        return min(pairs, w.maps + pairs // height) if groups else w.maps * blocks(len(x), height)

    def multiply(part: Part, sums: Tensor | None) -> None:
        precision = _PRECISIONS.get(part.dtype)
        tile = tiling.for_product(describe(part, w.maps, bool(groups), pairs))
        _multiply(
            (tiles(tile.rows), blocks(part.outputs, tile.columns), stretches),
            *(sums, x if precision else x.to(NARROW), pairs // len(x) if groups else 1),
            *(part.planes, part.table, *grouping),
            *(finish if sums is None else (None, None, None, 1.0, None, False)),
            LAYOUTS=part.layouts,
            OUTPUTS=part.outputs,
            ALL_OUTPUTS=w.outputs,
            INPUTS=w.inputs,
            PRECISION=precision,
            STRETCH=stretch,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            DEPTH=tile.depth,
            FLIPPED=tile.flipped,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    if len(w.parts) == stretches == 1:
        multiply(w.parts[0], None)
        return out
    sums = x.new_empty(stretches, pairs, w.outputs, dtype=torch.float32)
    for part, own in zip(w.parts, sums.split([each.outputs for each in w.parts], 2), strict=True):
        multiply(part, own)
    _add_stretches(
        (tiles(_SUMMED_ROWS), blocks(w.outputs, _SUMMED_COLUMNS)),
        *(sums, *grouping, *finish),
        OUTPUTS=w.outputs,
        STRETCHES=stretches,
        ROWS=_SUMMED_ROWS,
        COLUMNS=_SUMMED_COLUMNS,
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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    FLIPPED: tl.constexpr,
) -> None:
    await_inputs()
    which, pair, live = _tile(order, loads, pairs, MAPS, ALL_MAPS, ROWS)
    if order is not None:  # noqa: SIM102 (Triton decides only this as it compiles)
        if which >= MAPS:
            return
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x_rows = x + (pair // pairs_per_row).to(tl.int64)[:, None] * INPUTS
    w_rows = (which.to(tl.int64) * OUTPUTS + _output_of(column, OUTPUTS, GATED))[:, None]

    total = tl.zeros((COLUMNS, ROWS) if FLIPPED else (ROWS, COLUMNS), tl.float32)
    for step in range(0, STRETCH, DEPTH):
        start = step + tl.program_id(2) * STRETCH if STRETCH < INPUTS else step
        at = start + tl.arange(0, DEPTH)[None, :]
        a = tl.load(x_rows + at, live[:, None] & (at < INPUTS), 0.0)
        b = load_weights(planes, table, w_rows, start, LAYOUTS, INPUTS, DEPTH)
        if PRECISION is None:
            b = b.to(OPERAND)
        else:
            a, b = a.to(tl.float32), b.to(tl.float32)
        if FLIPPED:
            total = dot(b, tl.trans(a), total, PRECISION)
        else:
            total = dot(a, tl.trans(b), total, PRECISION)
    if FLIPPED:
        total = tl.trans(total)

    rows, first = (pair, live, which), tl.program_id(1) * COLUMNS
    if sums is not None:
        place = (tl.program_id(2) * pairs + pair).to(tl.int64)[:, None] * ALL_OUTPUTS
        tl.store(sums + place + column[None, :], total, live[:, None] & (column < OUTPUTS)[None, :])
    else:  # All at once, the widest tiles would need more registers than there are.
        AT_ONCE: tl.constexpr = 32 if COLUMNS > 128 and residual is not None else 128
        parts = _cut(total, AT_ONCE)
        for part in tl.static_range(len(parts)):
            y, left = parts[part], first + part * AT_ONCE
            _finish(out, y, rows, left, bias, activation, scale, residual, OUTPUTS, GATED)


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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    await_inputs()
    which, pair, live = _tile(order, loads, pairs, MAPS, ALL_MAPS, ROWS)
    if which >= MAPS:
        return
    output = _output_of(tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), OUTPUTS, GATED)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for stretch in tl.range(STRETCHES, loop_unroll_factor=8):
        place = (stretch * pairs + pair).to(tl.int64)[:, None] * OUTPUTS
        total += tl.load(sums + place + output[None, :], live[:, None], 0.0)
    rows, first = (pair, live, which), tl.program_id(1) * COLUMNS
    _finish(out, total, rows, first, bias, activation, scale, residual, OUTPUTS, GATED)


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
def _cut(y: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """Cut a tile into parts of at most so many columns, from left to right."""
    if y.shape[1] <= COLUMNS:
        return (y,)
    else:  # noqa: RET505 (Triton would compile what follows a `return`)
        halves = tl.split(tl.permute(tl.reshape(y, (y.shape[0], 2, y.shape[1] // 2)), (0, 2, 1)))
        return _cut(halves[0], COLUMNS) + _cut(halves[1], COLUMNS)


@inline
def _output_of(column: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """Map columns to outputs. Gates alternate with ups within a tile; spares repeat the last."""
    column = tl.minimum(column, OUTPUTS - 1)
    return column // 2 + column % 2 * (OUTPUTS // 2) if GATED else column


@inline
def _finish(
    out: tl.tensor,
    y: tl.tensor,
    rows: tl.tuple,
    first: tl.tensor,  # The first column's number.
    bias: tl.tensor,
    activation: tl.tuple,
    scale: tl.tensor,
    residual: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = y.shape[1]
    row, live, which = rows
    if bias is not None:
        column = first + tl.arange(0, COLUMNS)
        offsets = tl.load(bias + which * OUTPUTS + _output_of(column, OUTPUTS, GATED))[None, :]
        # Not `+`: if one tile holds all the inputs, Triton would then start the sum from the bias.
        y = tl.fma(y, 1.0, offsets)
    if activation is not None:
        slope, cubic, limit, shift, squared_relu = activation
        if GATED:
            y, up = tl.split(tl.reshape(y, (y.shape[0], COLUMNS // 2, 2)))
            y = tl.minimum(y, limit)
        y = tl.where(squared_relu != 0, y * tl.maximum(y, 0.0), swish(y, slope, cubic))
        if GATED:
            y *= tl.minimum(tl.maximum(up, -limit), limit) + shift
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    at = (first // 2 if GATED else first) + tl.arange(0, y.shape[1])[None, :]
    place, inside = row.to(tl.int64)[:, None] * WIDTH + at, live[:, None] & (at < WIDTH)
    y *= scale
    if residual is not None:
        y += tl.load(residual + place, inside, 0.0)
    tl.store(out + place, y, inside)
