"""The training loop, which saves its state as it goes."""

import io
import math
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from rorqual.core.errors import StartupError
from rorqual.train.examples import Example
from rorqual.train.first_weights import initialise
from rorqual.train.muon import Muon
from rorqual.train.network import Drafter
from rorqual.train.objective import ANCHORS, CandidateSampler, score
from rorqual.train.progress import Progress
from rorqual.train.recipe import Recipe
from rorqual.train.work import write_whole

SAVE_SECONDS = 60.0

_BATCH = 8  # Replies.
_MATRIX_RATE, _MARKOV_RATE, _OTHER_RATE = 0.02, 0.005, 0.01
_WARM_UP, _COOL_DOWN = 0.03, 0.6  # Shares of the steps.
_SAMPLE = 32  # Replies.


class Fitting:
    """The training loop. Steps are seeded by number, so a resumed run repeats an unbroken one."""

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
        if not (done := self._restore(saved) if saved.exists() else 0):
            initialise(self._drafter, self._replies, self._vocabulary, self._sample)
        progress, saved_at = Progress("steps", len(self._batches), done), time.monotonic()
        for step in range(done, len(self._batches)):
            note = self._step(step)
            if step + 1 == len(self._batches) or time.monotonic() - saved_at >= SAVE_SECONDS:
                self._save(saved, step + 1)
                saved_at = time.monotonic()
            progress.advance(note)
        self._drafter.requires_grad_(False)
        self._drafter.fc.weight.mul_(self._scale)

    def _step(self, step: int) -> str:
        torch.manual_seed(self._seed + 1_000_003 * (step + 1))
        batch = self._batches[step]
        anchors = sum(min(ANCHORS, len(example.reply.anchors)) for example in batch)
        loss = accepted = 0.0
        for example in batch:
            features, final = example.load()
            features *= self._scale
            scored = score(self._drafter, example.reply, features, final, self._vocabulary)
            torch.autograd.backward(scored.loss / anchors)
            loss, accepted = loss + scored.loss.item(), accepted + scored.accepted
        if not math.isfinite(loss):
            raise StartupError(f"the loss is {loss} at step {step + 1}; try another --seed")
        torch.nn.utils.clip_grad_norm_(self._weights.values(), 1.0)
        share = (step + 0.5) / len(self._batches)
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                peak = group.setdefault("peak", group["lr"])
                group["lr"] = peak * min(share / _WARM_UP, 1, (1 - share) / _COOL_DOWN)
            optimiser.step()
            optimiser.zero_grad(set_to_none=False)
        return f"loss {loss / anchors:.2f}, {accepted / anchors:.2f} drafts accepted"

    def _save(self, path: Path, done: int) -> None:
        optimisers = [each.state_dict() for each in self._optimisers]
        torch.save((done, self._weights, optimisers), buffer := io.BytesIO())
        write_whole(path, buffer.getvalue())

    def _restore(self, path: Path) -> int:
        done, weights, optimisers = torch.load(path, weights_only=True)
        self._drafter.load_state_dict(weights, strict=False)
        for optimiser, state in zip(self._optimisers, optimisers, strict=True):
            optimiser.load_state_dict(state)
        return int(done)


def _optimisers(weights: dict[str, torch.nn.Parameter]) -> list[torch.optim.Optimizer]:
    markov = [w for name, w in weights.items() if name.startswith("markov")]
    rest = [w for name, w in weights.items() if not name.startswith("markov")]
    matrices = [w for w in rest if w.ndim == 2 and len(w) > 1]
    others = [w for w in rest if w.ndim == 1 or len(w) == 1]
    groups = [{"params": markov, "lr": _MARKOV_RATE}, {"params": others, "lr": _OTHER_RATE}]
    return [Muon(matrices, _MATRIX_RATE), torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)]
