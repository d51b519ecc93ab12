"""What a file's header says of its network. Its methods raise `ValueError` for bad settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rorqual.backends.ops import Tensor

Json = dict[str, Any]


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    prefix: str  # Of the settings' keys: the architecture's name.

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.prefix}.{key}", default)

    def under(self, group: str) -> Json:
        start = f"{self.prefix}.{group}."
        return {k.removeprefix(start): v for k, v in self.metadata.items() if k.startswith(start)}

    def renamed(self, names: Mapping[str, str]) -> Json:
        """Give those of these settings that the file has, each under its name in a config."""
        return {name: value for key, name in names.items() if (value := self.get(key)) is not None}

    def require(self, key: str, default: Any = None) -> Any:
        if (value := self.get(key, default)) is None:
            raise ValueError(f"it lacks the setting {self.prefix}.{key}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        """Give a size. Where each layer has its own, give the first that is not zero."""
        value = self.require(key, default)
        if isinstance(value, list):
            value = next(filter(None, value), default)
        if type(value) is not int or value < 1:
            fault = f"must be a whole number from 1 up, not {value!r:.40}"
            raise ValueError(f"{self.prefix}.{key} {fault}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if not isinstance(value := self.require(key, default), int | float):
            raise ValueError(f"{self.prefix}.{key} must be a number, not {value!r:.40}")
        return value

    def for_each_layer(self, key: str) -> list[int]:
        """Give a setting that a file states once, or for each layer."""
        value = self.require(key)
        values = value[: self.layers] if isinstance(value, list) else [value] * self.layers
        if len(values) < self.layers or not all(isinstance(each, int) for each in values):
            raise ValueError(f"{self.prefix}.{key} must hold a whole number for each layer")
        return values

    @property
    def mtp_layers(self) -> int:
        return self.count("nextn_predict_layers") if self.get("nextn_predict_layers") else 0

    @property
    def layers(self) -> int:
        """The model's own, without those for multi-token prediction, which come last."""
        count = self.count("block_count") - self.mtp_layers
        if not 0 < count <= len(self.tensors):
            raise ValueError(f"it claims {count} layers, in {len(self.tensors)} tensors")
        return count

    @property
    def head_dim(self) -> int:
        implied = self.count("embedding_length") // self.count("attention.head_count")
        return self.count("attention.key_length", implied)

    def tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise ValueError(f"it lacks tensor {name}")
        return self.tensors[name]

    def layers_with(self, *names: str) -> list[bool]:
        """Say of each layer whether it has any of these tensors."""
        return [any(f"blk.{i}.{n}" in self.tensors for n in names) for i in range(self.layers)]

    def has(self, *names: str) -> bool:
        return any(self.layers_with(*names))
