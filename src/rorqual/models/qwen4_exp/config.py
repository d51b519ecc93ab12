"""The settings of Qwen3.8-Flash-Next."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from rorqual.backends.step import LOOKBACK
from rorqual.core.errors import StartupError
from rorqual.models.config import Allowed, Index, StateSide
from rorqual.models.qwen3_5 import MoeConfig
from rorqual.models.rope import Count, Fraction

_SPARSE = ("indexed_attention", "qwen_sparse_attention")


class Config(MoeConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Allowed] = {"attn_output_gate": (True,), "indexer_kv_heads": (1,)}

    num_experts: Count = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    partial_rotary_factor: Fraction = 1.0
    output_gate_type: Literal["sigmoid", "silu"] | None = None
    hc_count: Annotated[int, msgspec.Meta(ge=2, le=8)] = 4
    hc_lowrank: Count = 320
    indexer_n_heads: Count | None = None
    indexer_head_dim: StateSide | None = None
    indexer_budget: Count | None = None
    indexer_compress_ratio: Literal[2, 4, 8, 16, 32] | None = None
    ple_layer_ids: list[Count] | None = None  # They count from one.
    ple_embed_dim: Count | None = None
    ple_conv_kernel_size: Count = 4
    ngram_size: Annotated[int, msgspec.Meta(ge=2, le=LOOKBACK + 1)] = 3
    heads_per_ngram: Annotated[int, msgspec.Meta(ge=1, le=64)] = 8
    ngram_vocab_size_base: Count = 20_000_000
    make_ngram_vocab_size_divisible_by: Count = 128
    split_ngram_parts: Count = 512
    seed: int = 1234
    # GGUF states the hashes' constants, in place of the seed and the base that they come from.
    layer_multipliers: tuple[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)], ...] = ()
    ngram_heads_vocab_sizes: tuple[Count, ...] = ()
    eos_token_id: Index | list[Index] | None = None

    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        if isinstance(kinds := config.get("layer_types"), list):
            usual = ["full_attention" if kind in _SPARSE else kind for kind in kinds]
            return config | {"layer_types": usual}
        return config

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_size % 32:
            raise ValueError("hidden_size must be a multiple of 32")
        budget, size = self.indexer_budget, self.indexer_compress_ratio
        if budget and size and budget % size:
            raise ValueError("indexer_budget must be a multiple of indexer_compress_ratio")
        if self.rotary_size > (self.indexer_head_dim or self.rotary_size):
            raise ValueError("indexer_head_dim must hold all the channels that RoPE takes")
        if self.ple_layer_ids:
            if max(self.ple_layer_ids) > self.num_hidden_layers:
                raise ValueError("ple_layer_ids must not exceed num_hidden_layers")
            if (self.ple_embed_dim or self.hidden_size) % self.ngram_heads:
                raise ValueError("ple_embed_dim must be a multiple of the n-grams' heads")
            if not 1 <= (self.ple_conv_kernel_size - 1) * self.ngram_size < 32:
                raise ValueError("ple_conv_kernel_size must reach from 1 to 31 tokens back")
            if len(self.layer_multipliers) not in (0, self.ngram_size):
                raise ValueError("layer_multipliers must hold ngram_size numbers")
            if len(self.ngram_heads_vocab_sizes) not in (0, self.ngram_heads):
                raise ValueError("ngram_heads_vocab_sizes must hold a number for each head")
            if self.eos_token_id in (None, []):
                raise ValueError("ple_layer_ids needs an eos_token_id")

    @property
    def indexer(self) -> tuple[int, int, int, int]:
        """The indexer's heads and their size, and its budget and blocks in tokens."""
        heads, dim = self.indexer_n_heads, self.indexer_head_dim
        budget, size = self.indexer_budget, self.indexer_compress_ratio
        if not (heads and dim and budget and size):
            names = "indexer_n_heads, indexer_head_dim, indexer_budget and indexer_compress_ratio"
            raise StartupError(f"the config must give {names}")
        return heads, dim, budget, size

    @property
    def ngram_heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram
