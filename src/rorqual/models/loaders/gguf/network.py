"""A GGUF file's settings and tensors, under the names and in the order of transformers."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rorqual.backends.ops import Tensor
from rorqual.models.loaders.gguf import layouts
from rorqual.models.loaders.gguf.architectures import ARCHITECTURES
from rorqual.models.loaders.gguf.architectures.common import Architecture, read_common
from rorqual.models.loaders.gguf.header import Header, Json
from rorqual.models.loaders.gguf.layouts import Tensors
from rorqual.models.loaders.gguf.scales import with_scales_joined


def read_config(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Json:
    """Give the settings as a config, or raise `ValueError`. The family checks the values."""
    name = metadata.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise ValueError(
            f"architecture {name!r:.60} is not supported; supported are {', '.join(ARCHITECTURES)}"
        )
    if "prism.hadamard.version" in metadata:
        raise ValueError("weights with a Hadamard transform (prism.hadamard) are not supported")
    architecture, header = ARCHITECTURES[name], Header(metadata, tensors, name)
    config = read_common(header, architecture)
    return config | architecture.configure(header, config)


def rename_tensors(tensors: Mapping[str, Tensor], config: Json, architecture: str) -> Tensors:
    """Give tensors transformers' names. Raise `ValueError` for any that would go unused."""
    tables, count = ARCHITECTURES[architecture], config["num_hidden_layers"]
    outer: Tensors = {}
    layers: defaultdict[int, Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        found = re.fullmatch(r"blk\.(0|[1-9][0-9]{0,8})\.(.+)", name)
        if found and int(found[1]) < count + config["num_nextn_predict_layers"]:
            layers[int(found[1])][found[2]] = tensor
        elif name != "rope_freqs.weight":  # It is among the settings.
            outer[name] = tensor

    renamed = _renamed(_restored(outer, tables, config), tables.outer)
    for index, layer in layers.items():
        if index < count:
            named = _renamed(_restored(layer, tables, config), tables.layer)
            renamed |= {f"model.layers.{index}.{name}": each for name, each in named.items()}
    with suppress(ValueError):  # Without the MTP head, the model is only slower.
        head = _restored(layers[count], tables, config)
        renamed |= {tables.mtp[n].format(count): t for n, t in head.items() if n in tables.mtp}
    return renamed


def _restored(tensors: Tensors, architecture: Architecture, config: Json) -> Tensors:
    """Undo what the converter did to the tensors of one layer, or to those outside the layers."""
    tensors = with_scales_joined(tensors, {*architecture.layer, *architecture.outer})
    if "ffn_gate_up_exps.weight" not in architecture.layer:
        layouts.split_experts(tensors)
    layouts.split_qkv(tensors, gated=architecture.gated_queries)
    layouts.restore_small_tensors(tensors)
    for step in architecture.steps:
        step(tensors, config)
    return tensors


def _renamed(tensors: Tensors, names: Mapping[str, str]) -> Tensors:
    for name, tensor in tensors.items():
        if name not in names:
            raise ValueError(f"tensor {tensor.name!r:.80} has no place in this model")
    return {names[name]: tensor for name, tensor in tensors.items()}
