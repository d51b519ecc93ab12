"""Matrices of NVFP4 or FP8, whose last scale is a tensor of its own."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from rorqual.backends.blocks import BLOCK_TYPES, Array
from rorqual.backends.ops import Tensor
from rorqual.models.loaders.gguf.layouts import Tensors

_UNUSED = (".input_scale", ".k_scale", ".v_scale")  # We round neither activations nor KV to FP8.
_NGRAMS = "per_layer_token_embd.weight"  # This table is read from its file as it is.
_JOINED = {"GGML_NVFP4": "NVFP4", "F8_E4M3": "FP8_ROWS"}


def with_scales_joined(tensors: Tensors, apart: Container[str]) -> Tensors:
    """Put each scale into its matrix's blocks, but for those that the model takes `apart`."""
    joined = {name: each for name, each in tensors.items() if not name.endswith(_UNUSED)}
    for name, matrix in tensors.items():
        scale = f"{name.removesuffix('.weight')}.scale"
        if matrix.dtype not in _JOINED or name == _NGRAMS:
            continue
        if scale in joined and scale not in apart:
            joined[name] = _scaled(matrix, joined.pop(scale))
        elif matrix.dtype == "F8_E4M3":  # The converter leaves out a scale of 1.
            joined[name] = _scaled(matrix, None)
    return joined


def _scaled(matrix: Tensor, scale: Tensor | None, index: slice = slice(None)) -> Tensor:
    """`scale` has a number for each matrix of a stack, of which this takes `index`."""
    kind, item, stack = _JOINED[matrix.dtype], matrix.item, matrix.shape[:-2]
    if scale and index.start is None and scale.shape != (stack or (1,)):
        raise ValueError(f"tensor {scale.name} has shape {list(scale.shape)}")
    if matrix.shape[-1] % BLOCK_TYPES[kind].weights:
        raise ValueError(f"tensor {matrix.name} of type {matrix.dtype} has rows of part blocks")

    def read() -> Array:
        blocks = _nvfp4(matrix.read()) if kind == "NVFP4" else _fp8(matrix.read())
        blocks["scale"] = scale.read()[index].reshape(*stack, 1, 1) if scale else 1
        return blocks

    return replace(
        matrix,
        dtype=kind,
        read=read,
        item=item and (lambda at: _scaled(item(at), scale, slice(at, at + 1))),
        map=None,
        other_files=scale.files if scale else (),
    )


def _fp8(values: Array) -> Array:
    values = values.reshape(*values.shape[:-1], -1, BLOCK_TYPES["FP8_ROWS"].weights)
    blocks = np.empty(values.shape[:-1], BLOCK_TYPES["FP8_ROWS"].dtype)
    blocks["values"] = values
    return blocks


def _nvfp4(stored: Array) -> Array:
    """Pair neighbouring codes. In a file, the low nibbles are the first half of each 16."""
    halves = stored["low"].reshape(*stored.shape, 4, 8)
    codes = np.concatenate([halves & 15, halves >> 4], axis=-1).reshape(*stored.shape, -1)
    blocks = np.empty(stored.shape, BLOCK_TYPES["NVFP4"].dtype)
    blocks["e4m3"], blocks["pairs"] = stored["e4m3"], codes[..., ::2] | codes[..., 1::2] << 4
    return blocks
