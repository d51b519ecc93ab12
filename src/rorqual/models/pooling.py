"""What follows a pooling model's layers: the pooling itself, and a head of linear maps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rorqual.backends.ops import Matrix, Model, Ops, Outputs, T, Tensor
from rorqual.backends.step import Floats
from rorqual.core.errors import StartupError
from rorqual.models.decoder import Decoder
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.safetensors import WEIGHTS, Shards
from rorqual.models.loaders.tensors import some_rows
from rorqual.models.pooling_config import Mode, PoolingConfig

_DECODER_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def pool(rows: Floats, mode: Mode) -> Floats:
    """Make one vector of an input's rows. Sums go row by row, so no CPU rounds them otherwise."""
    count = len(rows)
    match mode:
        case "cls":
            pooled = rows[0]
        case "lasttoken":
            pooled = rows[-1]
        case "max":
            pooled = rows.max(0)
        case "mean":
            pooled = rows.sum(0) / count
        case "mean_sqrt_len_tokens":
            pooled = rows.sum(0) / math.sqrt(count)
        case "weightedmean":
            weights = np.arange(1, count + 1, dtype=np.float32)[:, None]
            pooled = (rows * weights).sum(0) / (count * (count + 1) / 2)
    return np.asarray(pooled, np.float32)


class Map(NamedTuple):
    matrix: Matrix
    tanh: bool = False


@dataclass(frozen=True)
class Head:
    """Linear maps, one after another. As a network, it takes a pooled vector for each token."""

    maps: Sequence[Map]

    def __call__(self, ops: Ops[T], x: T) -> T:
        for matrix, tanh in self.maps:
            x = ops.linear(x, matrix)
            x = ops.soft_cap(x, 1.0) if tanh else x
        return x

    def forward(self, ops: Ops[T]) -> Sequence[T]:
        return [self(ops, ops.input_embeddings(self.maps[0].matrix.inputs))]


def read_dense(checkpoint: Checkpoint, pooling: PoolingConfig, width: int) -> Head:
    """Read the Dense modules that follow a pooled vector of this width."""
    maps = []
    for dense in pooling.dense:
        name, folder = f"{checkpoint.name}/{dense.path}", checkpoint.folder / dense.path
        if dense.in_features != width:
            raise StartupError(f"{name}: in_features is {dense.in_features}, but must be {width}")
        checkpoint.beside(f"{dense.path}/{WEIGHTS}")
        module = Checkpoint(name, folder, {}, {}, Shards(name, folder, from_hub=False).get)
        matrix = module.linear(width, {"linear": dense.out_features}, bias=dense.bias)
        maps.append(Map(matrix, dense.activation_function.endswith("Tanh")))
        width = dense.out_features
    return Head(maps)


def read_classifier(checkpoint: Checkpoint, name: str, width: int, *, bias: bool) -> Matrix:
    """Read the map from a pooled vector to its score."""
    if (found := checkpoint.find(f"{name}.weight")) and found.shape[0] != 1:
        raise StartupError(
            f"{checkpoint.name} is a classifier of {found.shape[0]} labels, but a reranker has one"
        )
    return checkpoint.linear(width, {name: 1}, bias=bias)


class PoolingDecoder:
    """A decoder whose last token gives a vector or a score, which takes the place of its logits."""

    def __init__(
        self, checkpoint: Checkpoint, pooling: PoolingConfig, family: Callable[[Checkpoint], Model]
    ) -> None:
        if (kind := checkpoint.config["model_type"]) not in _DECODER_TYPES:
            raise StartupError(
                f"{checkpoint.name}: model_type {kind} cannot {pooling.kind}; of decoders, "
                f"{', '.join(_DECODER_TYPES)} can"
            )
        if pooling.kind == "embed" and pooling.modes != ("lasttoken",):
            modes = ", ".join(pooling.modes)
            raise StartupError(f"{checkpoint.name}: a decoder pools by lasttoken, not by {modes}")
        decoder = family(_as_causal_model(checkpoint, needs_head=bool(pooling.answers)))
        assert isinstance(decoder, Decoder)
        self._decoder, self.vocab_size = decoder, decoder.vocab_size
        self.max_context = min(decoder.max_context, pooling.max_length or decoder.max_context)
        if max(pooling.answers, default=0) >= self.vocab_size:
            raise StartupError(f"{checkpoint.name}: its score's tokens lie beyond its vocabulary")
        [head], width = decoder.vocabulary.head.parts, decoder.vocabulary.head.inputs
        rows = [Matrix((some_rows(head, token, 1),)) for token in pooling.answers]
        self._against = rows[1] if rows[1:] else None
        if pooling.kind == "embed":
            self._head = read_dense(checkpoint, pooling, width)
        else:
            score = rows[0] if rows else read_classifier(checkpoint, "score", width, bias=False)
            self._head = Head([Map(score)])

    def forward(self, ops: Ops[T]) -> Outputs[T]:
        x = self._decoder.embed(ops)
        layers = [x := layer(ops, x) for layer in self._decoder.layers]
        final = ops.rms_norm(x, *self._decoder.vocabulary.norm)
        result = self._head(ops, final)
        if self._against:
            result = ops.linear(final, self._against, scale=-1.0, residual=result)
        return Outputs(result, final, layers)


def _as_causal_model(checkpoint: Checkpoint, *, needs_head: bool) -> Checkpoint:
    """View a checkpoint that may lack the output head, and the prefix of the other names."""
    config = checkpoint.config | {"architectures": None}
    if not needs_head:
        config["tie_word_embeddings"] = True

    def find(name: str) -> Tensor | None:
        if name.startswith("lm_head.") and not needs_head:
            return None
        return checkpoint.find(name) or checkpoint.find(name.removeprefix("model."))

    return replace(checkpoint, config=config, find=find)
