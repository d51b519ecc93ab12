"""A transformer over all of an image's patches, and the merger, which makes a row of each cell."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rorqual.backends.ops import GELU, Attention, Matrix, Ops, Rope, T
from rorqual.backends.step import Backend, Floats
from rorqual.core.options import WeightFormat
from rorqual.core.request import Image
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.qwen3_5_vision.sizing import FIRST_TENSOR, AxialRope, Sizing, VisionConfig
from rorqual.models.rope import RopeConfig, build_rope
from rorqual.models.towers import LayerNorm, Projection, Table, load_unrounded, map_rows, squares
from rorqual.models.vision import Placement

_NAME, _EPSILON = "model.visual", 1e-6


class Block:
    def __init__(self, weights: Checkpoint, config: VisionConfig, name: str, rope: Rope) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        heads, head_dim = config.num_heads, hidden // config.num_heads
        self.attention_norm = LayerNorm(weights, f"{name}.norm1", hidden, _EPSILON)
        self.qkv = weights.linear(hidden, {f"{name}.attn.qkv": 3 * hidden}, bias=True)
        self.attention = Attention(heads, heads, head_dim, 1 / math.sqrt(head_dim), rope)
        self.out = weights.linear(hidden, {f"{name}.attn.proj": hidden}, bias=True)
        self.norm = LayerNorm(weights, f"{name}.norm2", hidden, _EPSILON)
        self.up = weights.linear(hidden, {f"{name}.mlp.linear_fc1": inner}, bias=True)
        self.down = weights.linear(inner, {f"{name}.mlp.linear_fc2": hidden}, bias=True)

    def __call__(self, ops: Ops[T], x: T) -> T:
        mixed = ops.attend(ops.linear(self.attention_norm(ops, x), self.qkv), self.attention)
        x = ops.linear(mixed, self.out, residual=x)
        return ops.linear(ops.activate(self.norm(ops, x), self.up, GELU), self.down, residual=x)


class Transformer:
    def __init__(self, weights: Checkpoint, config: VisionConfig) -> None:
        theta = (config.rope_parameters or AxialRope()).rope_theta
        for_axis = config.hidden_size // config.num_heads // 2
        rope = replace(build_rope(RopeConfig(rope_theta=theta), for_axis, 1), planar=True)
        self.width = config.hidden_size
        self.blocks = [
            Block(weights, config, f"{_NAME}.blocks.{i}", rope) for i in range(config.depth)
        ]
        self.norm = LayerNorm(weights, f"{_NAME}.merger.norm", self.width, _EPSILON)

    def forward(self, ops: Ops[T]) -> Sequence[T]:
        x = ops.input_embeddings(self.width)
        for block in self.blocks:
            x = block(ops, x)
        return [self.norm(ops, x)]


class Merger:
    def __init__(self, weights: Checkpoint, inputs: int, width: int) -> None:
        self.first = weights.linear(inputs, {f"{_NAME}.merger.linear_fc1": inputs}, bias=True)
        self.second = weights.linear(inputs, {f"{_NAME}.merger.linear_fc2": width}, bias=True)

    def forward(self, ops: Ops[T]) -> Sequence[T]:
        hidden = ops.exact_gelu(ops.linear(ops.input_embeddings(self.first.inputs), self.first))
        return [ops.linear(hidden, self.second)]


def read_patch_embedding(weights: Checkpoint, config: VisionConfig) -> Matrix:
    """Read the convolution as a map of one frame. An image's are equal, so its filters add up."""
    hidden, patch = config.hidden_size, config.patch_size
    filters = weights.tensor(FIRST_TENSOR, hidden, 3, config.temporal_patch_size, patch, patch)

    def read() -> Floats:
        summed: Floats = filters.read().astype(np.float32).sum(axis=2)
        return summed.reshape(hidden, -1)

    shape, bias = (hidden, 3 * patch**2), weights.tensor(f"{_NAME}.patch_embed.proj.bias", hidden)
    flat = replace(filters, shape=shape, dtype="F32", read=read, item=None, map=None)
    return Matrix((flat,), (bias,))


class Tower:
    def __init__(self, checkpoint: Checkpoint, layout: Sizing, width: int) -> None:
        config, self.layout, self.width = layout.config, layout, width
        hidden, table = config.hidden_size, {f"{_NAME}.pos_embed": config.num_position_embeddings}
        self.patches = Projection(read_patch_embedding(checkpoint, config))
        self.positions = Table(checkpoint.linear(hidden, table))
        self.transformer = Transformer(checkpoint, config)
        self.merger = Merger(checkpoint, hidden * config.spatial_merge_size**2, width)

    def load(self, backend: Backend, weights: WeightFormat | None) -> "LoadedTower":
        return LoadedTower(self, backend, weights)


class LoadedTower:
    def __init__(self, tower: Tower, backend: Backend, weights: WeightFormat | None) -> None:
        self.width, self.layout, layout = tower.width, tower.layout, tower.layout
        self.placement = Placement(columns=lambda image: layout.cells(image)[0])
        side = math.isqrt(layout.config.num_position_embeddings)
        positions = load_unrounded(backend, tower.positions, side**2)
        self._positions = positions.run(range(side**2))[0].reshape(side, side, -1)
        self._patches = load_unrounded(backend, tower.patches, layout.most_patches)
        self._transformer = backend.load_encoder(
            tower.transformer, layout.most_patches, weights=weights
        )
        self._merger = load_unrounded(backend, tower.merger, layout.most_tokens)
        runners = (positions, self._patches, self._transformer, self._merger)
        sizes = f"{layout} {layout.most_tokens}"
        self.numerics = " ".join([*(runner.numerics_id for runner in runners), sizes])

    def encode(self, image: Image) -> Iterator[Floats]:
        patches = self.layout.patches(image)
        down, across, _ = patches.shape
        positions = _stretched(_stretched(self._positions, down).swapaxes(0, 1), across)
        x = map_rows(self._patches, np.concatenate(patches))
        x += np.concatenate(positions.swapaxes(0, 1))
        [states] = self._transformer.run([across] * len(x), x)
        cells = squares(states.reshape(down, across, -1), self.layout.config.spatial_merge_size)
        yield map_rows(self._merger, cells)


def _stretched(plane: Floats, count: int) -> Floats:
    """Interpolate linearly to so many lines, of which the first and the last stay as they are."""
    last = len(plane) - 1
    places = np.arange(count, dtype=np.float32) * last / max(count - 1, 1)
    before, share = places.astype(np.intp), (places % 1)[:, None, None]
    mixed = plane[before] * (1 - share) + plane[np.minimum(before + 1, last)] * share
    return mixed.astype(np.float32, copy=False)
