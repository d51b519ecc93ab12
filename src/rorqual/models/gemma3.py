"""Gemma 3's text model: five windowed layers to each global one, and norms around each branch."""

import math
from typing import Any, ClassVar

import msgspec

from rorqual.backends.ops import GELU, Ops, T
from rorqual.models.blocks import SelfAttention, read_mlp, read_norm
from rorqual.models.config import Allowed, WindowedConfig
from rorqual.models.decoder import Decoder
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.rope import Count, Positive, RopeConfig, Theta


class Config(WindowedConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Allowed] = dict.fromkeys(
        ("hidden_activation", "hidden_act"), ("gelu_pytorch_tanh",)
    )
    gains_omit_one = True

    vocab_size: Count = 262208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Count = 6
    rope_theta: Positive = 1e6
    rope_local_base_freq: Theta = 1e4
    sliding_attention: RopeConfig | None = None  # From among the rope_parameters.

    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Read RoPE's parameters, which transformers 5 writes for each kind of layer."""
        ropes = config.get("rope_parameters") or {}
        if not isinstance(ropes, dict) or ropes.keys() - cls.layer_kinds:
            raise ValueError("rope_parameters must have an entry for each of the layer_types")
        full, scaling = ropes.get("full_attention"), config.get("rope_scaling")
        if isinstance(full, dict) and isinstance(scaling, dict):
            scaling = full | scaling
        sliding = ropes.get("sliding_attention")
        return config | {
            "rope_parameters": full,
            "rope_scaling": scaling,
            "sliding_attention": sliding,
        }

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rope_of(self, layer: int) -> RopeConfig:
        if not self.slides(layer):
            return self.rope
        rope = self.sliding_attention or RopeConfig()
        return msgspec.structs.replace(
            rope, rope_theta=rope.rope_theta or self.rope_local_base_freq
        )


class Layer:
    def __init__(self, weights: Checkpoint, config: Config, index: int) -> None:
        scale = 1 / math.sqrt(config.query_pre_attn_scalar)
        self.attention = SelfAttention(weights, config, index, scale=scale, head_norms=True)
        self.mlp = read_mlp(weights, config, index, activation=GELU)
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            read_norm(weights, config, f"{config.layer_name(index)}.{place}_layernorm")
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def __call__(self, ops: Ops[T], x: T) -> T:
        mixed = self.attention(ops, ops.rms_norm(x, *self.before_attention))
        x = ops.rms_norm(mixed, *self.after_attention, residual=x)
        mapped = self.mlp(ops, ops.rms_norm(x, *self.before_mlp))
        return ops.rms_norm(mapped, *self.after_mlp, residual=x)


class Gemma3(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, config := Config.read(checkpoint), Layer)
        self.embedding_scale = math.sqrt(config.hidden_size)
