"""The DSpark drafter within the checkpoint. Its context is a window, like any other layer's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rorqual.backends.ops import MarkovHead, Matrix, Ops, Outputs, T
from rorqual.models.blocks import read_norm
from rorqual.models.deepseek_v41.attention import Shared
from rorqual.models.deepseek_v41.config import Config
from rorqual.models.deepseek_v41.layer import Layer, Streams
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import columns


class Drafter:
    def __init__(self, weights: Checkpoint, config: Config, table: Matrix, head: Matrix) -> None:
        hidden, size, rank = config.hidden_size, config.vocab_size, config.dspark_markov_rank
        last, sources = f"mtp.{config.num_nextn_predict_layers - 1}", config.dspark_target_layer_ids
        self.mask_token = config.dspark_noise_token_id
        self._table, self._head, self._count = table, head, config.hc_mult
        experts = (config.dspark_n_routed_experts, config.dspark_num_experts_per_tok)
        self._layers = [
            Layer(weights, config, f"mtp.{i}", config.num_hidden_layers + i, *experts)
            for i in range(config.num_nextn_predict_layers)
        ]
        whole = weights.tensor("mtp.0.main_proj.weight", hidden, len(sources) * hidden)
        self._sources = [
            (layer, Matrix((columns(whole, i * hidden, hidden),)))
            for i, layer in enumerate(sources)
        ]
        self._context_norm = read_norm(weights, config, "mtp.0.main_norm")
        self._norm = read_norm(weights, config, f"{last}.norm")
        confidence = weights.tensor(f"{last}.confidence_head.proj.weight", 1, hidden + rank)
        self.markov = MarkovHead(
            table=weights.linear(rank, {f"{last}.markov_head.embed": size}),
            head=weights.linear(rank, {f"{last}.markov_head.head": size}),
            confidence=replace(
                confidence,
                shape=(hidden + rank + 1,),
                dtype="F32",
                read=lambda: np.append(confidence.read().astype(np.float32), np.float32(0)),
            ),
            temperatures=(1.0,) * config.dspark_block_size,
        )

    def check(self, table: Matrix, layers: int) -> None:
        """Accept the target, since both come from one checkpoint."""

    def remember(self, ops: Ops[T], layers: Sequence[T]) -> None:
        """Cache the context, from the mean of the streams as they enter some layers."""
        x: T | None = None
        for layer, part in self._sources:
            mean = ops.merge_streams(
                layers[layer - 1], (1 / self._count,) * self._count, self._count
            )
            x = ops.linear(mean, part, residual=x)
        assert x is not None
        context = ops.rms_norm(x, *self._context_norm)
        for each in self._layers:
            ops.cache_window(each.attention.row(ops, context), each.attention.attention)

    def forward(self, ops: Ops[T]) -> Outputs[T]:
        streams = Streams.start(ops, ops.embed(self._table), self._count)
        for layer in self._layers:
            streams = layer(ops, streams, Shared())
        final = streams.merged(ops)  # The confidence head reads it before the norm.
        return Outputs(ops.linear(ops.rms_norm(final, *self._norm), self._head), final, ())
