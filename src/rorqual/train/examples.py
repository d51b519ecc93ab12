"""Replies with the target's hidden states, which are computed once and kept on disk."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from rorqual.backends.cpu import CpuBackend
from rorqual.backends.ops import Model, Ops, T
from rorqual.core.options import EngineOptions
from rorqual.train.progress import Progress
from rorqual.train.replies import Reply
from rorqual.train.work import WorkFolder, write_whole


@dataclass(frozen=True, slots=True)
class Example:
    reply: Reply
    path: Path

    def load(self) -> tuple[Tensor, Tensor]:
        """Read the features of all tokens but the last, and the final states at the anchors."""
        stored = safetensors.torch.load(self.path.read_bytes())
        return stored["features"].float(), stored["final"].float()


@dataclass(frozen=True, slots=True)
class _Taps:
    network: Model
    layer_ids: Sequence[int]

    def forward(self, ops: Ops[T]) -> list[T]:
        outputs = self.network.forward(ops)
        return [*(outputs.layers[each] for each in self.layer_ids), outputs.final]


def make_examples(
    network: Model,
    options: EngineOptions,
    replies: Sequence[Reply],
    layer_ids: Sequence[int],
    work: WorkFolder,
) -> list[Example]:
    examples = [Example(reply, work.path("states", reply, layer_ids)) for reply in replies]
    missing = [example for example in examples if not example.path.exists()]
    progress = Progress("hidden states", len(examples), len(examples) - len(missing))
    if not missing:
        return examples
    with closing(CpuBackend(network, options)) as backend:
        longest = max(len(example.reply.tokens) for example in missing)
        runner = backend.load_encoder(_Taps(network, layer_ids), longest, causal=True)
        for example in missing:
            *layers, final = map(torch.from_numpy, runner.run(list(example.reply.tokens[:-1])))
            states = {"features": torch.cat(layers, 1), "final": final[example.reply.start :]}
            # Not float16, whose range some models' states exceed.
            halved = {name: each.bfloat16() for name, each in states.items()}
            write_whole(example.path, safetensors.torch.save(halved))
            progress.advance()
    return examples
