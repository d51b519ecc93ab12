"""The settings that decoder families share, as transformers 4 and 5 write them."""

from typing import Annotated, Any, ClassVar, Self

import msgspec

from rorqual.core.errors import StartupError
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.quantised.config import Quantisation
from rorqual.models.rope import Count, Fraction, PartialRopeConfig, Positive, RopeConfig, Theta

Index = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
Epsilon = Annotated[float, msgspec.Meta(ge=1e-30, le=1)]
Taps = Annotated[int, msgspec.Meta(ge=2, le=32)]  # Of a convolution.
StateSide = Annotated[int, msgspec.Meta(ge=1, le=1024)]  # Of a recurrent head's matrix.
Allowed = dict[str, tuple[object, ...]]

# How the architectures that write text end. A text model may keep its multimodal wrapper's name.
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration")
# Settings that change what a model computes, with the only values that we implement.
# A family that implements one declares it as a field.
FIXED: Allowed = {
    "quantization": (),
    "compression_config": (),
    "hidden_act": ("silu", "swish"),
    "swiglu_limit": (),
    "shared_expert_intermediate_size": (0,),
    "partial_rotary_factor": (1,),
    "use_mrope": (False,),
    "rope_interleave": (False,),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "sliding_window": (),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "use_bidirectional_attention": (False,),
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
    """A decoder's settings, with the names and defaults of transformers."""

    fixed: ClassVar[Allowed] = {}  # The family's own, beside FIXED.
    layer_kinds: ClassVar[set[str]] = {"full_attention"}
    gains_omit_one: ClassVar[bool] = False  # A norm multiplies by 1 + its weight.
    layers_name: ClassVar[str] = "model.layers"  # How the names of the layers' weights begin.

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
    rms_norm_eps: Epsilon = 1e-6
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    layer_types: list[str] | None = None
    rope_theta: Positive = 10000.0
    rope_scaling: RopeConfig | None = None  # transformers 4
    rope_parameters: RopeConfig | None = None  # transformers 5
    quantization_config: Any = None

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        try:
            others = {name: FIXED[name] for name in FIXED if name not in cls.__struct_fields__}
            _refuse_unimplemented(checkpoint.config, others | cls.fixed)
            return msgspec.convert(cls.arrange(checkpoint.config), cls)
        except (msgspec.ValidationError, ValueError) as error:
            fault = " ".join(str(error).replace("`$.", "`").split())
            raise StartupError(
                f"{checkpoint.name}: {checkpoint.config_name}: {fault:.300}"
            ) from None

    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Rename the settings that have several spellings to those of the fields."""
        return config

    def __post_init__(self) -> None:
        if self.quantization_config is not None:
            Quantisation.read(self.quantization_config)
        if self.architectures and not any(a.endswith(_GENERATORS) for a in self.architectures):
            raise ValueError(f"architectures {self.architectures} has no causal language model")
        if kinds := set(self.layer_types or ()) - self.layer_kinds:
            raise ValueError(f"layer_types {sorted(kinds)} is not supported")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry for each of num_hidden_layers")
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
    def rotary_size(self) -> int:
        """The channels of a head that RoPE takes."""
        return self.head_size

    @property
    def max_context(self) -> int:
        """The longest context.

        Qwen's instructions add YaRN to a config, and leave max_position_embeddings as it was.
        """
        rope, stated = self.rope, self.max_position_embeddings
        if rope.kind != "yarn" or not rope.factor:
            return stated
        stretched = int(rope.factor * (rope.original_max_position_embeddings or stated))
        return max(stated, min(stretched, 2**31 - 1))

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def out_bias(self) -> bool:
        return self.attention_bias

    def layer_name(self, layer: int) -> str:
        return f"{self.layers_name}.{layer}"

    def window(self, layer: int) -> int | None:
        return None

    def rope_of(self, layer: int) -> RopeConfig | None:
        return self.rope

    @property
    def rope(self) -> RopeConfig:
        """RoPE's settings, including those that older configs keep at the top level.

        A rope_scaling that was added to a newer config leaves its theta as it was.
        """
        given = (self.rope_scaling, self.rope_parameters)
        rope = next((rope for rope in given if rope and rope != type(rope)()), RopeConfig())
        theta = rope.rope_theta or (self.rope_parameters or rope).rope_theta
        return msgspec.structs.replace(
            rope,
            rope_theta=theta or self.rope_theta,
            original_max_position_embeddings=self.original_max_position_embeddings
            or rope.original_max_position_embeddings,
        )


class PartialRopeDecoderConfig(DecoderConfig, frozen=True, kw_only=True):
    """The settings of families whose RoPE takes only a head's first channels."""

    partial_rotary_factor: Fraction = 1.0
    rope_scaling: PartialRopeConfig | None = None
    rope_parameters: PartialRopeConfig | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rotary_size % 2 or not self.rotary_size:
            raise ValueError("partial_rotary_factor must give an even number of channels")

    @property
    def rotary_size(self) -> int:
        ropes = filter(None, (self.rope_scaling, self.rope_parameters))
        stated = next(filter(None, (each.partial_rotary_factor for each in ropes)), None)
        return int(self.head_size * (stated or self.partial_rotary_factor))


class WindowedConfig(DecoderConfig, frozen=True, kw_only=True):
    """The settings of families in which some layers, or all, have a sliding window."""

    layer_kinds = {"full_attention", "sliding_attention"}

    sliding_window: Count | None = 4096

    def __post_init__(self) -> None:
        super().__post_init__()
        if "sliding_attention" in (self.layer_types or ()) and not self.sliding_window:
            raise ValueError("layer_types has sliding_attention, but no sliding_window is in use")

    def slides_by_default(self, layer: int) -> bool:
        return True

    def slides(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        return self.slides_by_default(layer)

    def window(self, layer: int) -> int | None:
        """Give a layer's window, or None if no context can fill it, which spares snapshots."""
        size = self.sliding_window if self.slides(layer) else None
        return size if size and size < self.max_context else None


class TwoRopesConfig(WindowedConfig, frozen=True, kw_only=True):
    """The settings of families whose windowed layers have a RoPE of their own."""

    default_ropes: ClassVar[dict[str, dict[str, object]]] = {}

    rope_theta: Positive = 1e6
    rope_local_base_freq: Theta = 1e4
    sliding_attention: RopeConfig | None = None  # From among the rope_parameters.

    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Read RoPE's parameters, which transformers 5 writes for each kind of layer."""
        ropes = config.get("rope_parameters") or cls.default_ropes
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

    def rope_of(self, layer: int) -> RopeConfig:
        if not self.slides(layer):
            return self.rope
        rope = self.sliding_attention or RopeConfig()
        return msgspec.structs.replace(
            rope, rope_theta=rope.rope_theta or self.rope_local_base_freq
        )


def with_alias(config: dict[str, Any], name: str, alias: str) -> dict[str, Any]:
    if alias in config and config.get(name, config[alias]) != config[alias]:
        raise ValueError(f"{name} and {alias} are one setting, but differ")
    return config | ({name: config[alias]} if alias in config else {})


def _refuse_unimplemented(config: dict[str, Any], fixed: Allowed) -> None:
    for name, allowed in fixed.items():
        value = config.get(name)
        if name == "sliding_window" and config.get("use_sliding_window") is False:
            continue
        if value is not None and value not in allowed:
            advice = "; use an unquantised checkpoint" if name.startswith(("quant", "comp")) else ""
            raise ValueError(f"{name} = {value!r:.60} is not supported{advice}")
