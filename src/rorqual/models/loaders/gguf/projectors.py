"""For each type of projector, the tables that turn an mmproj file into a vision tower."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rorqual.backends.blocks import Array
from rorqual.models.loaders.gguf.architectures.common import Names, biased, weights
from rorqual.models.loaders.gguf.header import Header, Json
from rorqual.models.loaders.gguf.layouts import Tensors
from rorqual.models.loaders.tensors import reshaped, widened


@dataclass(frozen=True)
class Projector:
    wrappers: dict[str, str]  # From each text family that it serves, to the multimodal one.
    token: str  # That stands for an image's rows.
    # From the file's header and the text model's config, to the whole config's own settings and
    # the image processor's. Those that a file lacks get the published models' values.
    configure: Callable[[Header, Json], tuple[Json, Json]]
    restore: Callable[[Tensors], None]  # It undoes the converter's changes, in place.
    outer: Names
    layer: Names  # Whole names, in which `{}` is the layer's number.
    text_model: str = "model."  # How the names of the text model's tensors begin.


_TRANSFORMER = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "patch_size": "patch_size",
}
_PIXELS = {"image_mean": "image_mean", "image_std": "image_std"}
_PATCHES, _POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def _idefics3(header: Header, text: Json) -> tuple[Json, Json]:
    side, epsilon = header.count("image_size"), {"attention.layer_norm_epsilon": "layer_norm_eps"}
    return {
        "vision_config": header.renamed(_TRANSFORMER | epsilon) | {"image_size": side},
        "scale_factor": header.count("projector.scale_factor", 2),
        "tie_word_embeddings": text["tie_word_embeddings"],
    }, header.renamed(_PIXELS) | {
        "size": {"longest_edge": header.count("preproc_image_size", 4 * side)},
        "max_image_size": {"longest_edge": side},
    }


def _swap_mlps(tensors: Tensors) -> None:
    """The first converter gave each of an MLP's two maps the other's name."""
    up, norm = tensors.get("v.blk.0.ffn_up.weight"), tensors.get("v.blk.0.ln1.weight")
    if up and norm and up.shape[-1:] != norm.shape:
        ups = [name for name in tensors if ".ffn_up." in name]
        for name in ups:
            if (other := name.replace("ffn_up", "ffn_down")) in tensors:
                tensors[name], tensors[other] = tensors[other], tensors[name]


def _qwen(header: Header, text: Json) -> tuple[Json, Json]:
    patch, merge = header.count("patch_size"), header.count("spatial_merge_size", 2)
    names = _TRANSFORMER | {"block_count": "depth", "attention.head_count": "num_heads"}
    positions, cell = header.tensor(_POSITIONS).shape[0], (patch * merge) ** 2
    sizes = {"spatial_merge_size": merge, "num_position_embeddings": positions}
    return {"vision_config": header.renamed(names) | sizes}, header.renamed(_PIXELS) | {
        "patch_size": patch,
        "merge_size": merge,
        "size": {"shortest_edge": 64 * cell, "longest_edge": 16384 * cell},
    }


def _join_frames(tensors: Tensors) -> None:
    """Make one convolution of the two frames' filters."""
    if {_PATCHES, f"{_PATCHES}.1"} <= tensors.keys():
        first, second = widened(tensors[_PATCHES]), widened(tensors.pop(f"{_PATCHES}.1"))
        if first.shape != second.shape:
            raise ValueError(f"tensors {first.name} and {second.name} differ in shape")
        tensors[_PATCHES] = replace(
            first,
            shape=(*first.shape[:2], 2, *first.shape[2:]),
            dtype="F32",
            read=lambda: np.stack([first.read(), second.read()], 2, dtype=np.float32),
            item=None,
        )


def _gemma_cells(header: Header, text: Json, tower: Json) -> tuple[Json, Json]:
    cells = {
        "patch_size": header.count("patch_size"),
        "pooling_kernel_size": header.count("projector.scale_factor", 3),
    }
    tower = tower | cells | header.renamed({"attention.layer_norm_epsilon": "rms_norm_eps"})
    # Only the small models have per-layer embeddings, and only in them are images causal.
    seeing = (
        {} if text["hidden_size_per_layer_input"] else {"use_bidirectional_attention": "vision"}
    )
    return {"vision_config": tower, "text_config": text | seeing}, cells


def _gemma4(header: Header, text: Json) -> tuple[Json, Json]:
    head_dim = header.tensor("v.blk.0.attn_q_norm.weight").shape[0]
    tower = header.renamed(_TRANSFORMER) | {
        "head_dim": head_dim,
        "num_key_value_heads": header.tensor("v.blk.0.attn_k.weight").shape[0] // head_dim,
        "position_embedding_size": header.tensor(_POSITIONS).shape[-2:][0],
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in header.tensors,
        "standardize": "v.std_bias" in header.tensors,
    }
    return _gemma_cells(header, text, tower)


