"""DeepSeek-V4.1's attention: a window in every layer, and in most the best of a compressed KV."""

import math
from dataclasses import dataclass
from typing import Generic

from rorqual.backends.ops import Matrix, Ops, T
from rorqual.backends.sparse import CompressedKv, CompressorState, Pool, SparseAttention
from rorqual.models.blocks import read_norm
from rorqual.models.deepseek_v41.config import Config
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import unflattened


@dataclass
class Shared(Generic[T]):
    """What the layers so far have left for those above them, in one forward pass."""

    entries: CompressedKv | None = None
    chosen: tuple[CompressedKv, T] | None = None
    pool: T | None = None


class Compressor:
    def __init__(self, weights: Checkpoint, config: Config, name: str, ratio: int) -> None:
        dim, index_dim = config.head_size, config.index_head_dim
        parts = ("wkv", "wgate")[:ratio]
        self.kv = weights.linear(config.hidden_size, {f"{name}.compressor.{p}": dim for p in parts})
        self.pairs = CompressorState(dim) if ratio == 2 else None
        self.norm = read_norm(weights, config, f"{name}.compressor.norm", dim)
        self.key = weights.linear(dim, {f"{name}.indexer.wk": index_dim})
        self.key_norm = read_norm(weights, config, f"{name}.indexer.k_norm", index_dim)
        self.entries = CompressedKv(ratio, dim, index_dim, config.rope_for(ratio))

    def __call__(self, ops: Ops[T], x: T, shared: Shared[T]) -> None:
        x = ops.linear(x, self.kv)
        x = ops.rms_norm(ops.compress(x, self.pairs) if self.pairs else x, *self.norm)
        ops.cache_entries(x, ops.rms_norm(ops.linear(x, self.key), *self.key_norm), self.entries)
        shared.entries = self.entries


class Indexer:
    """Selects entries of the compressed KV. Its scores omit a constant, which changes no rank."""

    def __init__(self, weights: Checkpoint, config: Config, name: str, layer: int) -> None:
        heads, self.count = config.index_n_heads, config.index_topk
        queries = {f"{name}.indexer.wq_b": heads * config.index_head_dim}
        self.queries = weights.linear(config.q_lora_rank, queries)
        self.weights = weights.linear(config.hidden_size, {f"{name}.indexer.weights_proj": heads})
        pools = config.pool_source is not None and layer >= config.pool_source
        self.pool = (
            Pool(config.candidate_topk_blocks, config.candidate_block_size) if pools else None
        )

    def __call__(self, ops: Ops[T], x: T, narrow: T, shared: Shared[T]) -> None:
        assert shared.entries
        asked = (ops.linear(narrow, self.queries), ops.linear(x, self.weights), shared.entries)
        selection, pool = ops.select(*asked, self.count, self.pool, shared.pool)
        shared.chosen = shared.entries, selection
        if self.pool and shared.pool is None:
            shared.pool = pool


class Attention:
    def __init__(self, weights: Checkpoint, config: Config, name: str, layer: int) -> None:
        """The drafter's layers are numbered on from the model's."""
        hidden, heads, dim = config.hidden_size, config.num_attention_heads, config.head_size
        groups, rank = config.o_groups, config.o_lora_rank
        self.ratio = config.compress_ratios[layer] if layer < config.num_hidden_layers else 0
        self.narrow = weights.linear(hidden, {f"{name}.wq_a": config.q_lora_rank})
        self.narrow_norm = read_norm(weights, config, f"{name}.q_norm", config.q_lora_rank)
        self.queries = weights.linear(config.q_lora_rank, {f"{name}.wq_b": heads * dim})
        self.kv = weights.linear(hidden, {f"{name}.wkv": dim})
        self.kv_norm = read_norm(weights, config, f"{name}.kv_norm", dim)
        grouped = weights.tensor(f"{name}.wo_a.weight", groups * rank, heads * dim // groups)
        self.grouped = Matrix((unflattened(grouped, groups),))
        self.out = weights.linear(groups * rank, {f"{name}.wo_b": hidden})
        self.attention = SparseAttention(
            dim,
            scale=1 / math.sqrt(dim),
            rope=config.rope_for(self.ratio),
            sinks=weights.tensor(f"{name}.attn_sink", heads),
            window=config.sliding_window,
            in_decoder=layer >= config.decoder_from > 0,
        )
        writes, selects = (
            layer in config.kv_source_layer_ids,
            layer in config.index_source_layer_ids,
        )
        self.compressor = Compressor(weights, config, name, self.ratio) if writes else None
        self.indexer = Indexer(weights, config, name, layer) if selects else None

    def __call__(self, ops: Ops[T], x: T, shared: Shared[T]) -> T:
        narrow = ops.rms_norm(ops.linear(x, self.narrow), *self.narrow_norm)
        if self.compressor:
            self.compressor(ops, x, shared)
        if self.indexer:
            self.indexer(ops, x, narrow, shared)
        chosen = shared.chosen if self.ratio and shared.chosen else (None, None)
        queries = ops.linear(narrow, self.queries)
        mixed = ops.attend_sparse(queries, self.row(ops, x), self.attention, *chosen)
        return ops.linear(ops.linear(mixed, self.grouped), self.out)

    def row(self, ops: Ops[T], x: T) -> T:
        return ops.rms_norm(ops.linear(x, self.kv), *self.kv_norm)
