"""A checkpoint with an adapter merged in. Like the checkpoint, it reads nothing until asked."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from rorqual.backends.blocks import BLOCK_TYPES, Array, read_finite
from rorqual.backends.ops import Dtype, Tensor
from rorqual.models.loaders.arrays import FLOAT_TYPES
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.lora.adapter import STACKS, Adapter, Change, canonical
from rorqual.models.loaders.lora.gguf_layouts import rearranged
from rorqual.models.loaders.tensors import as_floats, derived, transposed

log = logging.getLogger(__name__)

M = TypeVar("M")

_SLAB_ELEMENTS = 1 << 18  # Merged at once: small enough to stay in the cache.
_ENDS = ("model.embed_tokens.weight", "lm_head.weight")
_OTHER_NETWORKS = re.compile(r"(vision|audio)_tower|embed_(vision|audio)|visual|multi_modal_\w+")


def load_merged(checkpoint: Checkpoint, lora: str, describe: Callable[[Checkpoint], M]) -> M:
    """Have a model look up its adapted weights, and refuse what of the adapter fits none."""
    is_gpt_oss = checkpoint.config.get("model_type") == "gpt_oss"
    merger = _Merger(checkpoint, Adapter(lora, interleaved=is_gpt_oss))

    def describe_all(merged: Checkpoint) -> M:
        model = describe(merged)
        merger.refuse_unused()
        return model

    return replace(checkpoint, find=merger.find).load(describe_all)


class _Merger:
    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        self._base, self._adapter = base, adapter
        self._is_gguf = bool(base.source and base.source.gguf)
        self._changes = rearranged(adapter.changes, base) if self._is_gguf else adapter.changes
        self._unused = dict(self._changes)
        self._faults: dict[str, str] = {}
        self._networks: set[str] = set()  # The first parts of the names that were found.
        self._mixtures = {name.partition(".experts.")[0] for name in adapter.changes}
        self._recipe = repr(adapter.config)

    def find(self, name: str) -> Tensor | None:
        if not (tensor := self._base.find(name) or self._untied(name)):
            return None
        name = canonical(name)
        self._networks.add(name.partition(".")[0])
        mixture, _, within = name.partition(".experts.")
        # The experts of a layer must all have one type, so all are merged if any is.
        is_expert = within and mixture in self._mixtures and len(tensor.shape) > 1
        stack = within.removesuffix(".weight")
        if is_expert and stack in STACKS and name not in self._changes:
            merge = partial(self._merged_stack, experts=f"{mixture}.experts", maps=STACKS[stack])
            if self._adapter.interleaved and stack == within:
                return _as_gpt_oss_stores(merge, tensor, len(STACKS[stack]))
            return merge(tensor)
        if name in self._changes or (is_expert and tensor.dtype in BLOCK_TYPES):
            return self._merged(tensor, [name])
        return tensor

    def refuse_unused(self) -> None:
        # A GGUF file does not say whether its checkpoint had towers.
        has_others = self._is_gguf or {"vision_config", "audio_config"} & self._base.config.keys()
        unserved = set()
        for name, change in self._unused.items():
            network = name.partition(".")[0]
            if (
                not has_others
                or network in self._networks
                or not _OTHER_NETWORKS.fullmatch(network)
            ):
                fault = self._faults.get(name, "fits nothing")
                self._adapter.refuse(change.name, f"{fault} in {self._base.name}")
            unserved.add(network)
        for network in sorted(unserved):
            log.warning("the adapter also changes %s, which is not served", network)

    def _untied(self, name: str) -> Tensor | None:
        """Give a tied end a tensor of its own, since training changed each end by itself."""
        changed = [end for end in _ENDS if canonical(end) in self._changes]
        if name not in _ENDS or not changed:
            return None
        other = _ENDS[name == _ENDS[0]]
        if self._adapter.config.ensure_weight_tying and changed == [other]:
            return None
        return self._base.text_weights().find(other)

    def _merged_stack(self, stack: Tensor, experts: str, maps: Sequence[str]) -> Tensor:
        def item(index: int) -> Tensor:
            alone = replace(stack, shape=stack.shape[1:], read=lambda: stack.read()[index])
            names = [f"{experts}.{index}.{each}.weight" for each in maps]
            return self._merged(stack.item(index) if stack.item else alone, names)

        items = [item(index) for index in range(stack.shape[0])]
        return replace(
            items[0],
            shape=stack.shape,
            read=lambda: np.stack([each.read() for each in items]),
            item=items.__getitem__,
        )

    def _merged(self, tensor: Tensor, names: Sequence[str]) -> Tensor:
        """Apply changes to a tensor, each to an equal share of its rows."""
        changes = [self._changes.get(name) for name in names]
        shape = (tensor.shape[0] // len(names), *tensor.shape[1:]) if tensor.shape else ()
        for name, change in zip(names, changes, strict=True):
            if change and (others := change.shapes - {shape}):
                fault = f"is for shape {list(others.pop())}, but {tensor.name} has {list(shape)}"
                self._faults[name] = fault  # A family may take the refusal for a missing tensor.
                self._adapter.refuse(change.name, f"{fault} in {self._base.name}")
            self._unused.pop(name, None)
        dtype = _type_after_merging(tensor)
        return replace(
            tensor,
            dtype=dtype,
            read=partial(_merge, tensor, changes, dtype),
            item=None,
            map=None,
            other_files=(*tensor.other_files, self._adapter.file),
            recipe=tensor.recipe + self._recipe,
        )


def _as_gpt_oss_stores(merge: Callable[[Tensor], Tensor], stack: Tensor, maps: int) -> Tensor:
    """Merge into a stack whose maps' rows alternate. Unless it is MXFP4, it is also transposed."""
    turned = (lambda tensor: tensor) if stack.dtype == "MXFP4" else transposed
    shape = turned(stack).shape
    order = np.argsort(np.arange(shape[1]) % maps, kind="stable")
    merged = merge(derived(turned(stack), shape, lambda rows: rows[..., order, :]))
    return turned(derived(merged, shape, lambda rows: rows[..., np.argsort(order), :]))


