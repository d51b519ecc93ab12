"""A transformer over all of an image's patches, and the aligner, which makes a row of each cell."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rorqual.backends.ops import Attention, Matrix, Ops, RmsNorm, Rope, T
from rorqual.backends.step import Backend, Floats
from rorqual.core.options import WeightFormat
from rorqual.core.request import Image
from rorqual.models.deepseek_v41.sizing import Sizing, VisionConfig
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import derived
from rorqual.models.rope import RopeConfig, build_rope
from rorqual.models.vision import Placement

_EPSILON = 1e-6


class Block:
    def __init__(self, weights: Checkpoint, config: VisionConfig, name: str, rope: Rope) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        heads, head_dim = config.num_attention_heads, hidden // config.num_attention_heads
        self.attention_norm = RmsNorm(weights.tensor(f"{name}.norm1.weight", hidden), _EPSILON)
        self.qkv = weights.linear(hidden, {f"{name}.attn.wqkv": 3 * hidden}, bias=True)
        self.attention = Attention(heads, heads, head_dim, 1 / math.sqrt(head_dim), rope)
        self.out = weights.linear(hidden, {f"{name}.attn.wo": hidden}, bias=True)
        self.norm = RmsNorm(weights.tensor(f"{name}.norm2.weight", hidden), _EPSILON)
        self.gate_up = weights.linear(hidden, {f"{name}.mlp.w1": 2 * inner})
        self.down = weights.linear(inner, {f"{name}.mlp.w2": hidden})

    def __call__(self, ops: Ops[T], x: T) -> T:
        qkv = ops.linear(ops.rms_norm(x, *self.attention_norm), self.qkv)
        x = ops.linear(ops.attend(qkv, self.attention), self.out, residual=x)
        hidden = ops.swiglu(ops.rms_norm(x, *self.norm), self.gate_up)
        return ops.linear(hidden, self.down, residual=x)


class Transformer:
    def __init__(self, weights: Checkpoint, config: VisionConfig) -> None:
        hidden, pixels = config.hidden_size, 3 * config.patch_size**2
        for_axis = hidden // config.num_attention_heads // 2
        rope = build_rope(RopeConfig(rope_theta=config.rope_theta), for_axis, config.most_patches)
        self.patches = weights.linear(pixels, {"vision.patch_embed.proj": hidden}, bias=True)
        self.blocks = [
            Block(weights, config, f"vision.blocks.{i}", replace(rope, planar=True))
            for i in range(config.num_hidden_layers)
        ]
        self.norm = RmsNorm(weights.tensor("vision.norm.weight", hidden), _EPSILON)

    def forward(self, ops: Ops[T]) -> Sequence[T]:
        x = ops.linear(ops.input_embeddings(self.patches.inputs), self.patches)
        for block in self.blocks:
            x = block(ops, x)
        return [ops.rms_norm(x, *self.norm)]


class Aligner:
    def __init__(self, weights: Checkpoint, inputs: int, width: int) -> None:
        self.first = weights.linear(inputs, {"aligner.w1": width}, bias=True)
        self.second = weights.linear(width, {"aligner.w2": width}, bias=True)

    def forward(self, ops: Ops[T]) -> Sequence[T]:
        hidden = ops.exact_gelu(ops.linear(ops.input_embeddings(self.first.inputs), self.first))
        return [ops.linear(hidden, self.second)]


class Separators:
    """The rows for an image's start, for the end of each line of cells, and for its end."""

    def __init__(self, weights: Checkpoint, width: int) -> None:
        rows = (weights.tensor(f"image_{name}", width) for name in ("start", "newline", "end"))
        self.table = Matrix(tuple(derived(row, (1, width), np.atleast_2d) for row in rows))

    def forward(self, ops: Ops[T]) -> Sequence[T]:
        return [ops.embed(self.table)]


class Tower:
    def __init__(self, checkpoint: Checkpoint, layout: Sizing, width: int) -> None:
        config, self.layout, self.width = layout.config, layout, width
        self.transformer = Transformer(checkpoint, config)
        self.aligner = Aligner(checkpoint, config.hidden_size * config.downsample_ratio**2, width)
        self.separators = Separators(checkpoint, width)

    def load(self, backend: Backend, weights: WeightFormat | None) -> "LoadedTower":
        return LoadedTower(self, backend, weights)


class LoadedTower:
    placement = Placement()

    def __init__(self, tower: Tower, backend: Backend, weights: WeightFormat | None) -> None:
        config, self.layout, self.width = tower.layout.config, tower.layout, tower.width
        self._transformer = backend.load_encoder(
            tower.transformer, config.most_patches, weights=weights
        )
        # It has a fiftieth of the work at most, so rounding it would gain little.
        self._aligner = backend.load_encoder(
            tower.aligner, config.max_image_tokens, weights="stored"
        )
        separators = backend.load_encoder(tower.separators, 3, weights="stored")
        [self._separators] = separators.run(range(3))
        runners = (self._transformer, self._aligner, separators)
        self.numerics = " ".join([*(runner.numerics_id for runner in runners), str(config)])

    def encode(self, image: Image) -> Iterator[Floats]:
        start, newline, end = np.split(self._separators, 3)
        config = self.layout.config
        patches = _squares(self.layout.pixels(image), config.patch_size)
        down, across, _ = patches.shape
        [states] = self._transformer.run([across] * (down * across), np.concatenate(patches))
        cells = _squares(states.reshape(down, across, -1), config.downsample_ratio)
        flat = np.concatenate(cells)
        [rows] = self._aligner.run([0] * len(flat), flat)
        yield start
        for line in np.split(rows, len(cells)):
            yield from (line, newline)
        yield end


def _squares(plane: Floats, side: int) -> Floats:
    """Reshape [height, width, channels] to [down, across, (channel, y, x)], padded with zeros."""
    plane = np.pad(plane, [*((0, -size % side) for size in plane.shape[:2]), (0, 0)])
    down, across = plane.shape[0] // side, plane.shape[1] // side
    split = plane.reshape(down, side, across, side, -1)
    return split.transpose(0, 2, 4, 1, 3).reshape(down, across, -1)
