"""BERT and (XLM-)RoBERTa, as embedding models and as cross-encoders."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from rorqual.backends.ops import GELU, Attention, Ops, Outputs, T, Tensor
from rorqual.backends.step import EncoderLoader, EncoderRunner, Floats
from rorqual.core.options import WeightFormat
from rorqual.models.config import Epsilon, Index
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.pooling import Head, Map, pool, read_classifier, read_dense
from rorqual.models.pooling_config import PoolingConfig
from rorqual.models.rope import Count
from rorqual.models.smoothing import smoothed
from rorqual.models.towers import LayerNorm, Table, load_unrounded, map_rows
from rorqual.models.vision import convert_settings

# Most of the rounding error is in the special tokens, whose activations are huge. In an input of
# fewer distinct tokens than this, too few others dilute it: a token that recurs errs alike.
SHORT = 16
_BERT_HEAD = ("pooler.dense", "classifier")
_ROBERTA_HEAD = ("classifier.dense", "classifier.out_proj")


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """An encoder's settings, with the names and defaults of transformers."""

    model_type: str
    vocab_size: Count = 30522
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    layer_norm_eps: Epsilon = 1e-12
    pad_token_id: Index | None = 1
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False
    quantization_config: None = None

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Config":
        return convert_settings(checkpoint.config, cls, f"{checkpoint.name}: config.json")

    def __post_init__(self) -> None:
        if self.is_decoder:
            raise ValueError("is_decoder = true is not supported")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        if self.max_position_embeddings <= self.first_position:
            raise ValueError("max_position_embeddings must be above pad_token_id + 1")

    @property
    def first_position(self) -> int:
        """RoBERTa keeps the positions up to the padding token's id for that token."""
        return 0 if self.model_type == "bert" else (self.pad_token_id or 0) + 1

    @property
    def second_segment(self) -> int:
        """What is added to the id of a token in a pair's second segment, to say that it is."""
        return self.vocab_size if self.model_type == "bert" and self.type_vocab_size > 1 else 0


class Layer:
    """A post-norm layer. It begins with the norm that the checkpoint has at the end of the last."""

    def __init__(self, weights: Checkpoint, config: Config, name: str, norm: LayerNorm) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        heads, head_dim = config.num_attention_heads, hidden // config.num_attention_heads
        qkv = {f"{name}.attention.self.{part}": hidden for part in ("query", "key", "value")}
        self.attention_norm, self.qkv = norm, weights.linear(hidden, qkv, bias=True)
        self.attention = Attention(heads, heads, head_dim, 1 / math.sqrt(head_dim), rope=None)
        self.out = weights.linear(hidden, {f"{name}.attention.output.dense": hidden}, bias=True)
        self.mlp_norm = _read_norm(weights, config, f"{name}.attention.output")
        self.up = weights.linear(hidden, {f"{name}.intermediate.dense": inner}, bias=True)
        self.down = weights.linear(inner, {f"{name}.output.dense": hidden}, bias=True)

    def __call__(self, ops: Ops[T], x: T) -> T:
        x = self.attention_norm(ops, x)
        mixed = ops.attend(ops.linear(x, self.qkv), self.attention)
        x = self.mlp_norm(ops, ops.linear(mixed, self.out, residual=x))
        return ops.linear(ops.exact_gelu(ops.linear(x, self.up)), self.down, residual=x)

    def in_8_bits(self, ops: Ops[T], x: T) -> T:
        """The same, arranged to lose little in rounding, beside which GELU's tanh form is exact."""
        norm, qkv = smoothed(self.attention_norm, self.qkv)
        mixed = ops.attend(ops.linear(norm(ops, x), qkv), self.attention)
        x = ops.linear(mixed, self.out, residual=self.attention_norm(ops, x))
        norm, up = smoothed(self.mlp_norm, self.up)
        hidden = ops.activate(norm(ops, x), up, GELU)
        return ops.linear(hidden, self.down, residual=self.mlp_norm(ops, x))