def _type_after_merging(tensor: Tensor) -> Dtype:
    """Floats keep their type. A grid of few bits would round most of an adapter away."""
    if tensor.dtype in FLOAT_TYPES:
        return tensor.dtype
    # Families may transpose FP8, which they could not do with blocks of integers.
    return "BF16" if tensor.dtype.startswith("FP8") or tensor.shape[-1] % 32 else "Q8_0"


def _merge(tensor: Tensor, changes: Sequence[Change | None], dtype: Dtype) -> Array:
    slabs, stored = [], np.atleast_1d(read_finite(tensor))
    for rows, change in zip(np.split(stored, len(changes)), changes, strict=True):
        source, change = tensor, change or Change("")
        if change.replacement:
            source, rows = change.replacement, np.atleast_1d(read_finite(change.replacement))
        factors = change.factors() if change.factors else None
        lengths = read_finite(change.magnitude).reshape(-1, 1) if change.magnitude else None
        count = max(1, _SLAB_ELEMENTS * len(stored) // int(np.prod(tensor.shape)))
        for first in range(0, len(rows), count):
            some = slice(first, first + count)
            floats = as_floats(rows[some], source).reshape(len(rows[some]), -1)
            if factors:
                floats = floats + factors[0][some] @ factors[1]
            if lengths is not None:
                floats *= lengths[some].astype(float) / np.linalg.norm(floats, axis=1)[:, None]
            slabs.append(_narrowed(floats.astype(np.float32), dtype))
    merged = np.concatenate(slabs)
    return merged.reshape((*tensor.shape[:-1], -1) if dtype in BLOCK_TYPES else tensor.shape)


def _narrowed(floats: Array, dtype: Dtype) -> Array:
    if dtype in FLOAT_TYPES:
        return floats.astype(FLOAT_TYPES[dtype], copy=False)
    import gguf  # Most starts do without it.

    blocks: Array = gguf.quantize(floats, gguf.GGMLQuantizationType[dtype])
    return blocks.view(BLOCK_TYPES[dtype].dtype)
