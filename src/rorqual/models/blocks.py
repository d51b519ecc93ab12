"""The parts that decoder families share, under the names that transformers gives their weights."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rorqual.backends.ops import (
    SILU,
    Activation,
    Attention,
    Experts,
    Matrix,
    Ops,
    Outputs,
    RmsNorm,
    Routing,
    T,
    Tensor,
)
from rorqual.backends.recurrent import Convolution
from rorqual.core.errors import StartupError
from rorqual.models.config import DecoderConfig
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import (
    concatenated,
    derived,
    have_equal_values,
    split_outputs,
    stacked,
)
from rorqual.models.rope import build_rope

_TABLE = "model.embed_tokens"
_MLP = ("gate_proj", "up_proj", "down_proj")


class Branch(Protocol):
    """Attention, a recurrent layer or an MLP, whose result is added to `residual`."""

    def __call__(self, ops: Ops[T], x: T, residual: T | None = None) -> T: ...


def read_norm(
    weights: Checkpoint, config: DecoderConfig, name: str, width: int | None = None
) -> RmsNorm:
    gain = weights.tensor(f"{name}.weight", width or config.hidden_size)
    if config.gains_omit_one:
        gain = derived(gain, gain.shape, lambda stored: stored.astype(np.float64) + 1)
    return RmsNorm(gain, config.rms_norm_eps)


def read_vocabulary(weights: Checkpoint, config: DecoderConfig) -> tuple[Matrix, Matrix]:
    """Read the embedding table, and the output head that may be tied to it."""

    def read(name: str) -> Matrix:
        return weights.linear(config.hidden_size, {name: config.vocab_size})

    if not config.tie_word_embeddings:
        return read(_TABLE), read("lm_head")
    # As in transformers, a tie is broken by two tensors that differ, and either may be absent.
    head = None
    with suppress(StartupError):  # An index may name the one that was never written.
        head = read("lm_head")
    table = head if head and not weights.find(f"{_TABLE}.weight") else read(_TABLE)
    return table, head if head and _differ(weights, head, table) else table


class Embeddings:
    """A decoder's two ends: the embedding table, and the last norm and the output head."""

    def __init__(self, weights: Checkpoint, config: DecoderConfig) -> None:
        self.table, self.head = read_vocabulary(weights, config)
        self.norm = read_norm(weights, config, "model.norm")

    def outputs(self, ops: Ops[T], layers: Sequence[T], scale: float = 1.0) -> Outputs[T]:
        final = ops.rms_norm(layers[-1], *self.norm)
        return Outputs(ops.linear(final, self.head, scale=scale), final, layers)


def _differ(weights: Checkpoint, head: Matrix, table: Matrix) -> bool:
    if head is table:
        return False
    weights.fetch()
    return not have_equal_values(head.parts[0], table.parts[0])


class SelfAttention:
    """Grouped-query attention (GQA), with the window and RoPE that the config gives a layer."""

    def __init__(
        self,
        weights: Checkpoint,
        config: DecoderConfig,
        index: int,
        *,
        scale: float | None = None,
        head_norms: bool = False,
        sinks: bool = False,
        gated: bool = False,
    ) -> None:
        """If it is `gated`, each head's query is followed by a gate for its result."""
        name, hidden = f"{config.layer_name(index)}.self_attn", config.hidden_size
        heads, kv_heads, head_dim = config.num_attention_heads, config.kv_heads, config.head_size
        parts = {"q_proj": 2 * heads if gated else heads, "k_proj": kv_heads, "v_proj": kv_heads}
        outputs = {f"{name}.{part}": count * head_dim for part, count in parts.items()}
        self.qkv = weights.linear(hidden, outputs, bias=config.qkv_bias)
        self.gates: Matrix | None = None  # For the result: one for each head, or each channel.
        if gated:
            self.qkv, self.gates = _split_off_gates(self.qkv, heads, head_dim)
        self.out = weights.linear(
            heads * head_dim, {f"{name}.o_proj": hidden}, bias=config.out_bias
        )

        def norm(module: str) -> RmsNorm | None:
            return read_norm(weights, config, f"{name}.{module}", head_dim) if head_norms else None

        rope, context = config.rope_of(index), config.max_position_embeddings
        self.attention = Attention(
            heads,
            kv_heads,
            head_dim,
            scale=scale or 1 / math.sqrt(head_dim),  # Unlike `pow`, `sqrt` is exactly rounded.
            rope=build_rope(rope, config.rotary_size, context) if rope else None,
            window=config.window(index),
            query_norm=norm("q_norm"),
            key_norm=norm("k_norm"),
            sinks=weights.tensor(f"{name}.sinks", heads) if sinks else None,
        )

    def __call__(self, ops: Ops[T], x: T, residual: T | None = None, scale: float = 1.0) -> T:
        mixed = ops.attend(ops.linear(x, self.qkv), self.attention)
        return self.project(ops, x, mixed, residual, scale)

    def project(self, ops: Ops[T], x: T, mixed: T, residual: T | None, scale: float = 1.0) -> T:
        """Gate the heads' results, and map them to the residual stream."""
        if self.gates:
            mixed = ops.gate(mixed, ops.linear(x, self.gates), "SIGMOID")
        return ops.linear(mixed, self.out, scale=scale, residual=residual)

    def cache(self, ops: Ops[T], x: T) -> None:
        """Cache the keys and values of tokens that have no queries."""
        ops.cache(ops.linear(x, Matrix(self.qkv.parts[1:], self.qkv.biases[1:])), self.attention)


