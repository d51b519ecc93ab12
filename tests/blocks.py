"""Random weights of every quantised type."""

from pathlib import Path

import numpy as np

from rorqual.backends.blocks import BLOCK_TYPES, widen
from rorqual.backends.weights import Tensor


def random_array(kind, shape, seed=0, size=1.0):
    """Any bits at all, but for scales that are finite and give weights of about this size."""
    random, type_ = np.random.default_rng(seed), BLOCK_TYPES[kind]
    grid = (*shape[:-1], shape[-1] // type_.weights)
    data = random.integers(0, 256, (*grid, type_.dtype.itemsize), np.uint8)
    blocks, names = data.view(type_.dtype)[..., 0], type_.dtype.names
    for name in {"values", "e4m3"}.intersection(names):
        blocks[name][blocks[name] & 127 == 127] = 0
    scales = random.normal(size=grid)
    if kind in ("FP8_ROWS", "NVFP4"):
        scales[:] = scales[..., :1]
    elif kind == "FP8":
        scales = scales[..., ::32, :].repeat(32, axis=-2)[..., : shape[-2], :]
    elif kind == "GGML_NVFP4":
        blocks["e4m3"] &= 0x1F if size < 0.5 else 0x3F

    def scale_by(factor):
        if "exponent" in names:
            blocks["exponent"] = 127 + np.log2(abs(scales) * factor).round()
        elif kind == "IQ1_M":
            bits = (scales * factor).astype("f2").view("u2")[..., None] >> np.arange(0, 16, 4) & 15
            blocks["steps"][..., 1::2] = blocks["steps"][..., 1::2] & 15 | bits << 4
        elif "scale" in names:
            blocks["scale"] = scales * factor
        if "min" in names:  # About what centres the weights.
            blocks["min"] = (
                scales * factor * {"Q4_1": -8, "Q5_1": -16, "Q2_K": 1.5, "Q4_K": 8}.get(kind, 16)
            )

    scale_by(1)
    scale_by(size / widen(blocks.reshape(-1, grid[-1])[:32], kind).std())
    return blocks


def tensor_of(blocks, kind):
    shape = (*blocks.shape[:-1], blocks.shape[-1] * BLOCK_TYPES[kind].weights)
    return Tensor("random", shape, kind, Path("nowhere"), lambda: blocks, final=True)
