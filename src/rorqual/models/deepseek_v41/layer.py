"""Attention and experts, each of which reads a mix of the residual streams and writes to all."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Self

from rorqual.backends.ops import Activation, Matrix, Ops, Routing, T
from rorqual.backends.sparse import HyperConnection
from rorqual.models.blocks import GatedMlp, Mixture, read_experts, read_norm
from rorqual.models.deepseek_v41.attention import Attention, Shared
from rorqual.models.deepseek_v41.config import Config
from rorqual.models.loaders.checkpoint import Checkpoint

_MLP = ("w1", "w3", "w2")  # Gate, up and down.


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


def read_mixture(weights: Checkpoint, config: Config, name: str, count: int, top_k: int) -> Mixture:
    widths = (config.hidden_size, config.moe_intermediate_size)
    for_images = f"{name}.gate.bias_vl"  # A checkpoint without vision may lack it.
    routing = Routing(
        scores="ROOT_OF_SOFTPLUS",
        normalised=config.norm_topk_prob,
        bias=weights.tensor(f"{name}.gate.bias", count),
        image_bias=weights.find(for_images) and weights.tensor(for_images, count),
    )
    clamped = Activation(limit=config.swiglu_limit or math.inf)
    experts = read_experts(weights, name, count, *widths, top_k, routing, clamped, _MLP)
    shared = GatedMlp(weights, f"{name}.shared_experts", *widths, activation=clamped, modules=_MLP)
    return Mixture(experts, config.routed_scaling_factor, shared)


class Layer:
    def __init__(
        self, weights: Checkpoint, config: Config, name: str, index: int, experts: int, top_k: int
    ) -> None:
        self.attention = Attention(weights, config, f"{name}.attn", index)
        self.mixture = read_mixture(weights, config, f"{name}.ffn", experts, top_k)
        self.first, self.second = (Sublayer(weights, config, name, k) for k in ("attn", "ffn"))

    def __call__(self, ops: Ops[T], streams: Streams[T], shared: Shared[T]) -> Streams[T]:
        streams = self.first(ops, streams, lambda x: self.attention(ops, x, shared))
        return self.second(ops, streams, lambda x: self.mixture(ops, x))
