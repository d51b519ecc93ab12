"""Gemma 4's text model: Gemma 3's layers, with shared KV, per-layer embeddings and experts."""

import math
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np

from rorqual.backends.blocks import read_finite
from rorqual.backends.ops import GELU, Attention, Ops, Outputs, RmsNorm, Routing, T
from rorqual.models.blocks import Branch, Embeddings, GatedMlp, read_experts, read_norm
from rorqual.models.config import Allowed, Index, TwoRopesConfig
from rorqual.models.decoder import SandwichLayer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import derived
from rorqual.models.rope import Count, Positive, build_rope

LayerNumber = Annotated[str, msgspec.Meta(pattern="^[0-9]{1,9}$")]


class Heads(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What one layer may set otherwise than the model."""

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Config(TwoRopesConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Allowed] = {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "hidden_act": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": (False, "vision"),
    }
    default_ropes: ClassVar[dict[str, dict[str, object]]] = {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    }

    vocab_size: Count = 262144
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 30
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    sliding_window: Count | None = 512
    final_logit_softcapping: Positive | None = None
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[LayerNumber, Heads] | None = None  # Newer, in place of the last two.
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Index = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Index = 262144
    hidden_size_per_layer_input: Index = 256
    enable_moe_block: bool = False
    num_experts: Index | None = None
    top_k_experts: Index | None = None
    moe_intermediate_size: Index | None = None
    use_bidirectional_attention: Literal["vision"] | bool | None = None
    pad_token_id: Index | None = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        older = Heads(self.global_head_dim, self.num_global_key_value_heads)
        for heads in (self.per_layer_config or {"": older}).values():
            size, count = heads.head_dim or 2, heads.num_key_value_heads or 1
            if size % 2 or size > 4096 or self.num_attention_heads % count:
                raise ValueError(
                    "global_head_dim, num_global_key_value_heads or per_layer_config: a head must "
                    "be even and at most 4096, and KV heads must divide num_attention_heads"
                )
        if self.first_sharing_layer < 1 or not all(map(self._can_share, (True, False))):
            raise ValueError("num_kv_shared_layers must leave a layer of each kind to keep its KV")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must be at least vocab_size")
        if (self.pad_token_id or 0) >= self.vocab_size:
            raise ValueError("pad_token_id must be below vocab_size")
        if self.enable_moe_block and not (self.moe_intermediate_size and self.top_k_experts):
            raise ValueError("enable_moe_block needs moe_intermediate_size and top_k_experts")
        if self.enable_moe_block and (self.top_k_experts or 0) > (self.num_experts or 0):
            raise ValueError("top_k_experts must not exceed num_experts")

    @property
    def first_sharing_layer(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    @property
    def images_see_ahead(self) -> bool:
        """Whether an image's tokens all see each other, in the layers with a window."""
        return self.use_bidirectional_attention == "vision"

    def _can_share(self, windowed: bool) -> bool:
        """Say if the layers of a kind that share KV have one to share it with."""
        first, end = self.first_sharing_layer, self.num_hidden_layers
        wanted = windowed in map(self.slides, range(first, end))
        return not wanted or windowed in map(self.slides, range(first))

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % 6 != 0

    def slides(self, layer: int) -> bool:
        """As in transformers, the last layer is global whatever layer_types says."""
        return layer < self.num_hidden_layers - 1 and super().slides(layer)

    def window(self, layer: int) -> int | None:
        if self.images_see_ahead and self.slides(layer):  # Even one that no context can fill.
            return self.sliding_window
        return super().window(layer)

    def heads_of(self, layer: int) -> tuple[int, int]:
        """Give the count of a layer's KV heads, and the size of its heads."""
        own = Heads()
        if self.per_layer_config is not None:
            own = {int(key): each for key, each in self.per_layer_config.items()}.get(layer, own)
        elif not self.slides(layer):
            count = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = Heads(self.global_head_dim, count)
        return own.num_key_value_heads or self.kv_heads, own.head_dim or self.head_size


class UnifiedConfig(Config, frozen=True, kw_only=True):
    max_position_embeddings: Count = 262144
    sliding_window: Count | None = 1024
    hidden_size_per_layer_input: Index = 0
    use_bidirectional_attention: Literal["vision"] | bool | None = "vision"


class CachingAttention:
    """GQA with norms on queries, keys and values. A global layer's keys may be its values too."""

    def __init__(self, weights: Checkpoint, config: Config, index: int) -> None:
        name, hidden = f"{config.layer_name(index)}.self_attn", config.hidden_size
        heads, (kv_heads, size) = config.num_attention_heads, config.heads_of(index)
        parts = {"q_proj": heads, "k_proj": kv_heads}
        if config.slides(index) or not config.attention_k_eq_v:
            parts["v_proj"] = kv_heads
        outputs = {f"{name}.{part}": count * size for part, count in parts.items()}
        self.qkv = weights.linear(hidden, outputs, bias=config.qkv_bias)
        self.out = weights.linear(heads * size, {f"{name}.o_proj": hidden}, bias=config.out_bias)
        self.attention = Attention(
            heads,
            kv_heads,
            size,
            scale=1.0,
            rope=build_rope(config.rope_of(index), size, config.max_position_embeddings),
            window=config.window(index),
            query_norm=read_norm(weights, config, f"{name}.q_norm", size),
            key_norm=read_norm(weights, config, f"{name}.k_norm", size),
            value_epsilon=config.rms_norm_eps,
        )

    def __call__(self, ops: Ops[T], x: T, residual: T | None = None) -> T:
        mixed = ops.attend(ops.linear(x, self.qkv), self.attention)
        return ops.linear(mixed, self.out, residual=residual)


class SharingAttention:
    """Attention over an earlier layer's KV. It caches nothing, so a prompt's tokens can skip it."""

    def __init__(self, weights: Checkpoint, config: Config, index: int, source: Attention) -> None:
        name, hidden = f"{config.layer_name(index)}.self_attn", config.hidden_size
        self.attention, width = source, source.heads * source.head_dim
        self.queries = weights.linear(hidden, {f"{name}.q_proj": width}, bias=config.qkv_bias)
        self.norm = read_norm(weights, config, f"{name}.q_norm", source.head_dim)
        self.out = weights.linear(width, {f"{name}.o_proj": hidden}, bias=config.out_bias)
        weights.ignore(*(f"{name}.{module}" for module in ("k_proj", "v_proj", "k_norm")))

    def __call__(self, ops: Ops[T], x: T, residual: T | None = None) -> T:
        mixed = ops.attend_cached(ops.linear(x, self.queries), self.attention, self.norm)
        return ops.linear(mixed, self.out, residual=residual)


class Layer(SandwichLayer):
    def __init__(self, weights: Checkpoint, config: Config, index: int, attention: Branch) -> None:
        name, inner = config.layer_name(index), config.intermediate_size
        if config.use_double_wide_mlp and index >= config.first_sharing_layer:
            inner *= 2
        mlp = GatedMlp(weights, f"{name}.mlp", config.hidden_size, inner, activation=GELU)
        super().__init__(weights, config, index, attention, mlp)
        self.scalar = weights.tensor(f"{name}.layer_scalar", 1)  # Of all that it hands on.


class MoeLayer(Layer):
    """A layer with routed experts beside its MLP, where each of the two has its own norms."""

    def __init__(self, weights: Checkpoint, config: Config, index: int, attention: Branch) -> None:
        super().__init__(weights, config, index, attention)
        name, hidden, count = config.layer_name(index), config.hidden_size, config.num_experts or 0
        gain = weights.tensor(f"{name}.router.scale", hidden)
        gain = derived(gain, (hidden,), lambda each: each.astype(np.float64) / math.sqrt(hidden))
        self.router_norm = RmsNorm(gain, config.rms_norm_eps)
        routing = Routing(scales=weights.tensor(f"{name}.router.per_expert_scale", count))
        shape = (count, hidden, config.moe_intermediate_size or 0, config.top_k_experts or 0)
        usual = weights.renamed({".gate.": ".router.proj."})
        self.experts = read_experts(usual, name, *shape, routing, GELU)
        self.after_dense, self.before_experts, self.after_experts = (
            read_norm(weights, config, f"{name}.{when}_feedforward_layernorm_{branch}")
            for when, branch in (("post", 1), ("pre", 2), ("post", 2))
        )

    def feed_forward(self, ops: Ops[T], x: T) -> T:
        dense = ops.rms_norm(super().feed_forward(ops, x), *self.after_dense)
        normed = ops.rms_norm(x, *self.before_experts)
        mixed = ops.mix_experts(normed, self.experts, routed_by=ops.rms_norm(x, *self.router_norm))
        return ops.rms_norm(mixed, *self.after_experts, residual=dense)


class PerLayerEmbeddings:
    """A small embedding of each token for each layer, which the layer gates and adds."""

    def __init__(self, weights: Checkpoint, config: Config) -> None:
        hidden, self.size = config.hidden_size, config.hidden_size_per_layer_input
        width, tokens = config.num_hidden_layers * self.size, config.vocab_size_per_layer_input
        self.table = weights.linear(width, {"model.embed_tokens_per_layer": tokens})
        self.projection = weights.linear(hidden, {"model.per_layer_model_projection": width})
        self.norm = read_norm(weights, config, "model.per_layer_projection_norm", self.size)
        self.layers = [
            (
                weights.linear(hidden, {f"{name}.per_layer_input_gate": self.size}),
                weights.linear(self.size, {f"{name}.per_layer_projection": hidden}),
                read_norm(weights, config, f"{name}.post_per_layer_input_norm"),
            )
            for name in map(config.layer_name, range(config.num_hidden_layers))
        ]

    def embed(self, ops: Ops[T], x: T) -> T:
        """Give all the layers' embeddings side by side, from the token and its main embedding."""
        projected = ops.linear(x, self.projection, scale=1 / math.sqrt(self.projection.inputs))
        normed = ops.group_norm(projected, self.size, *self.norm)
        return ops.add(normed, ops.embed(self.table, math.sqrt(self.size)), scale=math.sqrt(0.5))

    def add(self, ops: Ops[T], x: T, embeddings: T, layer: int) -> T:
        gate, widen, norm = self.layers[layer]
        own = ops.columns(embeddings, layer * self.size, self.size)
        gated = ops.gate(own, ops.linear(x, gate), "GELU")
        return ops.rms_norm(ops.linear(gated, widen), *norm, residual=x)


class Gemma4:
    config_type = Config

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, weights = self.config_type.read(checkpoint), checkpoint.text_weights()
        self.vocab_size, self.max_context = config.vocab_size, config.max_context
        self.vocabulary, self.cap = Embeddings(weights, config), config.final_logit_softcapping
        self.layers: list[Layer] = []
        latest: dict[bool, Attention] = {}  # The last windowed layer's cache, and global one's.
        layer_type = MoeLayer if config.enable_moe_block else Layer
        for index in range(config.num_hidden_layers):
            attention: Branch
            if index < config.first_sharing_layer:
                attention = caching = CachingAttention(weights, config, index)
                latest[config.slides(index)] = caching.attention
            else:
                attention = SharingAttention(weights, config, index, latest[config.slides(index)])
            self.layers.append(layer_type(weights, config, index, attention))
        has_own = config.hidden_size_per_layer_input > 0
        self.per_layer = PerLayerEmbeddings(weights, config) if has_own else None

    def embed(self, ops: Ops[T]) -> T:
        return ops.embed(table := self.vocabulary.table, math.sqrt(table.inputs))

    def forward(self, ops: Ops[T]) -> Outputs[T]:
        x, layers = self.embed(ops), []
        embeddings = self.per_layer.embed(ops, x) if self.per_layer else x
        for index, layer in enumerate(self.layers):
            x = layer(ops, x)
            if self.per_layer:
                x = self.per_layer.add(ops, x, embeddings, index)
            layers.append(x := ops.add(x, scale=float(read_finite(layer.scalar)[0])))
        outputs = self.vocabulary.outputs(ops, layers)
        if not self.cap:
            return outputs
        return replace(outputs, logits=ops.soft_cap(outputs.logits, self.cap))


class Gemma4Unified(Gemma4):
    config_type = UnifiedConfig
