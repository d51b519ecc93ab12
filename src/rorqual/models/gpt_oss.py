"""gpt-oss: sinks, a window in every other layer, and experts with biases and clamped gates."""

from typing import Any

import numpy as np

from rorqual.backends.blocks import Array
from rorqual.backends.ops import Activation, Experts, Matrix, Tensor
from rorqual.models.blocks import Mixture, SelfAttention
from rorqual.models.config import Epsilon, WindowedConfig, with_alias
from rorqual.models.decoder import Decoder, Layer, PreNormLayer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import derived, transposed
from rorqual.models.rope import Count, Positive


class Config(WindowedConfig, frozen=True, kw_only=True):
    vocab_size: Count = 201088
    hidden_size: Count = 2880
    intermediate_size: Count = 2880
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: Epsilon = 1e-5
    attention_bias: bool = True
    sliding_window: Count | None = 128
    rope_theta: Positive = 150000.0
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    @classmethod
    def arrange(cls, config: dict[str, Any]) -> dict[str, Any]:
        if config.get("rope_parameters") is None:
            yarn = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}
            config = config | {"rope_parameters": yarn | {"truncate": False}}
        return with_alias(config, "num_local_experts", "num_experts")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok must not exceed num_local_experts")

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0


def read_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    mlp = f"{config.layer_name(index)}.mlp"
    is_gguf = weights.find(f"{mlp}.experts.gate_proj.weight")
    gate_up, down = (_read_apart if is_gguf else _read_fused)(weights, config, f"{mlp}.experts")
    router = {f"{mlp}.router": config.num_local_experts}
    experts = Experts(
        router=weights.linear(config.hidden_size, router, bias=True),
        gate_up=gate_up,
        down=down,
        top_k=config.num_experts_per_tok,
        activation=Activation(slope=config.swiglu_alpha, limit=config.swiglu_limit, shift=1.0),
    )
    attention = SelfAttention(weights, config, index, sinks=True)
    return PreNormLayer(weights, config, index, attention, Mixture(experts))


def _read_fused(weights: Checkpoint, config: Config, experts: str) -> tuple[Matrix, Matrix]:
    count, hidden, inner = config.num_local_experts, config.hidden_size, config.intermediate_size

    def read(module: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        name = f"{experts}.{module}"
        bias = weights.tensor(f"{name}_bias", count, outputs)
        if (found := weights.find(name)) and found.dtype in ("MXFP4", "Q8_0"):
            return weights.tensor(name, count, outputs, inputs), bias
        return transposed(weights.tensor(name, count, inputs, outputs)), bias

    gate_up, gate_up_bias = read("gate_up_proj", 2 * inner, hidden)
    down, down_bias = read("down_proj", hidden, inner)
    return (
        Matrix((_gates_first(gate_up, axis=-2),), (_gates_first(gate_up_bias, axis=-1),)),
        Matrix((down,), (down_bias,)),
    )


def _read_apart(weights: Checkpoint, config: Config, experts: str) -> tuple[Matrix, Matrix]:
    count, hidden, inner = config.num_local_experts, config.hidden_size, config.intermediate_size

    def read(modules: list[str], outputs: int, inputs: int) -> Matrix:
        names = [f"{experts}.{module}_proj" for module in modules]
        return Matrix(
            tuple(weights.tensor(f"{name}.weight", count, outputs, inputs) for name in names),
            tuple(weights.tensor(f"{name}.bias", count, outputs) for name in names),
        )

    return read(["gate", "up"], inner, hidden), read(["down"], hidden, inner)


def _gates_first(tensor: Tensor, axis: int) -> Tensor:
    """Put the gate outputs before the up outputs, which alternate in the checkpoint."""

    def reorder(array: Array) -> Array:
        return array.take(np.arange(array.shape[axis]).reshape(-1, 2).T.ravel(), axis)

    return derived(tensor, tensor.shape, reorder)


class GptOss(Decoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, Config.read(checkpoint), read_layer)
