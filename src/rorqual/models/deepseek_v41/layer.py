"""Attention and experts, each of which reads a mix of the residual streams and writes to all."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Self

from rorqual.backends.ops import Activation, Experts, Matrix, Ops, Routing, T, Tensor
from rorqual.backends.sparse import HyperConnection
from rorqual.models.blocks import read_norm
from rorqual.models.deepseek_v41.attention import Attention, Shared
from rorqual.models.deepseek_v41.config import Config
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import stacked


@dataclass(frozen=True)
class Streams(Generic[T]):
    rows: T
    count: int
    shares: T | tuple[float, ...]  # For the next input. The sublayer before has chosen them.

    @classmethod
    def start(cls, ops: Ops[T], x: T, count: int) -> Self:
        return cls(ops.spread_streams(x, count), count, (1.0,) + (0.0,) * (count - 1))

    def merged(self, ops: Ops[T]) -> T:
        return ops.merge_streams(self.rows, self.shares, self.count)


class Sublayer:
    def __init__(self, weights: Checkpoint, config: Config, layer: str, kind: str) -> None:
        count, name = config.hc_mult, f"{layer}.hc_{kind}"
        outputs = count * (count + 2)
        self.norm = read_norm(weights, config, f"{layer}.{kind}_norm")
        self.connection = HyperConnection(
            map=Matrix((weights.tensor(f"{name}_fn", outputs, count * config.hidden_size),)),
            base=weights.tensor(f"{name}_base", outputs),
            scale=weights.tensor(f"{name}_scale", 3),
            rounds=config.hc_sinkhorn_iters,
            floor=config.hc_eps,
            epsilon=config.rms_norm_eps,
        )

    def __call__(self, ops: Ops[T], streams: Streams[T], branch: Callable[[T], T]) -> Streams[T]:
        weights = ops.weigh_streams(streams.rows, self.connection)
        y = branch(ops.rms_norm(streams.merged(ops), *self.norm))
        return Streams(ops.update_streams(streams.rows, y, weights), streams.count, weights)


class Mixture:
    def __init__(
        self, weights: Checkpoint, config: Config, name: str, count: int, top_k: int
    ) -> None:
        hidden, inner = config.hidden_size, config.moe_intermediate_size

        def each(module: str, *shape: int) -> Tensor:
            names = (f"{name}.experts.{expert}.{module}.weight" for expert in range(count))
            return stacked([weights.tensor(one, *shape) for one in names])

        for_images = f"{name}.gate.bias_vl"  # A checkpoint without vision may lack it.
        routing = Routing(
            scores="ROOT_OF_SOFTPLUS",
            normalised=config.norm_topk_prob,
            bias=weights.tensor(f"{name}.gate.bias", count),
            given_bias=weights.find(for_images) and weights.tensor(for_images, count),
        )
        self.scale = config.routed_scaling_factor
        self.experts = Experts(
            router=weights.linear(hidden, {f"{name}.gate": count}),
            gate_up=Matrix((each("w1", inner, hidden), each("w3", inner, hidden))),
            down=Matrix((each("w2", hidden, inner),)),
            top_k=top_k,
            routing=routing,
            activation=Activation(limit=config.swiglu_limit or math.inf),
        )
        shared = f"{name}.shared_experts"
        self.gate_up = weights.linear(hidden, {f"{shared}.w1": inner, f"{shared}.w3": inner})
        self.down = weights.linear(inner, {f"{shared}.w2": hidden})

    def __call__(self, ops: Ops[T], x: T) -> T:
        shared = ops.linear(ops.swiglu(x, self.gate_up, self.experts.activation), self.down)
        return ops.mix_experts(x, self.experts, scale=self.scale, residual=shared)


class Layer:
    def __init__(
        self, weights: Checkpoint, config: Config, name: str, index: int, experts: int, top_k: int
    ) -> None:
        self.attention = Attention(weights, config, f"{name}.attn", index)
        self.mixture = Mixture(weights, config, f"{name}.ffn", experts, top_k)
        self.first, self.second = (Sublayer(weights, config, name, k) for k in ("attn", "ffn"))

    def __call__(self, ops: Ops[T], streams: Streams[T], shared: Shared[T]) -> Streams[T]:
        streams = self.first(ops, streams, lambda x: self.attention(ops, x, shared))
        return self.second(ops, streams, lambda x: self.mixture(ops, x))
