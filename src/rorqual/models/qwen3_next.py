"""Qwen3-Next: the layers of Qwen3.5's MoE, whose projections it fuses and lays out by key head."""

from typing import ClassVar

from rorqual.backends.ops import Matrix
from rorqual.models.blocks import read_mlp
from rorqual.models.config import Allowed, Index
from rorqual.models.decoder import Layer, PreNormLayer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.tensors import concatenated, split_outputs
from rorqual.models.mtp import QWEN, DecoderWithMtp
from rorqual.models.qwen3_5 import GatedDeltaNet, GatedMixture, MoeConfig, read_mixer, read_mtp
from rorqual.models.rope import Count


class Config(MoeConfig, frozen=True, kw_only=True):
    fixed: ClassVar[Allowed] = {"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")}

    vocab_size: Count = 151936
    intermediate_size: Count = 5632
    num_hidden_layers: Count = 48
    num_experts: Count = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[Index] | None = None


class FusedDeltaNet(GatedDeltaNet):
    def read_projections(self, weights: Checkpoint, name: str, hidden: int) -> list[Matrix]:
        if weights.find(f"{name}.in_proj_qkv.weight"):  # A GGUF file has them apart.
            return super().read_projections(weights, name, hidden)
        net, share = self.net, self.net.heads // self.net.key_heads

        def read(module: str, sizes: list[int]) -> list[Matrix]:
            fused = weights.linear(hidden, {f"{name}.{module}": net.key_heads * sum(sizes)})
            return split_outputs(fused, sizes, net.key_heads)

        *qkv, z = read("in_proj_qkvz", [net.key_dim] * 2 + [share * net.value_dim] * 2)
        return [concatenated(*qkv), z, concatenated(*read("in_proj_ba", [share] * 2))]


def read_layer(weights: Checkpoint, config: Config, index: int) -> Layer:
    mixer = read_mixer(weights, config, index, FusedDeltaNet)
    if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
        return PreNormLayer(weights, config, index, mixer, read_mlp(weights, config, index))
    mixture = GatedMixture(weights, config, index, normalised=config.norm_topk_prob)
    return PreNormLayer(weights, config, index, mixer, mixture)


class Qwen3Next(DecoderWithMtp):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, Config.read(checkpoint), read_layer, QWEN, read_mtp)
