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


class Norm:
    def __init__(self, weights: Checkpoint, config: VisionConfig, name: str) -> None:
        self.gain = weights.tensor(f"{name}.weight", config.hidden_size)
        self.bias = weights.tensor(f"{name}.bias", config.hidden_size)
        self.epsilon = config.layer_norm_eps

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.layer_norm(x, self.gain, self.bias, self.epsilon)


class Layer:
    def __init__(self, weights: Checkpoint, config: VisionConfig, name: str) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        heads, head_dim = config.num_attention_heads, hidden // config.num_attention_heads
        qkv = {f"{name}.self_attn.{part}_proj": hidden for part in "qkv"}
        self.attention_norm = Norm(weights, config, f"{name}.layer_norm1")
        self.qkv = weights.linear(hidden, qkv, bias=True)
        self.attention = Attention(heads, heads, head_dim, 1 / math.sqrt(head_dim), rope=None)
        self.out = weights.linear(hidden, {f"{name}.self_attn.out_proj": hidden}, bias=True)
        self.norm = Norm(weights, config, f"{name}.layer_norm2")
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
        self.norm = Norm(weights, config, f"{name}.post_layernorm")

    def forward(self, ops: Ops[T]) -> Sequence[T]:
        pixels = ops.input_embeddings(self.patches.inputs)
        x = ops.linear(pixels, self.patches, residual=ops.embed(self.positions))
        for layer in self.layers:
            x = layer(ops, x)
        return [self.norm(ops, x)]


class Connector:
    def __init__(self, weights: Checkpoint, inputs: int, outputs: int) -> None:
        self.matrix = weights.linear(inputs, {"model.connector.modality_projection.proj": outputs})

    def forward(self, ops: Ops[T]) -> Sequence[T]:
        return [ops.linear(ops.input_embeddings(self.matrix.inputs), self.matrix)]


class Tower:
    def __init__(self, checkpoint: Checkpoint, config: Config, width: int) -> None:
        self.config, self.width, self.layout = config, width, Tiling.read(checkpoint)
        vision = config.vision_config
        self.siglip = Siglip(checkpoint, vision, "model.vision_model")
        self.connector = Connector(checkpoint, vision.hidden_size * config.scale_factor**2, width)

    def load(self, backend: Backend, weights: WeightFormat | None) -> "LoadedTower":
        return LoadedTower(self, backend, weights)


class LoadedTower:
    def __init__(self, tower: Tower, backend: Backend, weights: WeightFormat | None) -> None:
        self.width, self.layout, self._config = tower.width, tower.layout, tower.config
        self._siglip = backend.load_encoder(
            tower.siglip, tower.config.vision_config.grid**2, weights=weights
        )
        # It has a two-hundredth of the work, so rounding it would gain nothing.
        self._connector = backend.load_encoder(
            tower.connector, tower.layout.tile_rows, weights="stored"
        )
        self.numerics = f"{self._siglip.numerics_id} {self._connector.numerics_id} {self.layout}"

    def encode(self, image: Image) -> Iterator[Floats]:
        vision, scale = self._config.vision_config, self._config.scale_factor
        grid, used = vision.grid, vision.grid * vision.patch_size
        for tile in self.layout.tiles(image):
            pixels = _squares(self.layout.normalise(tile[:used, :used]), vision.patch_size)
            patches = pixels.transpose(0, 2, 1).reshape(grid**2, -1)  # Channel by channel.
            [states] = self._siglip.run(range(grid**2), patches)
            merged = _squares(states.reshape(grid, grid, -1), scale)
            yield from self._connector.run([0] * len(merged), merged.reshape(len(merged), -1))


def _squares(plane: Floats, side: int) -> Floats:
    """Reshape [height, width, channels] to [squares, side * side, channels], in reading order."""
    height, width, channels = plane.shape
    split = plane.reshape(height // side, side, width // side, side, channels)
    return split.swapaxes(1, 2).reshape(-1, side * side, channels)
