"""Tensors that are rearrangements of others. Like those, they read nothing until asked."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rorqual.backends.blocks import BLOCK_TYPES, Array, widen
from rorqual.backends.integrity import FileVersion, remembered
from rorqual.backends.ops import Matrix, Tensor
from rorqual.core.errors import StartupError

TILE = 32  # An FP8 tensor has one scale for so many rows and columns.
_SLAB_ROWS = 1024  # Widened at once.


def derived(tensor: Tensor, shape: tuple[int, ...], change: Callable[[Array], Array]) -> Tensor:
    """Derive a tensor by `change`, which must treat each matrix of a stack as one alone."""
    item = tensor.item
    return replace(
        tensor,
        shape=shape,
        read=lambda: change(tensor.read()),
        item=item and (lambda index: derived(item(index), shape[1:], change)),
    )


def widened(tensor: Tensor) -> Tensor:
    """View a quantised tensor in float32, which holds its values exactly."""
    if tensor.dtype not in BLOCK_TYPES:
        return tensor
    item = tensor.item
    return replace(
        tensor,
        dtype="F32",
        read=lambda: widen(tensor.read(), tensor.dtype),
        item=item and (lambda index: widened(item(index))),
        map=None,
    )


def reshaped(tensor: Tensor, *shape: int) -> Tensor:
    """View a small tensor's values as floats of another shape."""
    floats = widened(tensor)
    read = floats.read
    return replace(floats, shape=shape, read=lambda: read().reshape(shape), item=None, map=None)


def some_rows(tensor: Tensor, first: int, count: int) -> Tensor:
    """Take consecutive outputs of a bias, of a matrix, or of each matrix of a stack."""
    stack, rest = tensor.shape[:-2], tensor.shape[-2:][1:]
    taken: tuple[Any, ...] = (..., slice(first, first + count), *[slice(None)] * len(rest))
    part = derived(tensor, (*stack, count, *rest), lambda array: array[taken].copy())
    return replace(part, name=f"{tensor.name}[{first}:{first + count}]", map=None)


def joined_rows(first: Tensor, second: Tensor) -> Tensor:
    """Join two small matrices of one input, in float32 if their types differ."""
    if first.shape[1:] != second.shape[1:]:
        raise StartupError(f"{first.file}: tensors {first.name} and {second.name} differ in width")
    parts, is_alike = (first, second), first.dtype == second.dtype

    def read() -> Array:
        return np.concatenate([p.read() if is_alike else as_floats(p.read(), p) for p in parts])

    shape, dtype = (first.shape[0] + second.shape[0], *first.shape[1:]), first.dtype
    return replace(first, shape=shape, dtype=dtype if is_alike else "F32", read=read, map=None)


def stacked(matrices: Sequence[Tensor]) -> Tensor:
    first = matrices[0]
    if odd := [each for each in matrices if each.dtype != first.dtype]:
        raise StartupError(
            f"{odd[0].file}: tensor {odd[0].name} must have the type of {first.name}"
        )
    return replace(
        first,
        shape=(len(matrices), *first.shape),
        read=lambda: np.stack([each.read() for each in matrices]),
        item=matrices.__getitem__,
    )


def split_heads(tensor: Tensor, heads: int, cut: int) -> tuple[Tensor, Tensor]:
    """Split each head's rows at `cut`, into two of [heads, rows, inputs]."""
    size, inputs = tensor.shape[0] // heads, tensor.shape[1]
    if tensor.dtype == "FP8" and (cut % TILE or size % TILE):
        raise StartupError(
            f"{tensor.file}: tensor {tensor.name} is FP8, "
            f"so the parts of its heads must be multiples of {TILE} rows"
        )

    def part(start: int, end: int) -> Tensor:
        shape = (heads, end - start, inputs)
        return derived(
            tensor, shape, lambda rows: rows.reshape(heads, size, -1)[:, start:end].copy()
        )

    return part(0, cut), part(cut, size)


