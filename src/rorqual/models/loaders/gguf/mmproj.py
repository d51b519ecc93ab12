"""An mmproj file, which holds the vision tower of a model whose text half is in another file."""

import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from rorqual.models.loaders.gguf.file import GgufFile
from rorqual.models.loaders.gguf.header import Header, Json
from rorqual.models.loaders.gguf.layouts import Tensors
from rorqual.models.loaders.gguf.projectors import PROJECTORS, Projector

_AUDIO = ("a.", "mm.a.")  # How the names of its other tower's tensors begin.


class Multimodal(NamedTuple):
    config: Json
    tensors: Tensors
    processor: Json  # The image processor's settings.


def may_see(config: Json, tokens: Container[str]) -> bool:
    """Say whether there can be a tower for a text model."""
    kinds = PROJECTORS.values()
    return any(config["model_type"] in each.wrappers and each.token in tokens for each in kinds)


def with_tower(
    file: GgufFile, metadata: Mapping[str, Any], config: Json, tensors: Tensors
) -> Multimodal:
    """Join a text model and its tower. Raise `ValueError` if this file is not that."""
    header = Header(file.metadata, file.tensors, "clip.vision")
    kind = str(header.get("projector_type", file.metadata.get("clip.projector_type")))
    projector = PROJECTORS.get(kind)
    if not projector or config["model_type"] not in projector.wrappers:
        raise ValueError(f"its projector {kind!r:.40} does not serve this architecture")
    if (width := header.count("projection_dim")) != config["hidden_size"]:
        raise ValueError(f"it is for a model of width {width}, not {config['hidden_size']}")
    theirs, ours = _size_in_name(file.metadata), _size_in_name(metadata)
    if theirs and ours and theirs != ours:
        raise ValueError(f"it is for a model of {theirs} parameters, not {ours}")
    own, processor = projector.configure(header, config)
    whole = {"model_type": projector.wrappers[config["model_type"]], "text_config": config} | own
    text = {re.sub(r"^model\.", projector.text_model, name): t for name, t in tensors.items()}
    return Multimodal(whole, text | _rename_tensors(header, projector), processor)


def _size_in_name(metadata: Mapping[str, Any]) -> str | None:
    """Give a size such as 35B. Two sizes of a family may have one width, but not one tower."""
    found = re.search(r"(?<![\w.])E?[\d.]+[BM]\b", str(metadata.get("general.name")).upper())
    return found[0] if found else None


def _rename_tensors(header: Header, projector: Projector) -> Tensors:
    tensors = {name: t for name, t in header.tensors.items() if not name.startswith(_AUDIO)}
    projector.restore(tensors)
    renamed = {}
    for name, tensor in tensors.items():
        found = re.fullmatch(r"v\.blk\.(\d+)\.(.+)", name)
        if found and found[2] in projector.layer:
            renamed[projector.layer[found[2]].format(found[1])] = tensor
        elif name in projector.outer:
            renamed[projector.outer[name]] = tensor
        else:
            raise ValueError(f"tensor {name!r:.80} has no place in the tower")
    return renamed
