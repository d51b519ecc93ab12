"""Matrices of 4- or 8-bit integers: weight = scale * (code - zero), in groups along a row.

Each format's reader brings its arrays into one arrangement. The codes are [rows, bytes], with the
even inputs in the low nibbles. The scales and zero points are [rows, groups], or broadcast to that.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from rorqual.backends.act_order import ActOrder
from rorqual.backends.blocks import BLOCK_TYPES, Array
from rorqual.backends.ops import Dtype, Tensor
from rorqual.models.loaders.arrays import FLOAT_TYPES
from rorqual.models.loaders.quantised.config import GROUP, Quantisation, Scheme
from rorqual.models.loaders.quantised.parts import SCALARS, Parts, joined

Arranged = tuple[Array, Array, Array]  # Codes, scales and zero points.

_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # Where a word keeps each of its eight outputs.


def gptq(parts: Parts, config: Quantisation) -> Tensor:
    """Read GPTQ: `qweight` is [words of inputs, outputs], and `qzeros` [groups, words]."""
    words, rows = parts.matrix_shape()
    scales, zeros = parts.get("scales", FLOAT_TYPES), parts.get("qzeros", ("I32",))
    parts.find("bias")  # AutoGPTQ writes one of zeros where the model has none.

    def fits(scheme: Scheme) -> bool:
        groups = scheme.groups(words * 32 // scheme.bits)
        return (scales.shape, zeros.shape) == ((groups, rows), (groups, rows * scheme.bits / 32))

    scheme = _fitting(parts, config.schemes, fits, scales, zeros)
    # Version 1 subtracts a one in each place from the whole word, so that a zero borrows.
    ones = np.uint32((0x11111111 if scheme.bits == 4 else 0x01010101) * config.zeros_lack_one)

    def arrange(codes: Array, scales: Array, zeros: Array) -> Arranged:
        points = _unpacked(zeros.view(np.uint32) + ones, scheme.bits)
        return _transposed(codes).view(np.uint8), scales.T, points.T

    shape = (rows, words * 32 // scheme.bits)
    return _matrix(parts, (scales, zeros), shape, scheme, arrange, "g_idx", config.act_order)


def awq(parts: Parts, config: Quantisation) -> Tensor:
    """Read AWQ's GEMM form: `qweight` is [inputs, words of outputs], and `qzeros` likewise."""
    inputs, words = parts.matrix_shape()
    scales, zeros = parts.get("scales", FLOAT_TYPES), parts.get("qzeros", ("I32",))

    def fits(scheme: Scheme) -> bool:
        groups = scheme.groups(inputs)
        return (scales.shape, zeros.shape) == ((groups, 8 * words), (groups, words))

    def arrange(codes: Array, scales: Array, zeros: Array) -> Arranged:
        points = _unpacked(zeros, 4).reshape(-1, words, 8)[..., _AWQ_NIBBLES]
        return _awq_rows(codes), scales.T, points.reshape(len(zeros), -1).T

    scheme = _fitting(parts, config.schemes, fits, scales, zeros)
    return _matrix(parts, (scales, zeros), (8 * words, inputs), scheme, arrange)


def packed(parts: Parts, config: Quantisation) -> Tensor:
    """Read compressed-tensors' `weight_packed`, whose codes are offset by half their range."""
    parts.find("weight_shape")  # The model's own shape is checked instead, before any download.
    return _compressed(parts, config.schemes_of(parts.module), is_packed=True)


def unpacked(parts: Parts, config: Quantisation) -> Tensor:
    """Read compressed-tensors' signed bytes, which hold one code each, however short."""
    schemes = [replace(each, bits=8) for each in config.schemes_of(parts.module)]
    return _compressed(parts, schemes, is_packed=False)


