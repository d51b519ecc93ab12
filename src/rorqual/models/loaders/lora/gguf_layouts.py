"""An adapter's changes, split and reordered as llama.cpp's converter does the tensors they fit."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rorqual.backends.blocks import Array
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.lora.adapter import Change
from rorqual.models.loaders.tensors import derived

Config = Mapping[str, Any]


def rearranged(changes: Mapping[str, Change], file: Checkpoint) -> dict[str, Change]:
    """Give the changes under the file's names. One of the wrong shape stays, to be refused."""
    weights, config = file.text_weights(), file.config.get("text_config") or file.config
    result = {}
    for name, change in changes.items():
        is_whole = weights.find(f"model.{name}") or len(change.shapes) > 1
        parts = {} if is_whole else dict(_split(name, change, config))
        for part, each in (parts or {name: change}).items():
            own = _as_granite_3(part) if config.get("model_type") == "granite" else part
            result[own] = _tiled(own, each, config) if config.get("tiled_value_heads") else each
    return result


def _as_granite_3(name: str) -> str:
    """Name an MLP's map as in Granite 3, as which a dense Granite 4 without Mamba is written."""
    for newer, older in {"gate": "gate", "up": "up", "output": "down"}.items():
        name = name.replace(f"shared_mlp.{newer}_linear", f"mlp.{older}_proj")
    return name


def _split(name: str, change: Change, config: Config) -> Iterator[tuple[str, Change]]:
    module, _, fused = name.removesuffix(".weight").rpartition(".")
    shape = next(iter(change.shapes))
    groups, sizes = config.get("linear_num_key_heads", 1), []
    share = config.get("linear_num_value_heads", 1) // groups
    match fused:
        case "input_linear" if shape:
            groups, sizes = 1, [("gate_linear", shape[0] // 2), ("up_linear", shape[0] // 2)]
        case "in_proj_ba":
            sizes = [("in_proj_b", share), ("in_proj_a", share)]
        case "in_proj_qkvz" if "linear_key_head_dim" in config:
            key, value = config["linear_key_head_dim"], share * config["linear_value_head_dim"]
            sizes = [*(("in_proj_qkv", size) for size in (key, key, value)), ("in_proj_z", value)]
        case "kv_b_proj" if "kv_lora_rank" in config:
            yield from _split_latent_map(module, change, config)
    total = groups * sum(size for _, size in sizes)
    if sizes and shape[:1] == (total,):
        ends = np.cumsum([size for _, size in sizes])
        pieces = np.split(np.arange(total).reshape(groups, -1), ends[:-1], axis=1)
        for part in dict(sizes):
            own = [each.ravel() for (to, _), each in zip(sizes, pieces, strict=True) if to == part]
            yield f"{module}.{part}.weight", _taken(change, np.concatenate(own), axis=0)


def _split_latent_map(module: str, change: Change, config: Config) -> Iterator[tuple[str, Change]]:
    """Split MLA's map into a stack of heads for keys, which is transposed, and one for values."""
    heads, rank = config["num_attention_heads"], config["kv_lora_rank"]
    key, value, factors = config["qk_nope_head_dim"], config["v_head_dim"], change.factors
    fits = change.shapes == {(heads * (key + value), rank)}
    if not (fits and factors) or change.replacement or change.magnitude:
        return

    def stack(is_key: bool) -> tuple[Array, Array]:
        keys, values = np.split(np.matmul(*factors()).reshape(heads, -1, rank), [key], axis=1)
        return np.eye(heads), (keys.swapaxes(1, 2) if is_key else values).reshape(heads, -1)

    for name, shape in {"k_b_proj": (heads, rank, key), "v_b_proj": (heads, value, rank)}.items():
        own = partial(stack, name == "k_b_proj")
        yield f"{module}.{name}.weight", replace(change, shapes={shape}, factors=own)


def _tiled(name: str, change: Change, config: Config) -> Change:
    """Put a delta net's value heads in the file's order, where key heads take turns."""
    module = name.partition(".linear_attn.")[2].removesuffix(".weight")
    if module in ("", "norm") or len(change.shapes) > 1:
        return change
    heads, axis = config["linear_num_value_heads"], int(module == "out_proj")
    is_per_head = module in ("in_proj_a", "in_proj_b", "A_log", "dt_bias")
    values = heads * (1 if is_per_head else config["linear_value_head_dim"])
    [shape] = change.shapes
    if len(shape) <= axis or shape[axis] < values:
        return change
    order = np.arange(shape[axis])  # Queries and keys come first, if they are there.
    by_key_head = order[-values:].reshape(config["linear_num_key_heads"], -1, values // heads)
    order[-values:] = by_key_head.swapaxes(0, 1).flatten()
    return _taken(change, order, axis)


def _taken(change: Change, indices: Array, axis: int) -> Change:
    """Give the change to some of a tensor's rows or columns."""
    [whole], factors = change.shapes, change.factors
    shape = (*whole[:axis], len(indices), *whole[axis + 1 :])
    taken = replace(change, shapes={shape})
    if change.replacement:
        taken.replacement = derived(change.replacement, shape, lambda a: a.take(indices, axis))
    if change.magnitude and axis == 0:
        taken.magnitude = derived(change.magnitude, shape[:1], lambda a: a.take(indices))
    if factors:

        def some() -> tuple[Array, Array]:
            left, right = factors()
            return (left, right[:, indices]) if axis else (left[indices], right)

        taken.factors = some
    return taken
