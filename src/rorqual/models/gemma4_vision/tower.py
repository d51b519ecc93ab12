"""Gemma's layers over all of an image's patches. The mean of each cell's is projected to a row."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Literal

import msgspec
import numpy as np

from rorqual.backends.blocks import Array
from rorqual.backends.ops import GELU, Attention, Matrix, Ops, RmsNorm, T, Tensor
from rorqual.backends.step import Backend, EncoderRunner, Floats
from rorqual.core.errors import StartupError
from rorqual.core.options import WeightFormat
from rorqual.core.request import Image
from rorqual.models.gemma4_vision.sizing import CellConfig, Sizing
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import concatenated, derived, flattened
from rorqual.models.rope import Count, RopeConfig, Theta, build_rope
from rorqual.models.towers import Projection, Table, load_unrounded, map_rows, squares
from rorqual.models.vision import Placement

_NAME = "model.vision_tower"
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


class AxialRope(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Theta = 100.0


class VisionConfig(CellConfig, frozen=True):
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 16
    num_attention_heads: Count = 12
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: bool | None = False
    rope_parameters: AxialRope | None = None
    position_embedding_size: Count = 10240
    use_clipped_linears: bool = False
    standardize: bool = False

    def __post_init__(self) -> None:
        if self.attention_bias:
            raise ValueError("attention_bias = true is not supported")
        if self.head_dim % 4:
            raise ValueError("head_dim must be a multiple of 4")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")

    @property
    def longest_side(self) -> int:
        return self.position_embedding_size // self.pooling_kernel_size


def in_planar_order(tensor: Tensor, head_dim: int) -> Tensor:
    """Reorder the channels of queries or keys for a planar `Rope`.

    In the checkpoint a head's first half turns with the column, and its second with the row.
    """
    if tensor.dtype == "FP8":  # Its rows share their scales.
        raise StartupError(f"{tensor.file}: tensor {tensor.name} cannot be {tensor.dtype}")

    def reorder(array: Array) -> Array:
        quarters = array.reshape(-1, 4, head_dim // 4, *array.shape[1:])
        return quarters[:, [2, 0, 3, 1]].reshape(array.shape)

    return derived(tensor, tensor.shape, reorder)


class Layer:
    def __init__(self, weights: Checkpoint, config: VisionConfig, name: str) -> None:
        hidden, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        shapes = {
            "self_attn.q_proj": (heads * dim, hidden),
            "self_attn.k_proj": (kv_heads * dim, hidden),
            "self_attn.v_proj": (kv_heads * dim, hidden),
            "self_attn.o_proj": (hidden, heads * dim),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        self.modules = [f"{name}.{module}" for module in shapes]
        q, k, *rest = (
            weights.tensor(f"{name}.{module}.linear.weight", *shape)
            for module, shape in shapes.items()
        )
        self.maps = [Matrix((w,)) for w in (*(in_planar_order(w, dim) for w in (q, k)), *rest)]
        self.q, self.k, self.v, self.out, self.gate, self.up, self.down = self.maps

        def norm(module: str, width: int) -> RmsNorm:
            return RmsNorm(weights.tensor(f"{name}.{module}.weight", width), config.rms_norm_eps)

        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            norm(f"{place}_layernorm", hidden)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        query_norm, key_norm = (
            RmsNorm(in_planar_order(gain, dim), epsilon)
            for gain, epsilon in (norm(f"self_attn.{part}_norm", dim) for part in "qk")
        )
        theta = (config.rope_parameters or AxialRope()).rope_theta
        self.attention = Attention(
            heads,
            kv_heads,
            dim,
            scale=1.0,
            rope=replace(build_rope(RopeConfig(rope_theta=theta), dim // 2, 1), planar=True),
            query_norm=query_norm,
            key_norm=key_norm,
            value_epsilon=config.rms_norm_eps,
        )

    def linear(self, ops: Ops[T], x: T, w: Matrix) -> T:
        return ops.linear(x, w)

    def qkv(self, ops: Ops[T], x: T) -> T:
        return ops.linear(x, concatenated(self.q, self.k, self.v))

    def gated(self, ops: Ops[T], x: T) -> T:
        return ops.swiglu(x, concatenated(self.gate, self.up), GELU)

    def __call__(self, ops: Ops[T], x: T) -> T:
        mixed = ops.attend(self.qkv(ops, ops.rms_norm(x, *self.before_attention)), self.attention)
        x = ops.rms_norm(self.linear(ops, mixed, self.out), *self.after_attention, residual=x)
        gated = self.gated(ops, ops.rms_norm(x, *self.before_mlp))
        return ops.rms_norm(self.linear(ops, gated, self.down), *self.after_mlp, residual=x)


class ClippedLayer(Layer):
    """A layer whose maps each clamp their inputs and outputs, so that no two can be fused."""

    def __init__(self, weights: Checkpoint, config: VisionConfig, name: str) -> None:
        super().__init__(weights, config, name)
        self.bounds = {
            w: [weights.tensor(f"{module}.{bound}") for bound in _BOUNDS]
            for w, module in zip(self.maps, self.modules, strict=True)
        }

    def linear(self, ops: Ops[T], x: T, w: Matrix) -> T:
        least_in, most_in, least_out, most_out = (float(each.read()) for each in self.bounds[w])
        return ops.clamp(ops.linear(ops.clamp(x, least_in, most_in), w), least_out, most_out)

    def qkv(self, ops: Ops[T], x: T) -> T:
        return reduce(ops.concatenate, [self.linear(ops, x, w) for w in (self.q, self.k, self.v)])

    def gated(self, ops: Ops[T], x: T) -> T:
        return ops.gate(self.linear(ops, x, self.up), self.linear(ops, x, self.gate), "GELU")


class Transformer:
    def __init__(self, weights: Checkpoint, config: VisionConfig) -> None:
        layer_type = ClippedLayer if config.use_clipped_linears else Layer
        self.width = config.hidden_size
        self.layers = [
            layer_type(weights, config, f"{_NAME}.encoder.layers.{i}")
            for i in range(config.num_hidden_layers)
        ]

    def forward(self, ops: Ops[T]) -> Sequence[T]:
        x = ops.input_embeddings(self.width)
        for layer in self.layers:
            x = layer(ops, x)
        return [x]


class Connector:
    """An RMS norm without a gain, and the map to the language model's width."""

    def __init__(self, weights: Checkpoint, inputs: int, width: int, epsilon: float) -> None:
        self.matrix = weights.linear(inputs, {"model.embed_vision.embedding_projection": width})
        ones = replace(
            self.matrix.parts[0],
            shape=(inputs,),
            dtype="F32",
            read=lambda: np.ones(inputs, np.float32),
            map=None,
        )
        self.norm = RmsNorm(ones, epsilon)

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.linear(ops.rms_norm(x, *self.norm), self.matrix)

    def forward(self, ops: Ops[T]) -> Sequence[T]:
        return [self(ops, ops.input_embeddings(self.matrix.inputs))]


