"""What a drafter takes from its target: the two tables of the vocabulary, and the layers' count."""

from dataclasses import dataclass

import torch

from rorqual.backends.ops import Matrix, Model, SelfDrafting
from rorqual.backends.tracer import embedding_of, trace
from rorqual.core.errors import StartupError
from rorqual.models.loaders.tensors import as_floats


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

    def tables(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Read the embedding, and the head with the scale of the logits in it."""
        embedding = _read(self.embedding)
        head = embedding if self.head is self.embedding else _read(self.head)
        return embedding, head if self.logit_scale == 1 else head * self.logit_scale


def _read(table: Matrix) -> torch.Tensor:
    (part,) = table.parts
    return torch.from_numpy(as_floats(part.read(), part))
