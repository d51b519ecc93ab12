"""DSpark's loss, over a sample of the vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, embedding

from rorqual.train.network import Drafter, MarkovHead
from rorqual.train.replies import Reply

ANCHORS = 64  # Sampled from a reply each time that it is seen.

_CROSS_ENTROPY, _DISTANCE = 0.1, 0.9
_COMMON, _SAMPLED = 768, 512


@dataclass(frozen=True, slots=True)
class Candidates:
    """The tokens whose logits are computed. A whole head would cost several times all the rest."""

    ids: Tensor  # Rising, as far as `certain`.
    certain: int  # So many were taken for sure, and the others sampled.
    log_weights: Tensor  # For how many tokens each one stands.

    def places(self, tokens: Tensor) -> Tensor:
        return torch.searchsorted(self.ids[: self.certain], tokens.contiguous())


class CandidateSampler:
    def __init__(self, replies: Sequence[Reply], size: int, mask_token: int) -> None:
        generated = torch.tensor(
            [each for reply in replies for each in reply.tokens[reply.start :]]
        )
        self.counts = generated.bincount(minlength=size)
        self._always = torch.zeros(size, dtype=torch.bool)
        self._always[self.counts.argsort(descending=True, stable=True)[:_COMMON]] = True
        self._always[mask_token] = True  # Where the tables are tied, a row favours its own input.

    def sample(self, tokens: Tensor) -> Candidates:
        """Take the common tokens and the given ones, and a sample that stands for all others.

        Weighted so, the sum of a softmax is unbiased, and tokens that no reply holds are kept down.
        """
        taken = self._always.index_fill(0, tokens, True)
        certain, others = taken.nonzero()[:, 0], (~taken).nonzero()[:, 0]
        if len(others) <= _SAMPLED:
            return Candidates(torch.arange(len(taken)), len(taken), torch.zeros(len(taken)))
        # Half the samples go by frequency, since those tokens are the likelier mistakes.
        counts = self.counts[others] + 1e-9
        chances = (counts / counts.sum() + 1 / len(others)) / 2
        sampled = chances.multinomial(_SAMPLED, replacement=True)
        log_weights = torch.cat([torch.zeros(len(certain)), -(_SAMPLED * chances[sampled]).log()])
        return Candidates(torch.cat([certain, others[sampled]]), len(certain), log_weights)


@dataclass(frozen=True, slots=True)
class Score:
    """Sums over a reply's anchors."""

    loss: Tensor
    accepted: int


def score(
    drafter: Drafter, reply: Reply, features: Tensor, final: Tensor, vocabulary: CandidateSampler
) -> Score:
    block, tokens = drafter.shape.block_size, torch.tensor(reply.tokens)
    positions = reply.start + torch.randperm(len(reply.anchors))[:ANCHORS]
    rows = positions[:, None] + torch.arange(block)
    inside = rows < reply.anchors.stop
    rows = rows.clamp(max=reply.anchors.stop - 1)
    candidates = vocabulary.sample(tokens)
    previous, wanted = tokens[rows], candidates.places(tokens[rows + 1])

    states = drafter(features[: positions.max()], tokens[positions], positions)
    head = drafter.lm_head(candidates.ids)
    logits = states @ head.T + _bias(drafter.markov_head, previous, candidates)
    log_q = (logits + candidates.log_weights).log_softmax(-1)
    read, order = torch.unique(rows, return_inverse=True)
    p = (final[read - reply.start] @ head[: candidates.certain].T).softmax(-1)[order]
    surprise = -log_q.gather(-1, wanted[..., None])[..., 0]
    distance = 2 - 2 * torch.minimum(log_q[..., : candidates.certain].exp(), p).sum(-1)

    # The engine accepts a draft that equals the target's token, and only after accepted ones.
    right = (logits.argmax(-1) == wanted) & inside
    accepted = right.cumprod(1)
    reached = torch.cat([torch.ones_like(accepted[:, :1]), accepted[:, :-1]], 1)
    confidence = binary_cross_entropy_with_logits(
        drafter.confidence_logits(states, previous), right.float(), reduction="none"
    )
    losses = _CROSS_ENTROPY * surprise + _DISTANCE * distance + reached * confidence
    weights = inside * torch.exp(-torch.arange(block) / block)
    return Score((weights * losses).sum(), int(accepted.sum()))


def markov_loss(markov: MarkovHead, pairs: Tensor, vocabulary: CandidateSampler) -> Tensor:
    """Give the cross-entropy of the head alone, on [count, 2] tokens and their successors."""
    previous, following = pairs.unbind(1)
    candidates = vocabulary.sample(following)
    logits = _bias(markov, previous, candidates) + candidates.log_weights
    return cross_entropy(logits, candidates.places(following))


def _bias(markov: MarkovHead, previous: Tensor, candidates: Candidates) -> Tensor:
    outputs = embedding(candidates.ids, markov.markov_w2.weight, sparse=True)
    return markov.markov_w1(previous) @ outputs.T
