"""The training loop, which saves its state as it goes."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from rorqual.core.errors import StartupError
from rorqual.train.progress import Progress
from rorqual.train.work import writing_whole

SAVE_SECONDS = 60.0

_WARM_UP, _COOL_DOWN = 0.03, 0.6  # Shares of the steps.

# It adds a step's gradients to the weights, and gives the loss and a note on the progress.
Backward = Callable[[int], tuple[float, str]]


@dataclass(frozen=True, slots=True)
class Steps:
    """A training loop. Steps are seeded by number, so a resumed run repeats an unbroken one."""

    weights: Mapping[str, torch.nn.Parameter]
    optimisers: Sequence[torch.optim.Optimizer]
    count: int
    seed: int
    saved: Path
    minutes_between_saves: int = 1

    def run(self, backward: Backward, what: str = "steps") -> None:
        done = self._restore() if self.saved.exists() else 0
        progress, saved_at = Progress(what, self.count, done), time.monotonic()
        for step in range(done, self.count):
            torch.manual_seed(self.seed + 1_000_003 * (step + 1))
            loss, note = backward(step)
            if not math.isfinite(loss):
                raise StartupError(f"the loss is {loss} at step {step + 1}; try another --seed")
            self._update((step + 0.5) / self.count)
            is_due = time.monotonic() - saved_at >= self.minutes_between_saves * SAVE_SECONDS
            if is_due or step + 1 == self.count:
                self._save(step + 1)
                saved_at = time.monotonic()
            progress.advance(note)

    def _update(self, share: float) -> None:
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                peak = group.setdefault("peak", group["lr"])
                group["lr"] = peak * min(share / _WARM_UP, 1, (1 - share) / _COOL_DOWN)
            optimiser.step()
            optimiser.zero_grad(set_to_none=False)

    def _save(self, done: int) -> None:
        optimisers = [each.state_dict() for each in self.optimisers if done < self.count]
        with writing_whole(self.saved) as file:
            torch.save((done, dict(self.weights), optimisers), file)

    def _restore(self) -> int:
        done, weights, optimisers = torch.load(self.saved, weights_only=True)
        for name, weight in self.weights.items():
            weight.data.copy_(weights[name].data)
        for optimiser, state in zip(self.optimisers, optimisers, strict=False):
            optimiser.load_state_dict(state)
        return int(done)