class Bert:
    """A text encoder. A token's position and segment come as its input embedding."""

    def __init__(self, checkpoint: Checkpoint, pooling: PoolingConfig) -> None:
        self.config = config = Config.read(checkpoint)
        hidden, is_bert = config.hidden_size, config.model_type == "bert"
        self.vocab_size = config.vocab_size
        room = config.max_position_embeddings - config.first_position
        self.max_context = min(room, pooling.max_length or room)
        weights = _under_usual_names(checkpoint, "bert." if is_bert else "roberta.")
        self.words, self.positions, self.segments = (
            weights.linear(hidden, {f"embeddings.{name}_embeddings": count})
            for name, count in (
                ("word", config.vocab_size),
                ("position", config.max_position_embeddings),
                ("token_type", config.type_vocab_size),
            )
        )
        self.norm = _read_norm(weights, config, "embeddings")
        self.layers: list[Layer] = []
        for name in (f"encoder.layer.{i}" for i in range(config.num_hidden_layers)):
            self.layers.append(Layer(weights, config, name, self.norm))
            self.norm = _read_norm(weights, config, f"{name}.output")
        if pooling.kind == "embed":
            self.modes = pooling.modes
            self.head = read_dense(checkpoint, pooling, hidden * len(self.modes))
        else:
            self.vocab_size += config.second_segment
            first, last = _BERT_HEAD if is_bert else _ROBERTA_HEAD
            dense = weights.linear(hidden, {first: hidden}, bias=True)
            score = read_classifier(checkpoint, last, hidden, bias=True)
            self.modes, self.head = ("cls",), Head([Map(dense, tanh=True), Map(score)])

    def embed(self, ops: Ops[T]) -> T:
        return ops.add(ops.embed(self.words), ops.input_embeddings(self.words.inputs))

    def forward(self, ops: Ops[T]) -> Outputs[T]:
        x = self.embed(ops)
        layers = [x := layer(ops, x) for layer in self.layers]
        return Outputs(x := self.norm(ops, x), x, layers)

    def load(
        self, loader: EncoderLoader, rows: int, formats: Sequence[WeightFormat]
    ) -> "LoadedBert":
        return LoadedBert(self, loader, rows, formats)


@dataclass(frozen=True)
class _Network:
    model: Bert
    in_8_bits: bool

    def forward(self, ops: Ops[T]) -> Sequence[T]:
        x = self.model.embed(ops)
        for layer in self.model.layers:
            x = layer.in_8_bits(ops, x) if self.in_8_bits else layer(ops, x)
        return [self.model.norm(ops, x)]


class LoadedBert:
    def __init__(
        self, model: Bert, loader: EncoderLoader, rows: int, formats: Sequence[WeightFormat]
    ) -> None:
        self._config, self._modes = model.config, model.modes
        runners = [
            loader.load_encoder(_Network(model, f == "q8"), rows, weights=f) for f in formats
        ]
        self._usual, self._short = runners[0], runners[-1]
        self._head = load_unrounded(loader, model.head, rows) if model.head.maps else None
        runners += filter(None, [self._head])
        tables = []
        for table in (model.positions, model.segments):
            runners.append(load_unrounded(loader, Table(table), table.outputs))
            tables += runners[-1].run(range(table.outputs))
        self._positions, self._segments = tables
        ids = [each.numerics_id for each in runners]
        self.numerics = f"{ids} {self._modes} {self._config.first_position} {SHORT} distinct"

    def encode(self, inputs: Sequence[Sequence[int]]) -> Floats:
        runners = [self._short if len(set(each)) < SHORT else self._usual for each in inputs]
        pooled: dict[int, Floats] = {}
        for runner in dict.fromkeys(runners):
            own = [index for index, each in enumerate(runners) if each is runner]
            pooled.update(zip(own, self._run(runner, [inputs[i] for i in own]), strict=True))
        vectors = np.array([pooled[index] for index in range(len(inputs))])
        return map_rows(self._head, vectors) if self._head else vectors

    def _run(self, runner: EncoderRunner, inputs: Sequence[Sequence[int]]) -> list[Floats]:
        lengths = [len(each) for each in inputs]
        segments, ids = np.divmod(np.fromiter(chain(*inputs), np.intp), self._config.vocab_size)
        cuts = list(accumulate(lengths[:-1]))
        positions = np.concatenate([self._place(each) for each in np.split(ids, cuts)])
        added = self._positions[positions] + self._segments[segments]
        [states] = runner.run(ids.tolist(), added, lengths)
        return [self._pool(rows) for rows in np.split(states, cuts)]

    def _place(self, ids: NDArray[np.intp]) -> NDArray[Any]:
        """Give the positions of one input's tokens."""
        if (padding := self._config.first_position - 1) < 0:
            return np.arange(len(ids))
        return np.where(ids == padding, 0, np.cumsum(ids != padding)) + padding

    def _pool(self, rows: Floats) -> Floats:
        return np.concatenate([pool(rows, mode) for mode in self._modes])


def _read_norm(weights: Checkpoint, config: Config, owner: str) -> LayerNorm:
    return LayerNorm(weights, f"{owner}.LayerNorm", config.hidden_size, config.layer_norm_eps)


def _under_usual_names(checkpoint: Checkpoint, prefix: str) -> Checkpoint:
    """View the encoder of a checkpoint that may have a task's head, or TensorFlow's names."""

    def find(name: str) -> Tensor | None:
        old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        return next(
            filter(None, map(checkpoint.find, (name, prefix + name, old, prefix + old))), None
        )

    return replace(checkpoint, find=find)
