"""Implements `Ops` on tensors. Each method takes a traced node's arguments."""

import numpy as np
import torch
from torch import Tensor

from rorqual.backends import weights as stored
from rorqual.backends.blocks import Array
from rorqual.backends.ops import GELU, Activation, Attention, Experts, Matrix, RmsNorm
from rorqual.backends.torch.contract import Kernels
from rorqual.backends.torch.operands import TILE_TOKENS, Ending, Heads, Norm, Router, Tiles, Weight
from rorqual.backends.torch.sparse import SparsePass


class Pass(SparsePass):
    def embed(self, table: Matrix, scale: float) -> Tensor:
        rows = self._weights[table].floats(0, self._each("tokens")).float()
        return rows if scale == 1 else rows * scale

    def given(self, width: int, otherwise: Tensor | None) -> Tensor:
        numbers = self._each("given")
        if otherwise is None:
            otherwise = numbers.new_zeros(self._rows, width, dtype=torch.float32)
        if (rows := self._inputs.get("given rows")) is None:
            return otherwise
        return torch.where(numbers[:, None] >= 0, rows[numbers], otherwise)

    def rms_norm(
        self, x: Tensor, gain: stored.Tensor, epsilon: float, residual: Tensor | None
    ) -> Tensor:
        return self._kernels.normalise(x, self._norm(RmsNorm(gain, epsilon)), residual)

    def layer_norm(
        self, x: Tensor, gain: stored.Tensor, bias: stored.Tensor, epsilon: float
    ) -> Tensor:
        norm = Norm(self._weights.vector(gain), epsilon, self._weights.vector(bias))
        return self._kernels.normalise(x, norm, None)

    def linear(self, x: Tensor, w: Matrix, scale: float, residual: Tensor | None) -> Tensor:
        return self._kernels.product(x, self._weights[w], Ending(scale=scale, residual=residual))

    def gelu(self, x: Tensor, w: Matrix) -> Tensor:
        return self._kernels.product(x, self._weights[w], Ending(GELU))

    def exact_gelu(self, x: Tensor) -> Tensor:
        return torch.nn.functional.gelu(x)

    def swiglu(self, x: Tensor, gate_up: Matrix, activation: Activation) -> Tensor:
        return self._kernels.product(x, self._weights[gate_up], Ending(activation, gated=True))

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        return self._attend(self.cache(qkv, attention), attention, attention.head_dim)

    def attend_mla(
        self, queries: Tensor, rope_queries: Tensor, kv: Tensor, attention: Attention
    ) -> Tensor:
        assert attention.mla
        assert attention.rope
        norm, angles = self._norm(attention.mla.norm), self._turns(attention.rope)
        place = (self._heads(attention), self._slots(attention.window))
        joined = self._kernels.cache_latent(
            (queries, rope_queries, kv), angles, norm, attention.mla.interleaved, *place
        )
        return self._attend(joined, attention, len(norm.gain))

    def cache(self, qkv: Tensor, attention: Attention) -> Tensor:
        """Cache keys and values, and give the queries, if there are any."""
        norms = (attention.query_norm, attention.key_norm)
        query_norm, key_norm = (self._norm(each) if each else None for each in norms)
        angles = self._turns(attention.rope) if attention.rope else None
        place = (self._heads(attention), self._slots(attention.window))
        return self._kernels.cache_heads(qkv, angles, (query_norm, key_norm), *place)

    def mix_experts(self, x: Tensor, experts: Experts, scale: float, residual: Tensor) -> Tensor:
        chosen, shares = self.route(x, experts)
        gate_up, down = self._weights[experts.gate_up], self._weights[experts.down]
        outputs = run_experts(self._kernels, x, chosen, gate_up, down, experts.activation)
        return self._kernels.combine(outputs, shares, scale, residual)

    def route(self, x: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
        def biases() -> Array:
            routing, none = experts.routing, np.zeros(experts.router.outputs)
            both = (routing.bias, routing.given_bias or routing.bias)
            return np.array(
                [self._weights.floats(each) if each else none for each in both], np.float32
            )

        logits = self._kernels.product(x, self._weights[experts.router], Ending())
        router = Router(experts.routing, experts.top_k, self._weights.constant(experts, biases))
        return self._kernels.route(logits, router, self._each("given"))

    def _attend(self, queries: Tensor, attention: Attention, value_dim: int) -> Tensor:
        tiles = Tiles(self._inputs["order"], self._inputs["tiles"], min(self._longest, TILE_TOKENS))
        sinks = self._weights.vector(attention.sinks) if attention.sinks else None
        cache, sight = self._heads(attention), self._sight(attention.window)
        return self._kernels.attend(queries, cache, sight, tiles, attention.scale, sinks, value_dim)

    def _heads(self, attention: Attention) -> Heads:
        rows, *scales = self._cache.views[attention]
        return Heads(rows, scales[0] if scales else None)


def run_experts(
    kernels: Kernels, x: Tensor, chosen: Tensor, gate_up: Weight, down: Weight, f: Activation
) -> Tensor:
    """Give a row for each choice of an expert. A choice of -1 is not computed."""
    groups = kernels.group(chosen, down.maps)
    hidden = kernels.grouped_product(x, gate_up, groups, Ending(f, gated=True))
    return kernels.grouped_product(hidden, down, groups, Ending())
