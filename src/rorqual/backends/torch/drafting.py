"""A drafter on PyTorch: nodes that join the target's steps, and a program of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rorqual.backends.drafts import block_size, block_step, draft_in_turn, read_blocks
from rorqual.backends.ops import BlockDrafter, Drafter
from rorqual.backends.step import Anchor, DraftBlock, Step
from rorqual.backends.torch.batch import Batch
from rorqual.backends.torch.buffers import upload_ids
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.executor import Program
from rorqual.backends.torch.graphs import shapes_for
from rorqual.backends.torch.kv_copier import KvCopier
from rorqual.backends.torch.operands import Epilogue
from rorqual.backends.torch.penalties import Penalties
from rorqual.backends.torch.runner import Runner
from rorqual.backends.torch.sampling import SampledTokens, choose
from rorqual.backends.torch.weights import Weights
from rorqual.backends.tracer import DrafterGraphs, states_of
from rorqual.core.events import Token

_ROWS = 256  # Of one pass.


class Drafting:
    def __init__(self, drafter: Drafter, graphs: DrafterGraphs) -> None:
        self._drafter, self.block = drafter, block_size(drafter)
        self._program = Program(graphs.block, [graphs.outputs.logits, graphs.outputs.final])
        self.context, self.states = graphs.context, states_of(graphs.context)
        markov = drafter.markov if isinstance(drafter, BlockDrafter) else None
        self.used = (graphs.context, graphs.block, markov)

    def start(
        self,
        device: Device,
        weights: Weights,
        cache: Cache,
        copier: KvCopier,
        penalties: Penalties,
        pages: int,
    ) -> Runner:
        """Take the target's cache, whose block tables have up to so many pages."""
        self._device, self._weights, self._copier = device, weights, copier
        self._penalties = penalties
        self._runner = Runner(
            self._program,
            device,
            weights,
            cache,
            shapes_for(self._program.graph, _ROWS, _ROWS, pages),
        )
        return self._runner

    def run(self, anchors: Sequence[Anchor]) -> list[DraftBlock]:
        if not isinstance(drafter := self._drafter, BlockDrafter):
            return draft_in_turn(anchors, self._copier.drafts_from, self._sample)
        most = _ROWS // self.block
        some = (anchors[i : i + most] for i in range(0, len(anchors), most))
        return [
            block
            for tokens, log_odds in [self._queue(drafter, each) for each in some]
            for block in read_blocks(drafter, tokens.cpu().numpy(), log_odds.cpu().numpy())
        ]

    def _sample(self, step: Step) -> list[Token]:
        """Run a pass of one token for each sequence, and wait for the tokens that follow."""
        device, requests = self._device, step.logits_requests
        batch = Batch(step.chunks, range(len(requests)))
        logits, _ = self._runner.forward(batch, self._copier.pending_loads(step))
        ids, positions = zip(*((c.tokens[0], c.start + 1) for c in step.chunks), strict=True)
        penalised = self._penalties.apply(logits, requests, ids, self._runner.resolved)
        tokens = choose(device, penalised, requests, positions)
        sampled = SampledTokens(device, logits, tokens, requests)
        device.record_event().synchronize()
        return sampled.tokens()

    def _queue(self, drafter: BlockDrafter, anchors: Sequence[Anchor]) -> tuple[Tensor, Tensor]:
        """Queue a pass of blocks, and then the Markov head, which runs from left to right."""
        device, markov, block = self._device, drafter.markov, self.block
        step = block_step(drafter, self.states, anchors, self._copier.drafts_from)
        requests = step.logits_requests
        batch = Batch(step.chunks, range(len(requests)))
        logits, final = self._runner.forward(batch, self._copier.pending_loads(step))
        table, head = self._weights[markov.table], self._weights[markov.head]
        tokens = [upload_ids(device, [anchor.token for anchor in anchors])]
        embedded, ids = [], [0] * len(requests)
        for k in range(block):
            embedded.append(table.look_up(tokens[-1]))
            base = logits[k::block].clone(memory_format=torch.contiguous_format)
            biased = device.kernels.product(embedded[-1], head, Epilogue(residual=base))
            positions = [anchor.position + k + 1 for anchor in anchors]
            biased = self._penalties.apply(biased, requests[::block], ids, tokens[-1].view_as)
            tokens.append(choose(device, biased, requests[::block], positions))
        states = torch.cat([final.float(), torch.stack(embedded, 1).flatten(0, 1)], 1)
        confidence = self._weights.vector(markov.confidence)
        return torch.stack(tokens[1:], 1), (states * confidence[:-1]).sum(1) + confidence[-1]