def _compressed(parts: Parts, schemes: Sequence[Scheme], *, is_packed: bool) -> Tensor:
    rows, width = parts.matrix_shape()
    scales, row_bits = parts.get("weight_scale", FLOAT_TYPES), width * (32 if is_packed else 8)

    def fits(scheme: Scheme) -> bool:
        is_whole = not scheme.group and scales.shape in SCALARS
        return is_whole or scales.shape == (rows, scheme.groups(row_bits // scheme.bits))

    scheme = _fitting(parts, schemes, fits, scales)
    middle, others = 1 << scheme.bits - 1, [scales]
    if (zeros := parts.find("weight_zero_point")) and zeros.dtype == "I32":
        words = (-(-rows * scheme.bits // 32), *scales.shape[1:2])
        others.append(parts.get("weight_zero_point", ("I32",), words))
    elif zeros or not scheme.symmetric:
        others.append(parts.get("weight_zero_point", ("I8",), scales.shape))

    def arrange(codes: Array, scales: Array, zeros: Array | None = None) -> Arranged:
        if zeros is None:
            zeros = np.array(middle, np.uint8)
        elif zeros.dtype == np.int32:
            zeros = _unpacked(zeros.T.copy(), scheme.bits).T[:rows]
        else:
            zeros = zeros + np.uint8(middle)
        return codes.view(np.uint8) if is_packed else codes ^ 0x80, scales, zeros

    shape = (rows, row_bits // scheme.bits)
    return _matrix(parts, others, shape, scheme, arrange, "weight_g_idx", act_order=True)


def _fitting(
    parts: Parts, schemes: Iterable[Scheme], fits: Callable[[Scheme], bool], *others: Tensor
) -> Scheme:
    if scheme := next(filter(fits, schemes), None):
        return scheme
    shapes = " and ".join(f"{each.name.rpartition('.')[2]} {list(each.shape)}" for each in others)
    raise parts.refusal(
        f"has shape {list(parts.codes.shape)}, with {shapes}, "
        "which fits none of the bits and group sizes in quantization_config"
    )


def _matrix(
    parts: Parts,
    others: Sequence[Tensor],
    shape: tuple[int, int],
    scheme: Scheme,
    arrange: Callable[..., Arranged],
    g_idx: str | None = None,
    act_order: bool = False,
) -> Tensor:
    """Describe a matrix. `others` start with its scales, and `g_idx` names its inputs' groups."""
    inputs, floats = shape[1], others[0].dtype
    parts.check_inputs(inputs, GROUP)
    size = min(scheme.group or inputs, inputs)
    kind, usual = _block_type(scheme, inputs, floats), np.arange(inputs) // size

    def join(*arrays: Array, order: Array | None = None) -> Array:
        codes, scales, zeros = arrange(*arrays)
        if kind == "Q4_0" and np.any(zeros != 8):
            raise parts.refusal("has zero points, but quantization_config calls it symmetric")
        codes = codes if order is None else _gathered(codes, order, scheme.bits)
        return _blocks(kind, codes, scales, zeros, usual[:: BLOCK_TYPES[kind].weights])

    def order_of(groups: Array) -> Array:
        if np.all(groups == -1):  # So compressed-tensors marks one that was never set.
            groups = usual
        order = groups.argsort(kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], usual):
            raise parts.refusal(f"has a {g_idx} that does not make groups of {size} inputs")
        if not act_order and not np.array_equal(groups, usual):
            raise parts.refusal("is in act-order, but quantization_config does not set desc_act")
        return order

    def join_sorted(*arrays: Array) -> Array:
        order = order_of(arrays[-1])
        return join(*arrays[:-1], order=order if np.any(np.diff(order) < 0) else None)

    if not (g_idx and parts.find(g_idx)):
        return joined((parts.codes, *others), shape, kind, join)
    groups = parts.get(g_idx, ("I32", "I64"), (inputs,))
    blocks = joined((parts.codes, *others, groups), shape, kind, join_sorted)
    if not act_order or size == inputs:
        return blocks
    order = joined((groups,), (inputs,), "I32", order_of)
    return replace(blocks, dtype=floats, read=ActOrder(blocks, order, FLOAT_TYPES[floats]))


def _block_type(scheme: Scheme, inputs: int, scales: Dtype) -> Dtype:
    """Choose the smallest type that holds the values. A wide group repeats its scale."""
    if inputs % 128 == 0 and scheme.group % 128 == 0:
        return f"INT{scheme.bits}_128"
    if scheme.bits == 4 and scales == "F16" and scheme.symmetric:
        return "Q4_0"
    return "INT4_32_BF16" if (scheme.bits, scales) == (4, "BF16") else f"INT{scheme.bits}_32"


def _blocks(kind: Dtype, codes: Array, scales: Array, zeros: Array, groups: Array) -> Array:
    """Fill the blocks, each of which lies in one of the `groups`."""
    blocks = np.empty((len(codes), len(groups)), BLOCK_TYPES[kind].dtype)

    def spread(each: Array) -> Array:
        return each[:, groups] if each.ndim == 2 and 1 < each.shape[1] < len(groups) else each

    blocks["scale"] = spread(scales)
    if kind != "Q4_0":
        blocks["zero"], blocks["codes"] = spread(zeros), codes.reshape(*blocks.shape, -1)
        return blocks
    # A byte of Q4_0 has weights i and i + 16.
    for own, slab in zip(*map(_slabs, (blocks, codes)), strict=True):
        halves = _unpacked(slab, 4).view(np.uint64).reshape(*own.shape, 4)
        low = own["low"].view(np.uint64)
        for word in range(2):
            low[..., word] = halves[..., word] | halves[..., 2 + word] << 4
    return blocks


def _unpacked(words: Array, bits: int) -> Array:
    """Give each code a byte."""
    codes: Array = words.view(np.uint8)
    if bits == 4:
        pairs = codes.astype(np.uint16)
        codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    return codes


def _gathered(codes: Array, order: Array, bits: int) -> Array:
    """Reorder each row's codes."""
    result, count = np.empty_like(codes), 32 // bits
    sources, places = np.divmod(order.reshape(-1, count).T.astype(np.uint32), count)
    for own, slab in zip(*map(_slabs, (result, codes)), strict=True):
        words = _transposed(slab.view(np.uint32))  # So that many rows' words move together.
        gathered = np.zeros_like(words)
        for place in range(count):
            taken = words.take(sources[place], axis=0)
            taken >>= bits * places[place, :, None]
            taken &= 2**bits - 1
            taken <<= bits * place
            gathered |= taken
        own.view(np.uint32)[:] = _transposed(gathered)
    return result


def _awq_rows(words: Array) -> Array:
    """Turn words of one input's eight outputs into words of one output's eight inputs."""
    squares = words.view(np.uint32).reshape(-1, 8, words.shape[1])
    result = np.empty((words.shape[1], 8, len(squares)), np.uint32)
    for first in range(0, len(squares), 16):
        slab = squares[first : first + 16].transpose(1, 0, 2).copy()
        # A square of nibbles is transposed by swapping ever smaller corners.
        for step, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
            upper, lower = slab.reshape(-1, 2, step, *slab.shape[1:]).swapaxes(0, 1)
            change = (upper >> 4 * step ^ lower) & mask
            lower ^= change
            upper ^= change << 4 * step
        for output, place in enumerate(_AWQ_NIBBLES):
            result[:, output, first : first + 16] = slab[place].T
    return result.reshape(8 * len(result), -1).view(np.uint8)


def _transposed(matrix: Array) -> Array:
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for own, slab in zip(_slabs(result.T, 16), _slabs(matrix, 16), strict=True):
        own[:] = slab
    return result


def _slabs(matrix: Array, rows: int = 128) -> list[Array]:
    """Cut a matrix into pieces that stay in the cache while they are rearranged."""
    return [matrix[first : first + rows] for first in range(0, len(matrix), rows)]
