"""Multi-token prediction (MTP): the one-layer drafter that Qwen, GLM and DeepSeek-V3 come with.

The head joins a token's embedding with the final state of the token before it, and predicts the
next token. For a further draft, its own final state stands in for the model's.
"""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from rorqual.backends.ops import Attention, Drafter, LastRows, Matrix, Ops, Outputs, T
from rorqual.core.errors import StartupError
from rorqual.models.blocks import Branch, Embeddings, read_norm
from rorqual.models.config import DecoderConfig
from rorqual.models.decoder import Decoder, Layer, PreNormLayer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import columns

log = logging.getLogger(__name__)

C = TypeVar("C", bound=DecoderConfig)


class CachingAttention(Branch, Protocol):
    attention: Attention

    def cache(self, ops: Ops[T], x: T) -> None:
        """Cache the keys and values of tokens that have no queries."""


class Names(NamedTuple):
    """Where a family keeps the head's modules. `{}` stands for the layer after the model's last."""

    layer: str
    projection: str
    embedding_norm: str
    hidden_norm: str
    norm: str


QWEN = Names(
    "mtp.layers.0", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
)
DEEPSEEK = Names("{}", "{}.eh_proj", "{}.enorm", "{}.hnorm", "{}.shared_head.norm")

ReadBranches = Callable[[Checkpoint, C, int], tuple[CachingAttention, Branch]]


class MtpHead:
    def __init__(
        self,
        weights: Checkpoint,
        config: C,
        vocabulary: Embeddings,
        names: Names,
        read_branches: ReadBranches[C],
    ) -> None:
        index, hidden = config.num_hidden_layers, config.hidden_size
        own = weights.renamed({config.layer_name(index): names.layer})
        self.attention, mlp = read_branches(own, config, index)
        self.layer = PreNormLayer(own, config, index, self.attention, mlp)
        both = weights.tensor(f"{names.projection}.weight", hidden, 2 * hidden)
        self.of_embedding, self.of_hidden = (
            Matrix((columns(both, first, hidden),)) for first in (0, hidden)
        )
        self.embedding_norm, self.hidden_norm, self.norm = (
            read_norm(weights, config, name) for name in names[2:]
        )
        self.vocabulary, self.states = vocabulary, LastRows(hidden)

    def check(self, table: Matrix, layers: int) -> None:
        """It is part of its target, so it fits."""

    def remember(self, ops: Ops[T], layers: Sequence[T]) -> None:
        before = ops.delay(ops.rms_norm(layers[-1], *self.vocabulary.norm), self.states)
        x = ops.rms_norm(self._join(ops, before), *self.layer.attention_norm)
        self.attention.cache(ops, x)

    def forward(self, ops: Ops[T]) -> Outputs[T]:
        x = self.layer(ops, self._join(ops, ops.recall(self.states)))
        ops.delay(final := ops.rms_norm(x, *self.norm), self.states)
        return Outputs(ops.linear(final, self.vocabulary.head), final, [x])

    def _join(self, ops: Ops[T], before: T) -> T:
        table = self.vocabulary.table
        embedded = ops.input_embeddings(table.inputs, otherwise=ops.embed(table))
        token = ops.rms_norm(embedded, *self.embedding_norm)
        hidden = ops.linear(ops.rms_norm(before, *self.hidden_norm), self.of_hidden)
        return ops.linear(token, self.of_embedding, residual=hidden)


class DecoderWithMtp(Decoder):
    """A decoder whose checkpoint may hold an MTP head."""

    def __init__(
        self,
        weights: Checkpoint,
        config: C,
        read_layer: Callable[[Checkpoint, C, int], Layer],
        names: Names,
        read_branches: ReadBranches[C],
    ) -> None:
        super().__init__(weights, config, read_layer)
        after_last = config.layer_name(config.num_hidden_layers)
        self._weights, self._names = weights, Names(*(each.format(after_last) for each in names))
        self._read_head: Callable[[], MtpHead] = lambda: MtpHead(
            weights, config, self.vocabulary, self._names, read_branches
        )

    def mtp_head(self) -> Drafter | None:
        """Read the head. Conversions often drop some or all of it, which only costs speed."""
        try:
            is_there = self._weights.find(f"{self._names.projection}.weight")
            return self._read_head() if is_there else None
        except StartupError as error:
            log.warning("the model's own drafter is left out: %s", error)
            return None