def position_embeddings(table: EncoderRunner, columns: range, rows: range) -> Floats:
    """Give the sum of its column's and its row's embedding, for each place in reading order."""
    [of_columns], [of_rows] = table.run(columns), table.run(rows)
    return np.concatenate(of_columns + of_rows[:, None])


class Tower:
    config_type = VisionConfig
    first_tensors: tuple[str, ...] = (f"{_NAME}.patch_embedder.input_proj.weight",)

    def __init__(
        self, weights: Checkpoint, layout: Sizing, width: int, placement: Placement
    ) -> None:
        config = layout.config
        assert isinstance(config, VisionConfig)
        self.config, self.layout, self.width, self.placement = config, layout, width, placement
        hidden, name = config.hidden_size, f"{_NAME}.patch_embedder"
        pixels, shape = 3 * config.patch_size**2, (2, config.position_embedding_size, hidden)
        self.patches = Projection(weights.linear(pixels, {f"{name}.input_proj": hidden}))
        table = weights.tensor(f"{name}.position_embedding_table", *shape)
        self.positions = Table(Matrix((flattened(table),)))
        self.transformer = Transformer(weights, config)
        self.statistics = None
        if config.standardize:
            rows = (weights.tensor(f"{_NAME}.std_{each}", hidden) for each in ("bias", "scale"))
            parts = tuple(derived(row, (1, hidden), np.atleast_2d) for row in rows)
            self.statistics = Table(Matrix(parts))
        self.connector = Connector(weights, hidden, width, config.rms_norm_eps)

    def load(self, backend: Backend, weights: WeightFormat | None) -> "LoadedTower":
        return LoadedTower(self, backend, weights)


class LoadedTower:
    def __init__(self, tower: Tower, backend: Backend, weights: WeightFormat | None) -> None:
        self.width, self.layout, self.placement = tower.width, tower.layout, tower.placement
        self._config, tokens = tower.config, tower.layout.most_tokens
        pool = tower.config.pooling_kernel_size
        self._patches = load_unrounded(backend, tower.patches, tokens * pool**2)
        self._positions = load_unrounded(backend, tower.positions, tokens * pool)
        self._transformer = backend.load_encoder(
            tower.transformer, tokens * pool**2, weights=weights
        )
        self._connector = load_unrounded(backend, tower.connector, tokens)
        runners = [self._patches, self._positions, self._transformer, self._connector]
        self._bias, self._scale = 0.0, 1.0
        if tower.statistics:
            runners.append(statistics := load_unrounded(backend, tower.statistics, 2))
            [(self._bias, self._scale)] = statistics.run(range(2))
        ids = " ".join(runner.numerics_id for runner in runners)
        self.numerics = f"{ids} {self.layout} {self.placement}"

    def encode(self, image: Image) -> Iterator[Floats]:
        config, pixels = self._config, 2 * (self.layout.pixels(image) - 0.5)
        down, across = (side // config.patch_size for side in pixels.shape[:2])
        rows = range(config.position_embedding_size, config.position_embedding_size + down)
        x = map_rows(self._patches, squares(pixels, config.patch_size))
        x += position_embeddings(self._positions, range(across), rows)
        [states] = self._transformer.run([across] * len(x), x)
        cells = squares(states.reshape(down, across, -1), config.pooling_kernel_size)
        total = reduce(np.add, cells.swapaxes(0, 1))  # In an order that no machine changes.
        pooled = total * (math.sqrt(config.hidden_size) / cells.shape[1])
        yield map_rows(self._connector, (pooled - self._bias) * self._scale)
