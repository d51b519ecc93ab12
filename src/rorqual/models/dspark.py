"""A DSpark drafter, in the layout that DeepSeek publishes for Qwen3. Its target is any model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from rorqual.backends.ops import MarkovHead, Matrix, Ops, Outputs, T, Tensor
from rorqual.core.errors import StartupError
from rorqual.core.options import phrase_file
from rorqual.models.blocks import SelfAttention, read_mlp, read_norm
from rorqual.models.config import Allowed, DecoderConfig, Index
from rorqual.models.decoder import PreNormLayer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import columns, sample_rows
from rorqual.models.rope import Count, Positive

ARCHITECTURE = "Qwen3DSparkModel"
# The cosine between its embeddings and the target's. Fine-tuning or 4 bits leave about 0.99.
_LEAST_LIKENESS = 0.9


class Config(DecoderConfig, frozen=True, kw_only=True):
    """A copy of the target's config, with the drafter's own settings laid over it."""

    fixed: ClassVar[Allowed] = {
        "markov_head_type": ("vanilla",),
        "enable_confidence_head": (True,),
    }
    layers_name = "layers"

    max_position_embeddings: Count = 32768
    block_size: Annotated[int, msgspec.Meta(ge=1, le=64)]
    mask_token_id: Index
    target_layer_ids: Annotated[list[Index], msgspec.Meta(min_length=1)]
    num_target_layers: Count | None = None
    markov_rank: Count
    confidence_head_with_markov: bool = True
    confidence_temperatures: list[Positive] | None = None
    frequent_tokens: Annotated[list[Index], msgspec.Meta(min_length=1)] | None = None
    # Neither says anything of a block, which sees all of itself and of its context.
    is_causal: Any = None
    sliding_window: Any = None

    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        if (found := config.get("architectures")) != [ARCHITECTURE]:
            raise ValueError(f"a drafter's architectures is ['{ARCHITECTURE}'], not {found!r:.80}")
        return config | {"architectures": None}

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.target_layer_ids)) < len(self.target_layer_ids):
            raise ValueError("target_layer_ids names a layer twice")
        if self.mask_token_id >= self.vocab_size:
            raise ValueError("mask_token_id must be below vocab_size")
        if max(self.frequent_tokens or [0]) >= self.vocab_size:
            raise ValueError("frequent_tokens must be below vocab_size")
        if len(self.confidence_temperatures or range(self.block_size)) != self.block_size:
            raise ValueError("confidence_temperatures must hold block_size numbers")


class Layer(PreNormLayer):
    """Qwen3's layer, which can also cache keys and values for the context."""

    def __init__(self, weights: Checkpoint, config: Config, index: int) -> None:
        attention = SelfAttention(weights, config, index, head_norms=True)
        super().__init__(weights, config, index, attention, read_mlp(weights, config, index))
        self._kv = Matrix(attention.qkv.parts[1:], attention.qkv.biases[1:])
        self._cache = attention.attention

    def remember(self, ops: Ops[T], context: T) -> None:
        ops.cache(ops.linear(context, self._kv), self._cache)


class DSpark:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name, self._config = checkpoint.name, (config := Config.read(checkpoint))
        hidden, vocab_size, rank = config.hidden_size, config.vocab_size, config.markov_rank
        fc = checkpoint.tensor("fc.weight", hidden, len(config.target_layer_ids) * hidden)
        self.mask_token, self.frequent_tokens = config.mask_token_id, config.frequent_tokens
        self._table = checkpoint.linear(hidden, {"embed_tokens": vocab_size})
        self._fc = {
            layer: Matrix((columns(fc, i * hidden, hidden),))
            for i, layer in enumerate(config.target_layer_ids)
        }
        self._hidden_norm = read_norm(checkpoint, config, "hidden_norm")
        self._norm = read_norm(checkpoint, config, "norm")
        self._layers = [Layer(checkpoint, config, i) for i in range(config.num_hidden_layers)]
        self._head = checkpoint.linear(hidden, {"lm_head": vocab_size})
        self.markov = MarkovHead(
            table=checkpoint.linear(rank, {"markov_head.markov_w1": vocab_size}),
            head=checkpoint.linear(rank, {"markov_head.markov_w2": vocab_size}),
            confidence=_confidence(checkpoint, config),
            temperatures=tuple(config.confidence_temperatures or [1.0] * config.block_size),
        )

    def check(self, table: Matrix, layers: int) -> None:
        config, last = self._config, max(self._fc)
        for what, made_for, found in (
            ("a vocabulary of {} tokens", config.vocab_size, table.outputs),
            ("a hidden size of {}", config.hidden_size, table.inputs),
            ("{} layers", config.num_target_layers or max(layers, last + 1), layers),
            ("at least {} layers", max(layers, last + 1), layers),
        ):
            if made_for != found:
                raise StartupError(
                    f"the drafter {self._name} was made for a model with {what.format(made_for)}, "
                    f"but this one has {found}"
                )
        if (likeness := _likeness(self._table.parts[0], table.parts[0])) < _LEAST_LIKENESS:
            raise StartupError(
                f"the drafter {self._name} was made for another model of the same shape: "
                f"its embeddings differ from this one's (their cosine is {likeness:.2f})"
            )

    def remember(self, ops: Ops[T], layers: Sequence[T]) -> None:
        (first, part), *rest = self._fc.items()
        x = ops.linear(layers[first], part)
        for index, part in rest:
            x = ops.linear(layers[index], part, residual=x)
        context = ops.rms_norm(x, *self._hidden_norm)
        for layer in self._layers:
            layer.remember(ops, context)

    def forward(self, ops: Ops[T]) -> Outputs[T]:
        x = ops.embed(self._table)
        layers = [x := layer(ops, x) for layer in self._layers]
        final = ops.rms_norm(x, *self._norm)
        return Outputs(ops.linear(final, self._head), final, layers)


def load_drafter(draft: str | None) -> DSpark | None:
    """Load the drafter that the `draft` option names, if it names one."""
    if draft in (None, "off", "lookup") or phrase_file(draft):
        return None
    try:
        checkpoint = Checkpoint.open(draft)
    except StartupError as error:
        raise StartupError(f"draft must be off, lookup or a drafter: {error}") from None
    return checkpoint.load(DSpark)


def _confidence(checkpoint: Checkpoint, config: Config) -> Tensor:
    width = config.hidden_size + config.markov_rank
    used = width if config.confidence_head_with_markov else config.hidden_size
    weight = checkpoint.tensor("confidence_head.proj.weight", 1, used)
    bias = checkpoint.tensor("confidence_head.proj.bias", 1)

    def read() -> NDArray[Any]:
        parts = (weight.read()[0], np.zeros(width - used), bias.read())
        return np.concatenate([part.astype(np.float32) for part in parts])

    return replace(weight, shape=(width + 1,), dtype="F32", read=read)


def _likeness(ours: Tensor, theirs: Tensor) -> float:
    a, b = (sample_rows(each, 64).astype(np.float64).ravel() for each in (ours, theirs))
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-30))
