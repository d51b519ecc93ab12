"""A drafter on PyTorch: nodes that join the target's steps, and a program of its own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.backends.drafts import (
    SmallVocabulary,
    block_size,
    block_step,
    draft_in_turn,
    read_blocks,
)
from rorqual.backends.ops import BlockDrafter, Drafter
from rorqual.backends.step import Anchor, DraftBlock, Step
from rorqual.backends.torch.batch import Batch
from rorqual.backends.torch.buffers import upload, upload_ids
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.executor import Program
from rorqual.backends.torch.graphs import shapes_for
from rorqual.backends.torch.kv_copier import KvCopier
from rorqual.backends.torch.operands import Weight
from rorqual.backends.torch.penalties import Penalties
from rorqual.backends.torch.runner import Runner
from rorqual.backends.torch.sampling import SampledTokens, choose
from rorqual.backends.torch.weights import Weights
from rorqual.backends.tracer import DrafterGraphs, states_of
from rorqual.core.events import Token

_ROWS = 256  # Of one pass.
_UNSCORED = -1e9  # Finite, since a softmax may meet a whole tile of them.


class _SmallHead:
    """A matrix with a row for each token, of which the frequent ones' are kept side by side."""

    def __init__(self, weight: Weight, frequent: Tensor) -> None:
        [self._part], self._bias = weight.parts, weight.bias
        self._frequent = self._rows(frequent)

    def among(self, ids: Tensor) -> Callable[[Tensor], Tensor]:
        """Give the map to the outputs for some ids, which begin with the frequent ones."""
        tables = self._frequent, self._rows(ids[len(self._frequent) :])
        bias = 0 if self._bias is None else self._bias[0, ids]
        return lambda x: torch.cat([x.to(each) @ each.T for each in tables], 1).float() + bias

    def _rows(self, ids: Tensor) -> Tensor:
        return self._part.floats(0, ids).to(self._part.dtype)


class _Scored(NamedTuple):
    """The tokens that a pass scores."""

    ids: Tensor
    allowed: Tensor  # [anchors, ids]
    vocab_size: int

    def spread(self, scores: Tensor) -> Tensor:
        """Make whole rows of logits, since a token's noise goes by its id."""
        logits = scores.new_full((len(scores), self.vocab_size), _UNSCORED)
        return logits.index_copy_(1, self.ids, scores.where(self.allowed, _UNSCORED))


class Drafting:
    def __init__(self, drafter: Drafter, graphs: DrafterGraphs) -> None:
        self._of_blocks = drafter if isinstance(drafter, BlockDrafter) else None  # A slow test.
        self.block = block_size(drafter)
        *body, head = graphs.block
        states, self._matrix, self._scale, _ = head.arguments
        self._program = Program(body, [states, graphs.outputs.final])
        self._vocabulary = SmallVocabulary(drafter, self._matrix.outputs)
        self._frequent = np.flatnonzero(self._vocabulary.frequent)
        self.context, self.states = graphs.context, states_of(graphs.context)
        self.used = (graphs.context, graphs.block, self._of_blocks and self._of_blocks.markov)

    def copy_rows(self, device: Device, weights: Weights) -> None:
        """Copy the frequent tokens' rows of the heads, before the cache takes what is left."""
        frequent = upload_ids(device, self._frequent.tolist())
        self._head = _SmallHead(weights[self._matrix], frequent)
        if self._of_blocks:
            self._markov_head = _SmallHead(weights[self._of_blocks.markov.head], frequent)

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
        if not (drafter := self._of_blocks):
            return draft_in_turn(anchors, self._copier.drafts_from, self._sample)
        most = _ROWS // self.block
        some = (anchors[i : i + most] for i in range(0, len(anchors), most))
        return [
            block
            for tokens, log_odds in [self._queue(drafter, each) for each in some]
            for block in read_blocks(drafter, tokens.flatten().tolist(), log_odds.tolist())
        ]

    def _scored(self, anchors: Sequence[Anchor]) -> _Scored:
        allowed = np.stack([self._vocabulary.of(anchor) for anchor in anchors])
        own = np.flatnonzero(allowed.any(0) & ~self._vocabulary.frequent)
        ids = np.concatenate([self._frequent, own]).astype(np.int32)
        sent = upload(self._device, {"ids": ids, "allowed": allowed[:, ids].astype(np.uint8)})
        return _Scored(sent["ids"].long(), sent["allowed"].bool(), allowed.shape[1])

    def _sample(self, step: Step, anchors: Sequence[Anchor]) -> list[Token]:
        """Run a pass of one token for each sequence, and wait for the tokens that follow."""
        device, requests = self._device, step.logits_requests
        batch = Batch(step.chunks, range(len(requests)))
        states, _ = self._runner.forward(batch, self._copier.pending_loads(step))
        scored = self._scored(anchors)
        logits = scored.spread(self._scale * self._head.among(scored.ids)(states))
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
        normed, final = self._runner.forward(batch, self._copier.pending_loads(step))
        table, scored = self._weights[markov.table], self._scored(anchors)
        base = self._scale * self._head.among(scored.ids)(normed)
        bias_of = self._markov_head.among(scored.ids)
        tokens = [upload_ids(device, [anchor.token for anchor in anchors])]
        embedded, ids = [], [0] * len(requests)
        for k in range(block):
            embedded.append(table.look_up(tokens[-1]))
            biased = scored.spread(base[k::block] + bias_of(embedded[-1]))
            positions = [anchor.position + k + 1 for anchor in anchors]
            biased = self._penalties.apply(biased, requests[::block], ids, tokens[-1].view_as)
            tokens.append(choose(device, biased, requests[::block], positions))
        states = torch.cat([final.float(), torch.stack(embedded, 1).flatten(0, 1)], 1)
        confidence = self._weights.vector(markov.confidence)
        return torch.stack(tokens[1:], 1), (states * confidence[:-1]).sum(1) + confidence[-1]
