"""The settings that decoder families share, as transformers 4 and 5 write them."""

from typing import Annotated, Any, Self

import msgspec

from rorqual.errors import StartupError
from rorqual.models.checkpoint import Checkpoint
from rorqual.models.rope import Count, Positive, RopeConfig

# Settings that change what a model computes, with the only values that we implement.
# A family that implements one declares it as a field.
FIXED: dict[str, tuple[object, ...]] = {
    "quantization_config": (),
    "quantization": (),
    "compression_config": (),
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "sliding_window": (),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "per_layer_config": ({},),
    "pruned_heads": ({},),
    "mlp_bias": (False,),
}


class DecoderConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The names and defaults are those of transformers."""

    architectures: list[str] | None = None
    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    original_max_position_embeddings: Count | None = None
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=1e-30, le=1)] = 1e-6
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    layer_types: list[str] | None = None
    rope_theta: Positive = 10000.0
    rope_scaling: RopeConfig | None = None  # transformers 4
    rope_parameters: RopeConfig | None = None  # transformers 5

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        try:
            _refuse_unimplemented(checkpoint.config, cls.__struct_fields__)
            return msgspec.convert(checkpoint.config, cls)
        except (msgspec.ValidationError, ValueError) as error:
            fault = " ".join(str(error).replace("`$.", "`").split())
            raise StartupError(
                f"{checkpoint.name}: {checkpoint.config_name}: {fault:.300}"
            ) from None

    def __post_init__(self) -> None:
        if self.architectures and not any(a.endswith("ForCausalLM") for a in self.architectures):
            raise ValueError(f"architectures {self.architectures} has no causal language model")
        if kinds := set(self.layer_types or ()) - {"full_attention"}:
            raise ValueError(f"layer_types {sorted(kinds)} is not supported")
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim is None and self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        if self.head_size % 2 or self.head_size > 4096:
            raise ValueError(f"head_dim must be even and at most 4096, not {self.head_size}")
        if len(self.rope.divisors) not in (0, self.head_size // 2):
            raise ValueError("divisors must hold one number for each pair of a head's channels")
        if self.rope_theta <= 1:
            raise ValueError(f"rope_theta must be above 1, not {self.rope_theta}")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> RopeConfig:
        """With the values that older configs keep at the top level filled in."""
        given = (self.rope_scaling, self.rope_parameters)
        rope = next((rope for rope in given if rope and rope != RopeConfig()), RopeConfig())
        return msgspec.structs.replace(
            rope,
            rope_theta=rope.rope_theta or self.rope_theta,
            original_max_position_embeddings=self.original_max_position_embeddings
            or rope.original_max_position_embeddings,
        )


def _refuse_unimplemented(config: dict[str, Any], implemented: tuple[str, ...]) -> None:
    for name, allowed in FIXED.items():
        value = config.get(name)
        if name == "sliding_window" and config.get("use_sliding_window") is False:
            continue
        if value is not None and value not in allowed and name not in implemented:
            advice = "; use an unquantised checkpoint" if name.startswith(("quant", "comp")) else ""
            raise ValueError(f"{name} = {value!r:.60} is not supported{advice}")
