"""LFM3: LFM2 with windows, a gate on each head of attention, and norms around each branch."""

from typing import Any, ClassVar

import msgspec

from rorqual.models.blocks import Branch, SelfAttention
from rorqual.models.config import Allowed, Epsilon, Taps, TwoRopesConfig, with_alias
from rorqual.models.decoder import Decoder, Layer, SandwichLayer
from rorqual.models.lfm2 import ShortConvolution, read_feed_forward
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.rope import Count

_NAMES = {
    "model.norm.": "model.embedding_norm.",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "post_operator_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffn_norm",
}


class Config(TwoRopesConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Allowed] = {"use_sandwich_norm": (True,)}
    layer_kinds: ClassVar[set[str]] = {"full_attention", "sliding_attention", "conv"}
    default_ropes: ClassVar[dict[str, dict[str, object]]] = {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5}
    }

    vocab_size: Count = 128000
    hidden_size: Count = 2048
    intermediate_size: Count = 7680
    num_hidden_layers: Count = 24
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 128
    max_position_embeddings: Count = 128000
    rms_norm_eps: Epsilon = msgspec.field(default=1e-5, name="norm_eps")
    tie_word_embeddings: bool = True
    sliding_window: Count | None = 256
    use_attention_gate: bool = True
    conv_taps: Taps = msgspec.field(default=7, name="conv_L_cache")
    conv_bias: bool = False

    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The published configs call their proportional RoPE the default one."""
        match config.get("rope_parameters"):
            case {"full_attention": {"rope_type": "default", "partial_rotary_factor": _} as full}:
                proportional = {"full_attention": full | {"rope_type": "proportional"}}
                config = config | {"rope_parameters": config["rope_parameters"] | proportional}
        return with_alias(super().arrange(config), "norm_eps", "rms_norm_eps")

    def slides_by_default(self, layer: int) -> bool:
        return layer > 0 and layer % 4 == 0

    def attends(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] != "conv"
        return layer > 0 and layer % 2 == 0


def read_mixer(weights: Checkpoint, config: Config, index: int) -> Branch:
    name, hidden = config.layer_name(index), config.hidden_size
    if not config.attends(index):
        return ShortConvolution(weights, name, hidden, config.conv_taps, config.conv_bias)
    attention = SelfAttention(weights, config, index, head_norms=True)
    if config.use_attention_gate:
        newer = f"{name}.self_attn.g_proj"
        gate = newer if weights.find(f"{newer}.weight") else f"{name}.self_attn.gate_proj"
        attention.gates = weights.linear(hidden, {gate: config.num_attention_heads})
    return attention


def read_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    widths = (config.hidden_size, config.intermediate_size)
    mlp = read_feed_forward(weights, config.layer_name(index), *widths)
    return SandwichLayer(weights, config, index, read_mixer(weights, config, index), mlp)


class Lfm3(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.renamed(_NAMES), Config.read(checkpoint), read_layer)
