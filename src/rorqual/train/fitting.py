"""A drafter's training: its batches, optimisers and steps."""

from collections.abc import Sequence
from pathlib import Path

import torch

from rorqual.train.examples import Example
from rorqual.train.first_weights import initialise
from rorqual.train.muon import Muon
from rorqual.train.network import Drafter
from rorqual.train.objective import ANCHORS, CandidateSampler, score
from rorqual.train.recipe import Recipe
from rorqual.train.steps import Steps

_BATCH = 8  # Replies.
_MATRIX_RATE, _MARKOV_RATE, _OTHER_RATE = 0.02, 0.005, 0.01
_SAMPLE = 32  # Replies.


class Fitting:
    """The training of one drafter on its examples."""

    def __init__(self, drafter: Drafter, examples: Sequence[Example], recipe: Recipe) -> None:
        self._drafter, self._seed = drafter, recipe.seed
        self._replies, shape = [each.reply for each in examples], drafter.shape
        self._vocabulary = CandidateSampler(self._replies, shape.vocab_size, shape.mask_token_id)
        # Not the first token, whose states are far larger than any other's.
        sample = torch.cat([example.load()[0][1:] for example in examples[:_SAMPLE]])
        # It evens out the channels, whose sizes differ a hundredfold, and ends up within `fc`.
        self._scale = (sample.square().mean(0) + 1e-12).rsqrt()
        self._sample = sample * self._scale
        order = torch.cat([torch.randperm(len(examples)) for _ in range(recipe.epochs)])
        self._batches = [
            [examples[i] for i in batch.tolist()] for batch in torch.split(order, _BATCH)
        ]
        self._weights = {n: w for n, w in drafter.named_parameters() if w.requires_grad}
        for weight in self._weights.values():  # The Markov head's sparse gradients add up in these.
            weight.grad = torch.zeros_like(weight)
        self._optimisers = _optimisers(self._weights)

    def run(self, saved: Path) -> None:
        if not saved.exists():
            initialise(self._drafter, self._replies, self._vocabulary, self._sample)
        steps = Steps(self._weights, self._optimisers, len(self._batches), self._seed, saved)
        steps.run(self._backward)
        self._drafter.requires_grad_(False)
        self._drafter.fc.weight.mul_(self._scale)

    def _backward(self, step: int) -> tuple[float, str]:
        batch = self._batches[step]
        anchors = sum(min(ANCHORS, len(example.reply.anchors)) for example in batch)
        loss = accepted = 0.0
        for example in batch:
            features, final = example.load()
            features *= self._scale
            scored = score(self._drafter, example.reply, features, final, self._vocabulary)
            torch.autograd.backward(scored.loss / anchors)
            loss, accepted = loss + scored.loss.item(), accepted + scored.accepted
        return loss, f"loss {loss / anchors:.2f}, {accepted / anchors:.2f} drafts accepted"


def _optimisers(weights: dict[str, torch.nn.Parameter]) -> list[torch.optim.Optimizer]:
    markov = [w for name, w in weights.items() if name.startswith("markov")]
    rest = [w for name, w in weights.items() if not name.startswith("markov")]
    matrices = [w for w in rest if w.ndim == 2 and len(w) > 1]
    others = [w for w in rest if w.ndim == 1 or len(w) == 1]
    groups = [{"params": markov, "lr": _MARKOV_RATE}, {"params": others, "lr": _OTHER_RATE}]
    return [Muon(matrices, _MATRIX_RATE), torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)]
