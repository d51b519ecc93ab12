"""A drafter on PyTorch: nodes that join the target's steps, and a program of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rorqual.backends.drafts import block_step, read_blocks
from rorqual.backends.ops import Drafter
from rorqual.backends.step import Anchor, DraftBlock
from rorqual.backends.torch.batch import Batch
from rorqual.backends.torch.buffers import upload_ids
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.kv_copier import KvCopier
from rorqual.backends.torch.operands import Epilogue
from rorqual.backends.torch.runner import Program, Runner
from rorqual.backends.torch.sampling import choose
from rorqual.backends.torch.weights import Weights
from rorqual.backends.tracer import DrafterGraphs, states_of

_ROWS = 256  # Of one pass.


class Drafting:
    def __init__(self, drafter: Drafter, graphs: DrafterGraphs) -> None:
        self._drafter, self.block = drafter, len(drafter.markov.temperatures)
        self._program = Program(graphs.block, [graphs.outputs.logits, graphs.outputs.final])
        self.context, self.states = graphs.context, states_of(graphs.context)
        self.used = (graphs.context, graphs.block, drafter.markov)

    def start(self, device: Device, weights: Weights, cache: Cache, copier: KvCopier) -> None:
        self._device, self._weights, self._copier = device, weights, copier
        self._runner = Runner(self._program, device, weights, cache, _ROWS)

    def run(self, anchors: Sequence[Anchor]) -> list[DraftBlock]:
        most = _ROWS // self.block
        sampled = [self._queue(anchors[i : i + most]) for i in range(0, len(anchors), most)]
        return [
            block
            for tokens, log_odds in sampled
            for block in read_blocks(self._drafter, tokens.cpu().numpy(), log_odds.cpu().numpy())
        ]

    def _queue(self, anchors: Sequence[Anchor]) -> tuple[Tensor, Tensor]:
        """Queue a pass of blocks, and then the Markov head, which runs from left to right."""
        device, markov, block = self._device, self._drafter.markov, self.block
        step = block_step(self._drafter, self.states, anchors, self._copier.drafts_from)
        requests = step.logits_requests
        batch = Batch(step.chunks, range(len(requests)))
        logits, final = self._runner.forward(batch, self._copier.pending_loads(step))
        table, head = self._weights[markov.table], self._weights[markov.head]
        tokens = [upload_ids(device, [anchor.token for anchor in anchors])]
        embedded = []
        for k in range(block):
            embedded.append(table.floats(0, tokens[-1]).float())
            base = logits[k::block].clone(memory_format=torch.contiguous_format)
            biased = device.kernels.product(embedded[-1], head, Epilogue(residual=base))
            positions = [anchor.position + k + 1 for anchor in anchors]
            tokens.append(choose(device, biased, requests[::block], positions, tokens[-1].clone))
        states = torch.cat([final.float(), torch.stack(embedded, 1).flatten(0, 1)], 1)
        confidence = self._weights.vector(markov.confidence)
        return torch.stack(tokens[1:], 1), (states * confidence[:-1]).sum(1) + confidence[-1]
