"""What a drafter takes from its target: the two tables of the vocabulary, and the layers' count."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from rorqual.backends.blocks import BLOCK_TYPES
from rorqual.backends.cpu import STEP_TOKENS, CpuBackend
from rorqual.backends.ops import Matrix, Model, Ops, SelfDrafting, T
from rorqual.backends.tracer import embedding_of, trace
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
        """Find the tables in the model's graph, which works for every family."""
        if isinstance(network, SelfDrafting):
            raise StartupError("this family of models takes only the drafter in its own checkpoint")
        graph, outputs = trace(network.forward)
        last = next(node for node in graph if outputs.logits in node.results)
        if last.name != "linear" or last.arguments[1].biases:
            raise StartupError("a drafter needs a model whose logits are a plain linear map")
        _, head, scale, _ = last.arguments
        return cls(network, len(outputs.layers), embedding_of(graph), head, scale)

    def tables(self, options: EngineOptions) -> tuple[torch.Tensor, torch.Tensor]:
        """Read the embedding, and the head with the scale of the logits in it."""
        embedding = self._read(self.embedding, options)
        head = embedding if self.head is self.embedding else self._read(self.head, options)
        return embedding, head if self.logit_scale == 1 else head * self.logit_scale

    def _read(self, table: Matrix, options: EngineOptions) -> torch.Tensor:
        (part,) = table.parts
        if part.dtype not in BLOCK_TYPES:
            return torch.from_numpy(part.read().astype(np.float32))
        with closing(CpuBackend(self.network, options)) as backend:  # Its kernels decode blocks.
            runner = backend.load_encoder(_Lookup(table), STEP_TOKENS, causal=True)
            parts = torch.split(torch.arange(table.outputs), STEP_TOKENS)
            return torch.cat([torch.tensor(runner.run(ids.tolist())[0]) for ids in parts])


@dataclass(frozen=True, slots=True)
class _Lookup:
    table: Matrix

    def forward(self, ops: Ops[T]) -> list[T]:
        return [ops.embed(self.table)]
