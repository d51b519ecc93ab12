"""An adapter's tensors, sorted by the tensors of the base model that they change."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NoReturn

import numpy as np

from rorqual.backends.blocks import Array, read_finite
from rorqual.backends.ops import Tensor
from rorqual.core.errors import StartupError
from rorqual.models.loaders.arrays import FLOAT_TYPES
from rorqual.models.loaders.lora.config import LoraConfig
from rorqual.models.loaders.safetensors import Shard
from rorqual.models.loaders.sources import ADAPTER_CONFIG, locate

_WEIGHTS = "adapter_model.safetensors"
_ROLE = re.compile(
    r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight|(\.bias))?"
)
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")
# An adapter names modules as transformers runs them, and a checkpoint as they were first published.
_SPELLINGS = {
    r"^((base_model|model|language_model|backbone)\.)+": "",
    r"^vision_tower\.vision_model\.": "vision_tower.",
    r"^embeddings?\.": "embed_tokens.",
    r"_moe\.input_linear\.weight$": "_moe.experts.gate_up_proj",
    r"_moe\.(gate|up)_linear\.weight$": r"_moe.experts.\1_proj",
    r"_moe\.output_linear\.weight$": "_moe.experts.down_proj",
    r"\.self_attn\.g_proj\.": ".self_attn.gate_proj.",
    r"\.router\.layer\.": ".router.",
    r"(\.experts(\.\d+)?)\.w1\b": r"\1.gate_proj",
    r"(\.experts(\.\d+)?)\.w3\b": r"\1.up_proj",
    r"(\.experts(\.\d+)?)\.w2\b": r"\1.down_proj",
}
# The stacks of experts, in the order in which PEFT wraps them, and the maps that each one holds.
STACKS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "gate_proj": ("gate_proj",),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}


def canonical(name: str) -> str:
    """Give the name that a tensor has in adapters and checkpoints alike."""
    for spelling, usual in _SPELLINGS.items():
        name = re.sub(spelling, usual, name)
    return name


@dataclass
class Change:
    """What an adapter does to one tensor: it replaces it, adds to it and scales its rows."""

    name: str  # Of one of the adapter's tensors, for errors.
    shapes: set[tuple[int, ...]] = field(default_factory=set)  # All must be the tensor's.
    replacement: Tensor | None = None
    factors: Callable[[], tuple[Array, Array]] | None = None  # Their product is added.
    magnitude: Tensor | None = None  # DoRA's length for each row.


class Adapter:
    def __init__(self, name: str, *, interleaved: bool) -> None:
        """The model's fused experts may have their gate and up outputs `interleaved`."""
        self.name, self.interleaved = name, interleaved
        self.config, self.file = _fetch(name)
        self.changes: dict[str, Change] = {}  # By canonical name. Each expert's map has its own.
        self._read = lru_cache(4)(read_finite)  # A stack's factors serve expert after expert.
        modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for tensor in _tensors_in(self.file):
            path = tensor.name.removeprefix("base_model.model.")
            if role := _ROLE.fullmatch(path):
                modules[role[1]][role[2] + (role[3] or "")] = tensor
            elif ".original_module." not in path:  # That is the base model's own, and is not run.
                self._change(_WRAPPERS.sub("", path), tensor, tensor.shape).replacement = tensor
        for module, parts in modules.items():
            self._add_module(module, parts)
        if not self.changes:
            raise StartupError(f"{self.file} holds no tensor")

    def refuse(self, tensor: str, fault: str) -> NoReturn:
        raise StartupError(f"{self.name}: the adapter's tensor {tensor:.200} {fault}")

    def _change(self, target: str, tensor: Tensor, shape: tuple[int, ...]) -> Change:
        change = self.changes.setdefault(canonical(target), Change(tensor.name))
        change.shapes.add(shape)
        return change

    def _add_module(self, module: str, parts: dict[str, Tensor]) -> None:
        some = next(iter(parts.values()))
        is_table, is_stack = "embedding_A" in parts, re.search(r"\.experts(\.base_layer)*$", module)
        needed = {"embedding_A", "embedding_B"} if is_table else {"A", "B"}
        if self.config.use_dora:
            if is_table or is_stack:
                self.refuse(some.name, "is DoRA, which is supported only on linear modules")
            needed.add("magnitude_vector")
        if parts.keys() - (set() if is_table or is_stack else {"B.bias"}) != needed:
            self.refuse(some.name, f"must come with exactly lora_{', lora_'.join(sorted(needed))}")
        if is_stack:
            return self._add_stack(module, parts["A"], parts["B"])
        key = f"{module}.weight" if self.config.targets(f"{module}.weight") else module
        a, b = (parts[f"embedding_{each}" if is_table else each] for each in "AB")
        scale = self.config.scale(key)
        self._check_rank(a, b, self.config.rank(key))

        def factors() -> tuple[Array, Array]:
            left, right = (_floats(read_finite(each)).reshape(each.shape[0], -1) for each in (b, a))
            return (right.T * scale, left.T) if is_table else (left * scale, right)

        shape = (a.shape[1], b.shape[0]) if is_table else (b.shape[0], *a.shape[1:])
        change = self._change(f"{module}.weight", a, shape)
        change.factors, change.magnitude = factors, parts.get("magnitude_vector")
        if change.magnitude and np.prod(change.magnitude.shape) != b.shape[0]:
            self.refuse(change.magnitude.name, f"must have {b.shape[0]} values")
        if bias := parts.get("B.bias"):
            self._change(f"{module}.bias", bias, bias.shape).factors = lambda: (
                _floats(read_finite(bias))[:, None],
                np.full((1, 1), scale),
            )
        return None

    def _add_stack(self, wrapped: str, a: Tensor, b: Tensor) -> None:
        """Add the changes to a stack of experts. Each further stack wraps those before it."""
        module, depth = wrapped.replace(".base_layer", ""), wrapped.count(".base_layer")
        stacks = [each for each in STACKS if self.config.targets(f"{module}.{each}")]
        if depth >= len(stacks):
            self.refuse(a.name, "belongs to none of target_parameters")
        key = f"{module}.{(stack := stacks[-1 - depth])}"
        rank, scale, maps = self.config.rank(key), self.config.scale(key), STACKS[stack]
        count = max(a.shape[0] // rank, 1) if a.shape else 1
        self._check_rank(a, b, rank * count)
        rows = b.shape[0] // len(maps)

        def factors(expert: int, index: int) -> Callable[[], tuple[Array, Array]]:
            own = slice(index * rows, (index + 1) * rows)
            own = slice(index, None, len(maps)) if self.interleaved else own
            return lambda: (
                _floats(self._read(b)[own, expert::count]) * scale,
                _floats(self._read(a)[expert * rank : (expert + 1) * rank]),
            )

        for expert in range(count):
            for index, each in enumerate(maps):
                change = self._change(f"{module}.{expert}.{each}.weight", a, (rows, a.shape[1]))
                change.factors = factors(expert, index)

    def _check_rank(self, a: Tensor, b: Tensor, rank: int) -> None:
        if len(a.shape) < 2 or a.shape[0] != rank or b.shape[1:] != (rank, *[1] * len(a.shape[2:])):
            shapes = f"{list(a.shape)}, and its lora_B {list(b.shape)}"
            self.refuse(a.name, f"has shape {shapes}, but {ADAPTER_CONFIG} implies rank {rank}")


def _floats(array: Array) -> Array:
    """Widen to float64, whose sums round to the same weights in whatever order a BLAS adds."""
    return array.astype(np.float64)


def _fetch(name: str) -> tuple[LoraConfig, Path]:
    """Give the adapter's settings, and the path of its tensors."""
    source = locate(name, ADAPTER_CONFIG)
    if source.gguf not in (None, ADAPTER_CONFIG, _WEIGHTS):
        raise StartupError(f"lora must be the folder that PEFT saved, which {name} is not")
    if not (settings := source.fetch(ADAPTER_CONFIG)):
        raise StartupError(f"lora must be a PEFT adapter, but {name} has no {ADAPTER_CONFIG}")
    config = LoraConfig.read(settings)
    if not (weights := source.fetch(_WEIGHTS)):
        raise StartupError(f"{name} has no {_WEIGHTS}; a .bin file must first be converted")
    return config, weights


def _tensors_in(path: Path) -> list[Tensor]:
    try:
        with path.open("rb") as file:
            shard = Shard(path, file, path.stat().st_size)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    tensors = [shard.tensor(name) for name in shard.entries]
    for tensor in tensors:
        if tensor.dtype not in FLOAT_TYPES or 0 in tensor.shape:
            raise StartupError(f"{path}: tensor {tensor.name:.200} holds no floats")
    return tensors