def _gemma4_unified(header: Header, text: Json) -> tuple[Json, Json]:
    tower = {
        "mm_embed_dim": header.count("embedding_length"),
        "mm_posemb_size": header.tensor(_POSITIONS).shape[-2:][0],
    }
    return _gemma_cells(header, text, tower)


def _rearrange(
    tensors: Tensors, name: str, shape: tuple[int, ...], change: Callable[[Array], Array]
) -> None:
    floats = widened(tensors[name])
    tensors[name] = replace(
        floats, shape=shape, read=lambda: change(floats.read()).reshape(shape), item=None, map=None
    )


def _colours_last(tensors: Tensors, name: str, rows: tuple[int, ...]) -> None:
    """Put each pixel's three inputs side by side."""
    if (inputs := math.prod(tensors[name].shape[len(rows) :])) % 3 == 0:
        shape = (*rows, inputs)
        _rearrange(tensors, name, shape, lambda a: a.reshape(*rows, 3, -1).swapaxes(-1, -2))


def _restore_gemma4(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if name == _PATCHES:
            _colours_last(tensors, name, tensor.shape[:1])
        elif name.startswith("v.patch_norm.1."):
            _colours_last(tensors, name, ())
        elif name.endswith(_BOUNDS) and tensor.shape == (1,):
            tensors[name] = reshaped(tensor)


def _restore_gemma4_unified(tensors: Tensors) -> None:
    _restore_gemma4(tensors)
    shape = tensors[_POSITIONS].shape
    _rearrange(tensors, _POSITIONS, (*shape[1::-1], *shape[2:]), lambda a: a.swapaxes(0, 1))


_SIGLIP = "model.vision_model."
_QWEN = "model.visual."
_GEMMA = "model.vision_tower."
_GEMMA_LAYER = f"{_GEMMA}encoder.layers.{{}}."
_GEMMA_MAPS = (
    {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
    | {"attn_out": "self_attn.o_proj"}
    | {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
)
_GEMMA_CONNECTOR = weights({"mm.input_projection": "model.embed_vision.embedding_projection"})

# By clip.projector_type.
PROJECTORS = {
    "idefics3": Projector(
        {"llama": "idefics3"},
        "<image>",
        _idefics3,
        _swap_mlps,
        biased(
            {"v.patch_embd": "embeddings.patch_embedding", "v.post_ln": "post_layernorm"}, _SIGLIP
        )
        | weights({"v.position_embd": "embeddings.position_embedding"}, _SIGLIP)
        | weights({"mm.model.fc": "model.connector.modality_projection.proj"}),
        biased(
            {f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")}
            | {"ln1": "layer_norm1", "ln2": "layer_norm2"}
            | {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
            f"{_SIGLIP}encoder.layers.{{}}.",
        ),
        text_model="model.text_model.",
    ),
    "qwen3vl_merger": Projector(
        {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"},
        "<|image_pad|>",
        _qwen,
        _join_frames,
        biased(
            {
                "v.patch_embd": "patch_embed.proj",
                "v.post_ln": "merger.norm",
                "mm.0": "merger.linear_fc1",
                "mm.2": "merger.linear_fc2",
            },
            _QWEN,
        )
        | weights({"v.position_embd": "pos_embed"}, _QWEN),
        biased(
            {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
            | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
            f"{_QWEN}blocks.{{}}.",
        ),
    ),
    "gemma4v": Projector(
        {"gemma4_text": "gemma4"},
        "<|image|>",
        _gemma4,
        _restore_gemma4,
        _GEMMA_CONNECTOR
        | {
            _PATCHES: f"{_GEMMA}patch_embedder.input_proj.weight",
            _POSITIONS: f"{_GEMMA}patch_embedder.position_embedding_table",
            "v.std_bias": f"{_GEMMA}std_bias",
            "v.std_scale": f"{_GEMMA}std_scale",
        },
        weights(
            {ours: f"{theirs}.linear" for ours, theirs in _GEMMA_MAPS.items()}
            | {
                "ln1": "input_layernorm",
                "attn_post_norm": "post_attention_layernorm",
                "ln2": "pre_feedforward_layernorm",
                "ffn_post_norm": "post_feedforward_layernorm",
                "attn_q_norm": "self_attn.q_norm",
                "attn_k_norm": "self_attn.k_norm",
            },
            _GEMMA_LAYER,
        )
        | {
            f"{ours}.{bound}": f"{_GEMMA_LAYER}{theirs}.{bound}"
            for ours, theirs in _GEMMA_MAPS.items()
            for bound in _BOUNDS
        },
    ),
    "gemma4uv": Projector(
        {"gemma4_text": "gemma4_unified"},
        "<|image|>",
        _gemma4_unified,
        _restore_gemma4_unified,
        _GEMMA_CONNECTOR
        | biased(
            {
                "v.patch_norm.1": "patch_ln1",
                "v.patch_embd": "patch_dense",
                "v.patch_norm.2": "patch_ln2",
                "v.patch_norm.3": "pos_norm",
            },
            "model.vision_embedder.",
        )
        | {_POSITIONS: "model.vision_embedder.pos_embedding"},
        {},
    ),
}
