"""SigLIP over one tile's patches, and the projection of squares of them to rows of the prompt."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rorqual.backends.ops import GELU, Attention, Matrix, Ops, T
from rorqual.backends.step import Backend, Floats
from rorqual.core.options import WeightFormat
from rorqual.core.request import Image
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.smolvlm.config import Config, VisionConfig
from rorqual.models.smolvlm.tiling import Tiling
from rorqual.models.towers import LayerNorm, Projection, load_unrounded, map_rows, squares
from rorqual.models.vision import Placement


def read_norm(weights: Checkpoint, config: VisionConfig, name: str) -> LayerNorm:
    return LayerNorm(weights, name, config.hidden_size, config.layer_norm_eps)


class Layer:
    def __init__(self, weights: Checkpoint, config: VisionConfig, name: str) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        heads, head_dim = config.num_attention_heads, hidden // config.num_attention_heads
        qkv = {f"{name}.self_attn.{part}_proj": hidden for part in "qkv"}
        self.attention_norm = read_norm(weights, config, f"{name}.layer_norm1")
        self.qkv = weights.linear(hidden, qkv, bias=True)
        self.attention = Attention(heads, heads, head_dim, 1 / math.sqrt(head_dim), rope=None)
        self.out = weights.linear(hidden, {f"{name}.self_attn.out_proj": hidden}, bias=True)
        self.norm = read_norm(weights, config, f"{name}.layer_norm2")
        self.up = weights.linear(hidden, {f"{name}.mlp.fc1": inner}, bias=True)
        self.down = weights.linear(inner, {f"{name}.mlp.fc2": hidden}, bias=True)

    def __call__(self, ops: Ops[T], x: T) -> T:
        mixed = ops.attend(ops.linear(self.attention_norm(ops, x), self.qkv), self.attention)
        x = ops.linear(mixed, self.out, residual=x)
        return ops.linear(ops.activate(self.norm(ops, x), self.up, GELU), self.down, residual=x)


class Siglip:
    """The SigLIP encoder, whose token ids are the patches' positions."""

    def __init__(self, weights: Checkpoint, config: VisionConfig, name: str) -> None:
        hidden, patch = config.hidden_size, config.patch_size
        filters = weights.tensor(
            f"{name}.embeddings.patch_embedding.weight", hidden, 3, patch, patch
        )
        shape = (hidden, 3 * patch * patch)
        self.patches = Matrix(
            (replace(filters, shape=shape, item=None, read=lambda: filters.read().reshape(shape)),),
            (weights.tensor(f"{name}.embeddings.patch_embedding.bias", hidden),),
        )
        table = {f"{name}.embeddings.position_embedding": config.grid**2}
        self.positions = weights.linear(hidden, table)
        self.layers = [
            Layer(weights, config, f"{name}.encoder.layers.{i}")
            for i in range(config.num_hidden_layers)
        ]
        self.norm = read_norm(weights, config, f"{name}.post_layernorm")

    def forward(self, ops: Ops[T]) -> Sequence[T]:
        pixels = ops.input_embeddings(self.patches.inputs)
        x = ops.linear(pixels, self.patches, residual=ops.embed(self.positions))
        for layer in self.layers:
            x = layer(ops, x)
        return [self.norm(ops, x)]


class Tower:
    def __init__(self, checkpoint: Checkpoint, config: Config, width: int) -> None:
        self.config, self.width, self.layout = config, width, Tiling.read(checkpoint)
        vision = config.vision_config
        self.siglip = Siglip(checkpoint, vision, "model.vision_model")
        inputs, name = vision.hidden_size * config.scale_factor**2, "model.connector"
        projection = {f"{name}.modality_projection.proj": width}
        self.connector = Projection(checkpoint.linear(inputs, projection))

    def load(self, backend: Backend, weights: WeightFormat | None) -> "LoadedTower":
        return LoadedTower(self, backend, weights)


class LoadedTower:
    placement = Placement()

    def __init__(self, tower: Tower, backend: Backend, weights: WeightFormat | None) -> None:
        self.width, self.layout, self._config = tower.width, tower.layout, tower.config
        self._siglip = backend.load_encoder(
            tower.siglip, tower.config.vision_config.grid**2, weights=weights
        )
        self._connector = load_unrounded(backend, tower.connector, tower.layout.tile_rows)
        self.numerics = f"{self._siglip.numerics_id} {self._connector.numerics_id} {self.layout}"

    def encode(self, image: Image) -> Iterator[Floats]:
        vision, scale = self._config.vision_config, self._config.scale_factor
        grid, used = vision.grid, vision.grid * vision.patch_size
        for tile in self.layout.tiles(image):
            pixels = squares(self.layout.processor.normalise(tile[:used, :used]), vision.patch_size)
            patches = pixels.transpose(0, 2, 1).reshape(grid**2, -1)  # Channel by channel.
            [states] = self._siglip.run(range(grid**2), patches)
            yield map_rows(self._connector, squares(states.reshape(grid, grid, -1), scale))
