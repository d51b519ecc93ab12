"""Walking through replies as the engine does: each anchor follows the drafts last accepted."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from rorqual.backends.step import RECENT
from rorqual.train.examples import Example
from rorqual.train.network import Drafter
from rorqual.train.progress import Progress
from rorqual.train.replies import Reply

_TOGETHER = 25  # Replies that share a reading of the head.


@dataclass(frozen=True, slots=True)
class Rounds:
    confidence_inputs: Tensor  # [rounds, block, width]
    accepted: Tensor  # [rounds]: drafts.
    tokens: int  # That the rounds gave, the target's own included.

    @property
    def tokens_per_round(self) -> float:
        return self.tokens / len(self.accepted)

    @property
    def survived(self) -> Tensor:
        """[rounds, block]: whether a draft, and so all before it, was accepted."""
        return (torch.arange(self.confidence_inputs.shape[1]) < self.accepted[:, None]).float()


def walk(drafter: Drafter, examples: Sequence[Example], what: str) -> Rounds:
    """Walk the replies with greedy drafts from the small vocabulary, verifying them all."""
    progress = Progress(what, len(examples))
    inputs, accepted = [], []
    for first in range(0, len(examples), _TOGETHER):
        group = examples[first : first + _TOGETHER]
        walking = [(each.reply, _states(drafter, each), each.reply.start) for each in group]
        while walking:
            states = torch.stack([of_all[at - reply.start] for reply, of_all, at in walking])
            own = [reply.tokens[: at + 1][-RECENT:] for reply, _, at in walking]
            drafts = drafter.draft(states, torch.tensor([each[-1] for each in own]), own)
            inputs.append(drafter.confidence_inputs(states, drafts[:, :-1]))
            walked, walking = walking, []
            for (reply, of_all, at), drafted in zip(walked, drafts[:, 1:].tolist(), strict=True):
                accepted.append(_agreeing(drafted, reply.tokens[at + 1 :]))
                if (following := at + accepted[-1] + 1) in reply.anchors:
                    walking.append((reply, of_all, following))
                else:
                    progress.advance()
    tokens = sum(len(example.reply.anchors) for example in examples)
    return Rounds(torch.cat(inputs), torch.tensor(accepted), tokens)


def markov_baseline(trained_on: Sequence[Reply], replies: Sequence[Reply], block: int) -> float:
    """Give tokens per round for a Markov head alone.

    It drafts each token's commonest successor, as a head of full rank does once it has converged.
    """
    successors: dict[int, Counter[int]] = defaultdict(Counter)
    overall: Counter[int] = Counter()
    for reply in trained_on:
        for token, successor in pairwise(reply.tokens[reply.start :]):
            successors[token][successor] += 1
            overall[successor] += 1
    best = {token: counts.most_common(1)[0][0] for token, counts in successors.items()}
    commonest, rounds = overall.most_common(1)[0][0], 0
    for reply in replies:
        at = reply.start
        while at in reply.anchors:
            # Up to the first mistake, the drafts follow the reply's own tokens.
            drafted = [best.get(token, commonest) for token in reply.tokens[at : at + block]]
            at += _agreeing(drafted, reply.tokens[at + 1 :]) + 1
            rounds += 1
    return sum(len(reply.anchors) for reply in replies) / rounds


def _states(drafter: Drafter, example: Example) -> Tensor:
    (features, _), tokens = example.load(), torch.tensor(example.reply.tokens)
    parts = torch.split(torch.tensor(example.reply.anchors), 256)  # Bounds attention's memory.
    return torch.cat([drafter(features, tokens[positions], positions) for positions in parts])


def _agreeing(drafted: Sequence[int], actual: Sequence[int]) -> int:
    pairs = list(zip(drafted, actual, strict=False))
    return next((i for i, (draft, token) in enumerate(pairs) if draft != token), len(pairs))
