"""What a drafter takes from its target: the two tables of the vocabulary, and the layers' count."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from rorqual.backends.blocks import BLOCK_TYPES
from rorqual.backends.cpu import STEP_TOKENS, CpuBackend
from rorqual.backends.ops import Matrix, Model, Ops, SelfDrafting, T
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions


@dataclass(frozen=True, slots=True)
class Target:
    network: Model
    layers: int
    embedding: Matrix
    head: Matrix
    logit_scale: float

    @classmethod
    def of(cls, network: Model) -> "Target":
        """Found by watching a forward pass, so that every family has them alike."""
        if isinstance(network, SelfDrafting):
            raise StartupError("this family of models takes only the drafter in its own checkpoint")
        trace = _Trace()
        outputs = network.forward(cast(Ops[_Call], trace))
        embed, last = next(call for call in trace.calls if call.name == "embed"), outputs.logits
        if last.name != "linear" or last.arguments[1].biases:
            raise StartupError("a drafter needs a model whose logits are a plain linear map")
        scale = last.options.get("scale", 1.0)
        return cls(network, len(outputs.layers), embed.arguments[0], last.arguments[1], scale)

    def tables(self, options: EngineOptions) -> tuple[torch.Tensor, torch.Tensor]:
        """The embedding, and the head with the scale of the logits in it."""
        embedding = self._read(self.embedding, options)
        head = embedding if self.head is self.embedding else self._read(self.head, options)
        return embedding, head if self.logit_scale == 1 else head * self.logit_scale

    def _read(self, table: Matrix, options: EngineOptions) -> torch.Tensor:
        (part,) = table.parts
        if part.dtype not in BLOCK_TYPES:
            return torch.from_numpy(part.read().astype(np.float32))
        with closing(CpuBackend(self.network, options)) as backend:  # Its kernels decode blocks.
            stage = backend.stage(_Lookup(table), STEP_TOKENS, causal=True)
            parts = torch.split(torch.arange(table.outputs), STEP_TOKENS)
            return torch.cat([torch.tensor(stage.run(ids.tolist())[0]) for ids in parts])


@dataclass(frozen=True, slots=True)
class _Lookup:
    table: Matrix

    def forward(self, ops: Ops[T]) -> list[T]:
        return [ops.embed(self.table)]


@dataclass(frozen=True, slots=True, eq=False)
class _Call:
    name: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class _Trace:
    """Operations whose results are their own calls."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []

    def __getattr__(self, name: str) -> Callable[..., _Call]:
        def note(*arguments: Any, **options: Any) -> _Call:
            self.calls.append(_Call(name, arguments, options))
            return self.calls[-1]

        return note