def _split_off_gates(qkv: Matrix, heads: int, head_dim: int) -> tuple[Matrix, Matrix]:
    queries, gates = split_outputs(Matrix(qkv.parts[:1], qkv.biases[:1]), [head_dim] * 2, heads)
    return concatenated(queries, Matrix(qkv.parts[1:], qkv.biases[1:])), gates


def read_convolution(
    weights: Checkpoint, name: str, channels: int, taps: int, *, bias: bool, silu: bool
) -> Convolution:
    kernel = weights.tensor(f"{name}.weight", channels, 1, taps)
    weight = derived(kernel, (channels, taps), lambda array: array[:, 0])
    return Convolution(weight, weights.tensor(f"{name}.bias", channels) if bias else None, silu)


class GatedMlp:
    def __init__(
        self,
        weights: Checkpoint,
        name: str,
        hidden: int,
        inner: int,
        *,
        bias: bool = False,
        activation: Activation = SILU,
        modules: Sequence[str] = _MLP,
    ) -> None:
        """`modules` names the gate, up and down maps, of which the first two may be one."""
        *gate_up, down = (f"{name}.{module}" for module in modules)
        outputs = dict.fromkeys(gate_up, 2 * inner // len(gate_up))
        self.gate_up = weights.linear(hidden, outputs, bias=bias)
        self.down = weights.linear(inner, {down: hidden}, bias=bias)
        self.activation = activation

    def __call__(self, ops: Ops[T], x: T, residual: T | None = None, scale: float = 1.0) -> T:
        gated = ops.swiglu(x, self.gate_up, self.activation)
        return ops.linear(gated, self.down, scale=scale, residual=residual)


def read_mlp(
    weights: Checkpoint,
    config: DecoderConfig,
    index: int,
    *,
    bias: bool = False,
    activation: Activation = SILU,
) -> GatedMlp:
    """Read a dense layer's MLP."""
    name, widths = f"{config.layer_name(index)}.mlp", (config.hidden_size, config.intermediate_size)
    return GatedMlp(weights, name, *widths, bias=bias, activation=activation)


def read_experts(
    weights: Checkpoint,
    name: str,
    count: int,
    hidden: int,
    inner: int,
    top_k: int,
    routing: Routing,
    activation: Activation = SILU,
    modules: Sequence[str] = _MLP,
) -> Experts:
    """Read a layer's experts, which may be stored one by one or fused in two tensors."""
    router = weights.linear(hidden, {f"{name}.gate": count})
    if weights.find(fused := f"{name}.experts.gate_up_proj"):
        gate_up = Matrix((weights.tensor(fused, count, 2 * inner, hidden),))
        down = weights.tensor(f"{name}.experts.down_proj", count, hidden, inner)
    else:
        gate, up = (read_stack(weights, name, each, count, inner, hidden) for each in modules[:2])
        gate_up = Matrix((gate, up))
        down = read_stack(weights, name, modules[2], count, hidden, inner)
    return Experts(router, gate_up, Matrix((down,)), top_k, routing, activation)


def read_stack(weights: Checkpoint, name: str, module: str, count: int, *shape: int) -> Tensor:
    """Read one map of all a layer's experts, from one tensor or from one for each."""
    if weights.find(whole := f"{name}.experts.{module}"):
        return weights.tensor(whole, count, *shape)
    names = (f"{name}.experts.{expert}.{module}.weight" for expert in range(count))
    return stacked([weights.tensor(one, *shape) for one in names])


@dataclass(frozen=True)
class Mixture:
    """Routed experts, and perhaps one that every token takes."""

    experts: Experts
    scale: float = 1.0  # Of the routed ones.
    shared: Branch | None = None

    def __call__(self, ops: Ops[T], x: T, residual: T | None = None) -> T:
        if self.shared:
            residual = self.shared(ops, x, residual)
        return ops.mix_experts(x, self.experts, scale=self.scale, residual=residual)