def grouped_rows(tensor: Tensor, groups: int, sizes: Sequence[int]) -> list[Tensor]:
    """Split rows that lie in groups, each with parts of these sizes, into one tensor a part."""
    if tensor.dtype == "FP8" and any(size % TILE for size in sizes):
        raise StartupError(
            f"{tensor.file}: tensor {tensor.name} is FP8, "
            f"so the parts of its heads must be multiples of {TILE} rows"
        )

    def part(start: int, size: int) -> Tensor:
        def take(rows: Array) -> Array:
            some = rows.reshape(groups, -1, *rows.shape[1:])[:, start : start + size]
            return some.reshape(groups * size, *rows.shape[1:]).copy()

        taken = derived(tensor, (groups * size, *tensor.shape[1:]), take)
        return replace(taken, name=f"{tensor.name}[{start}::{sum(sizes)}]", map=None)

    return [part(sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def split_outputs(w: Matrix, sizes: Sequence[int], groups: int = 1) -> list[Matrix]:
    """Split a map of one tensor, with its bias, as `grouped_rows` splits a tensor."""
    [weight] = w.parts
    pieces = (grouped_rows(each, groups, sizes) for each in (weight, *w.biases))
    return [Matrix((part,), tuple(bias)) for part, *bias in zip(*pieces, strict=True)]


def concatenated(*maps: Matrix) -> Matrix:
    """Join maps of one input into one, which gives all their outputs."""
    return Matrix(sum((w.parts for w in maps), ()), sum((w.biases for w in maps), ()))


def flattened(tensor: Tensor) -> Tensor:
    """View a stack of matrices as one."""
    count, rows, inputs = tensor.shape
    return replace(
        tensor, shape=(count * rows, inputs), read=lambda: np.concatenate(tensor.read()), item=None
    )


def unflattened(tensor: Tensor, count: int) -> Tensor:
    """View one matrix as a stack of so many."""
    rows, inputs = tensor.shape[0] // count, tensor.shape[1]
    return derived(tensor, (count, rows, inputs), lambda array: array.reshape(count, rows, -1))


def columns(tensor: Tensor, first: int, count: int) -> Tensor:
    """Take some of a matrix's inputs. A map of concatenated rows is the sum of such maps."""
    each = BLOCK_TYPES[tensor.dtype].weights if tensor.dtype in BLOCK_TYPES else 1
    if first % each or count % each:
        return columns(widened(tensor), first, count)
    part = derived(
        tensor,
        (tensor.shape[0], count),
        lambda a: a[:, first // each : (first + count) // each].copy(),
    )
    return replace(part, name=f"{tensor.name}[{first}:]")


def transposed(tensor: Tensor) -> Tensor:
    """Transpose a tensor. Of the quantised types, only FP8 has blocks that allow it."""

    def transpose(array: Array) -> Array:
        if tensor.dtype != "FP8":
            return array.swapaxes(-1, -2)
        values = array["values"].reshape(*array.shape[:-1], -1)
        return fp8_blocks(values.swapaxes(-1, -2), array["scale"][..., ::TILE, :].swapaxes(-1, -2))

    if tensor.dtype in BLOCK_TYPES and tensor.dtype != "FP8":
        return transposed(widened(tensor))
    *stack, rows, inputs = tensor.shape
    return derived(tensor, (*stack, inputs, rows), transpose)


def sample_rows(matrix: Tensor, count: int) -> Array:
    """Read about so many evenly spaced rows in float32. Unlike the others, this reads at once."""
    rows = (matrix.map or matrix.read)()[:: max(matrix.shape[0] // count, 1)].copy()
    return as_floats(rows, matrix)


def have_equal_values(a: Tensor, b: Tensor) -> bool:
    """Compare all of two matrices of one shape. Only a first start has to read them."""

    def compare() -> bytes:
        left, right = a.read(), b.read()
        slabs = (slice(row, row + _SLAB_ROWS) for row in range(0, len(left), _SLAB_ROWS))
        same = all(np.array_equal(as_floats(left[s], a), as_floats(right[s], b)) for s in slabs)
        return b"equal" if same else b"different"

    files = (*a.files, *b.files)
    question = (
        a.name,
        b.name,
        a.recipe,
        b.recipe,
        [(file.resolve(), FileVersion.of(file)) for file in files],
    )
    return remembered(question, compare) == b"equal"


def as_floats(rows: Array, of: Tensor) -> Array:
    """Give rows that were read from a tensor in float32."""
    return widen(rows, of.dtype) if of.dtype in BLOCK_TYPES else rows.astype(np.float32)


def fp8_blocks(values: Array, tile_scales: Array) -> Array:
    blocks = np.empty((*values.shape[:-1], values.shape[-1] // TILE), BLOCK_TYPES["FP8"].dtype)
    blocks["scale"] = tile_scales.repeat(TILE, axis=-2)
    blocks["values"] = values.reshape(*blocks.shape, TILE)
    return blocks
