"""Qwen3.8-Flash-Next: Qwen3.5's MoE with residual streams, block-sparse attention and n-grams."""

from dataclasses import replace

import numpy as np

from rorqual.backends.ops import Activation, Matrix, Ops, Outputs, T, Tensor
from rorqual.backends.recurrent import Convolution
from rorqual.backends.sparse import BlockIndex
from rorqual.models.blocks import Branch, read_norm, read_vocabulary
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.qwen3_5 import GatedDeltaNet, GatedMixture, read_attention
from rorqual.models.qwen4_exp.config import Config
from rorqual.models.qwen4_exp.ple import PerLayerEmbedding


class StreamMixer:
    """Makes one row of the residual streams: the mean of their norms, each channel gated."""

    def __init__(self, weights: Checkpoint, config: Config, name: str) -> None:
        self.count, self.hidden, rank = config.hc_count, config.hidden_size, config.hc_lowrank
        width = self.count * self.hidden
        self.norm = read_norm(weights, config, f"{name}.hc_norm", width)
        self.down = weights.linear(width, {f"{name}.input_mix_weight_down": rank})
        self.up = weights.linear(rank, {f"{name}.input_mix_weight_up": width})

    def __call__(self, ops: Ops[T], streams: T) -> tuple[T, T]:
        """Give the mix, and the streams' norms."""
        normed, share = ops.group_norm(streams, self.hidden, *self.norm), 1 / self.count
        low = ops.activate(normed, self.down, Activation(slope=share))  # SiLU(share x) / share.
        gated = ops.gate(normed, ops.linear(low, self.up, scale=share), "SIGMOID")
        return ops.merge_streams(gated, (share,) * self.count, self.count), normed


class GatedResidual:
    """Runs a branch on the mix of the streams, and adds its result to each through a gate."""

    def __init__(self, weights: Checkpoint, config: Config, name: str, branch: Branch) -> None:
        self.mixer, self.branch, count = StreamMixer(weights, config, name), branch, config.hc_count
        self.gates = weights.linear(self.mixer.down.inputs, {f"{name}.block_inject_weight": count})

    def __call__(self, ops: Ops[T], streams: T) -> T:
        (x, normed), count = self.mixer(ops, streams), self.mixer.count
        results = ops.spread_streams(ops.add(self.branch(ops, x), scale=2), count)
        gates = ops.linear(normed, self.gates, scale=1 / count)
        return ops.gate(results, gates, "SIGMOID", residual=streams)


class BlockSparseAttention:
    """Gated attention over the blocks of tokens that a small indexer selects (QSA)."""

    def __init__(self, weights: Checkpoint, config: Config, index: int) -> None:
        name, (heads, dim, budget, size) = f"{config.layer_name(index)}.self_attn", config.indexer
        self.dense, self.count = read_attention(weights, config, index), budget // size
        self.queries = Matrix(self.dense.qkv.parts[:1], self.dense.qkv.biases[:1])
        outputs = {f"{name}.indexer.index_qk_proj": (heads + 1) * dim}
        self.index_qk = weights.linear(config.hidden_size, outputs)
        self.query_norm, self.key_norm = (
            read_norm(weights, config, f"{name}.indexer.{side}_layernorm", dim) for side in "qk"
        )
        # A block's key is the mean of its tokens', which a convolution gives at the last of them.
        mean = np.full((dim, size), 1 / size, np.float32)
        file = self.key_norm.gain.file
        self.mean = Convolution(Tensor("mean", mean.shape, "F32", file, lambda: mean))
        assert self.dense.attention.rope
        self.index = BlockIndex(size, dim, replace(self.dense.attention.rope, axes=()))

    def __call__(self, ops: Ops[T], x: T, residual: T | None = None) -> T:
        dense, index, qk = self.dense, self.index, ops.linear(x, self.index_qk)
        width = self.index_qk.outputs - index.dim
        keys = ops.convolve(ops.columns(qk, width, index.dim), self.mean)
        ops.cache_block_keys(ops.rms_norm(keys, *self.key_norm), index)
        dense.cache(ops, x)
        asked = ops.group_norm(ops.columns(qk, 0, width), index.dim, *self.query_norm)
        blocks = ops.select_blocks(asked, index, self.count)
        queries = ops.linear(x, self.queries)
        mixed = ops.attend_selected(queries, dense.attention, blocks, index.size)
        return dense.project(ops, x, mixed, residual)


class Layer:
    def __init__(self, weights: Checkpoint, config: Config, index: int) -> None:
        name, mixer = config.layer_name(index), _read_mixer(weights, config, index)
        mixture = GatedMixture(weights, config, index, normalised=config.norm_topk_prob)
        self.attention = GatedResidual(weights, config, f"{name}.attn_hyper_connection", mixer)
        self.mlp = GatedResidual(weights, config, f"{name}.mlp_hyper_connection", mixture)
        embeds = index + 1 in (config.ple_layer_ids or ())
        self.ple = PerLayerEmbedding(weights, config, index) if embeds else None

    def __call__(self, ops: Ops[T], streams: T) -> T:
        return self.mlp(ops, self.attention(ops, self.ple(ops, streams) if self.ple else streams))


def _read_mixer(weights: Checkpoint, config: Config, index: int) -> Branch:
    if config.attends(index):
        return BlockSparseAttention(weights, config, index)
    net = GatedDeltaNet(weights, config, index)
    net.gating = "SIGMOID" if config.output_gate_type == "sigmoid" else "SILU"
    return net


class Qwen4Exp:
    drafter = None  # Its MTP head is not implemented, and no other drafter can read its streams.

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, weights = Config.read(checkpoint), checkpoint.text_weights()
        config.indexer  # noqa: B018 (this refuses a config without one before any download)
        self.vocab_size, self.max_context = config.vocab_size, config.max_context
        self.table, self.head = read_vocabulary(weights, config)
        self.layers = [Layer(weights, config, i) for i in range(config.num_hidden_layers)]
        self.mixer = StreamMixer(weights, config, "model.hyper_connection_mixer")

    def forward(self, ops: Ops[T]) -> Outputs[T]:
        streams = ops.spread_streams(ops.embed(self.table), self.mixer.count)
        layers = [streams := layer(ops, streams) for layer in self.layers]
        final, _ = self.mixer(ops, streams)
        return Outputs(ops.linear(final, self.head), final, layers)
