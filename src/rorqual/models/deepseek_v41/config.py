"""The settings of DeepSeek-V4.1. Its config.json nests the language model's in `text_config`."""

from typing import Annotated, Any, ClassVar

import msgspec

from rorqual.backends.ops import Rope
from rorqual.backends.step import LOOKBACK
from rorqual.models.config import Allowed, DecoderConfig, Epsilon, Index
from rorqual.models.loaders.tensors import TILE
from rorqual.models.rope import Count, Positive, RopeConfig, Theta, build_rope


class Config(DecoderConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Allowed] = {
        "attention_bias": (False,),
        "num_key_value_heads": (1,),
        "scoring_func": ("sqrtsoftplus",),
        "topk_method": ("noaux_tc",),
        "n_shared_experts": (1,),
        "n_group": (1,),
        "tie_word_embeddings": (False,),
    }

    rms_norm_eps: Epsilon = 1e-20
    num_key_value_heads: Count | None = 1
    head_dim: Count | None = 512
    qk_rope_head_dim: Count
    q_lora_rank: Count
    o_lora_rank: Count
    o_groups: Count
    sliding_window: Count
    compress_rope_theta: Theta
    compress_ratios: list[Annotated[int, msgspec.Meta(ge=0, le=2)]]
    kv_source_layer_ids: list[Index]
    index_source_layer_ids: list[Index]
    index_n_heads: Count
    index_head_dim: Annotated[int, msgspec.Meta(ge=1, le=512)]
    index_topk: Count
    candidate_source_layer_id: int | None = None
    candidate_topk_blocks: Index = 0
    candidate_block_size: Index = 0
    n_routed_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Count
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0
    swiglu_limit: Annotated[float, msgspec.Meta(ge=0)] = 0
    hc_mult: Annotated[int, msgspec.Meta(ge=1, le=8)]
    hc_sinkhorn_iters: Count
    hc_eps: Epsilon
    engram_layer_ids: tuple[Index, ...] = ()
    engram_num_embeddings: tuple[Count, ...] = ()
    engram_max_ngram_size: Annotated[int, msgspec.Meta(ge=1, le=LOOKBACK + 1)] = 1
    engram_vocab_size: Index = 0
    engram_n_heads: Index = 0
    engram_head_dim: Index = 0
    engram_pad_token_id: Index = 0
    engram_compressed_vocab_size: Index = 0
    num_nextn_predict_layers: Index = 0
    dspark_block_size: Annotated[int, msgspec.Meta(ge=0, le=64)] = 0
    dspark_noise_token_id: Index = 0
    dspark_target_layer_ids: tuple[Count, ...] = ()
    dspark_markov_rank: Index = 0
    dspark_n_routed_experts: Index = 0
    dspark_num_experts_per_tok: Index = 0

    @staticmethod
    def flatten(config: dict[str, Any]) -> dict[str, Any]:
        text = config.get("text_config")
        return config | text if isinstance(text, dict) else config

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("hidden_size", "head_dim", "index_head_dim", "o_lora_rank", "engram_head_dim"):
            if getattr(self, name) % TILE:
                raise ValueError(f"{name} must be a multiple of {TILE}")
        if self.qk_rope_head_dim % 2 or self.qk_rope_head_dim > min(
            self.head_size, self.index_head_dim
        ):
            raise ValueError(
                "qk_rope_head_dim must be even, and within head_dim and index_head_dim"
            )
        if self.num_attention_heads % self.o_groups:
            raise ValueError("o_groups must divide num_attention_heads")
        if self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError("num_experts_per_tok must not exceed n_routed_experts")
        self._check_sources()
        self._check_engram()
        self._check_drafter()

    @property
    def decoder_from(self) -> int:
        """The last layer that writes a compressed cache. From there, prompts may be cut short."""
        return max(self.kv_source_layer_ids, default=0)

    @property
    def pool_source(self) -> int | None:
        source = self.candidate_source_layer_id
        return source if source is not None and source >= 0 else None

    @property
    def has_drafter(self) -> bool:
        return bool(self.num_nextn_predict_layers and self.dspark_block_size)

    def rope_for(self, ratio: int) -> Rope:
        """Build a layer's RoPE. Only those with compressed KV take YaRN, without its amplitude."""
        theta = self.compress_rope_theta if ratio else self.rope.rope_theta
        rope = msgspec.structs.replace(self.rope if ratio else RopeConfig(), rope_theta=theta)
        return Rope(
            build_rope(rope, self.qk_rope_head_dim, self.max_position_embeddings).frequencies
        )

    def _check_sources(self) -> None:
        layers, ratios = range(self.num_hidden_layers), self.compress_ratios
        if len(ratios) < len(layers) or any(ratios[len(layers) :]):
            raise ValueError("compress_ratios must have one for each layer, and then only zeros")
        sources, indexers = set(self.kv_source_layer_ids), set(self.index_source_layer_ids)
        if not sources <= indexers <= {layer for layer in layers if ratios[layer]}:
            raise ValueError(
                "index_source_layer_ids must be layers with a ratio, and hold kv_source_layer_ids"
            )
        cached = 0
        for layer in layers:
            cached = ratios[layer] if layer in sources else cached
            if ratios[layer] not in (0, cached):
                raise ValueError(f"kv_source_layer_ids has no cache of layer {layer}'s ratio")
        if (source := self.pool_source) is not None:
            if source not in indexers or source < self.decoder_from:
                raise ValueError("candidate_source_layer_id must be an indexer of the last cache")
            if not (self.candidate_topk_blocks and self.candidate_block_size):
                raise ValueError("candidate_topk_blocks and candidate_block_size must be above 0")

    def _check_engram(self) -> None:
        if not (layers := self.engram_layer_ids):
            return
        if len(layers) != len(self.engram_num_embeddings) or max(layers) >= self.num_hidden_layers:
            raise ValueError("engram_layer_ids must be layers, one for each engram_num_embeddings")
        sizes = (self.engram_max_ngram_size - 1, self.engram_n_heads, self.engram_head_dim)
        if not all((*sizes, self.engram_compressed_vocab_size)):
            raise ValueError("engram_layer_ids needs the other engram settings, each above 0")
        if self.engram_pad_token_id >= self.vocab_size:
            raise ValueError("engram_pad_token_id must be below vocab_size")

    def _check_drafter(self) -> None:
        if not self.has_drafter:
            return
        if not 0 < max(self.dspark_target_layer_ids, default=0) < self.num_hidden_layers:
            raise ValueError("dspark_target_layer_ids must name layers")
        if not 0 < self.dspark_num_experts_per_tok <= self.dspark_n_routed_experts:
            raise ValueError("dspark_num_experts_per_tok must be from 1 to dspark_n_routed_experts")
        if self.dspark_noise_token_id >= self.vocab_size or not self.dspark_markov_rank:
            raise ValueError(
                "dspark_noise_token_id must be a token, and dspark_markov_rank above 0"
            )
