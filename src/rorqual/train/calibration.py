"""Making the confidences mean what they say: a draft of survival 0.7 survives 7 times in 10."""

import torch
from torch import Tensor

from rorqual.train.network import Drafter
from rorqual.train.rounds import Rounds

_BINS = 10
_TEMPERATURES = torch.logspace(-2, 2, 41, base=2).tolist()
_SHIFTS = torch.linspace(-3, 3, 61).tolist()


def calibrate(drafter: Drafter, rounds: Rounds) -> None:
    """Fit the temperatures, and the head's bias too.

    No temperature can lower every confidence, as new prompts and real anchors call for: a round
    begins where a draft has just failed.
    """
    logits, survived = rounds.confidence_logits, rounds.survived

    def error(shift: float) -> float:
        temperatures = fit_temperatures(logits + shift, survived)
        return sum(calibration_errors((logits + shift) / temperatures, survived))

    shift = min(_SHIFTS, key=error)
    drafter.confidence_head.proj.bias.add_(shift)
    drafter.temperatures = fit_temperatures(logits + shift, survived)


def fit_temperatures(logits: Tensor, survived: Tensor) -> Tensor:
    """From left to right, each minimises the error of its position's survival."""
    grid, survival, chosen = torch.tensor(_TEMPERATURES), torch.ones(len(logits)), []
    for column, outcomes in zip(logits.T, survived.T, strict=True):
        tried = survival * (column / grid[:, None]).sigmoid()
        best = _errors(tried, outcomes).argmin()
        survival = tried[best]
        chosen.append(grid[best])
    return torch.stack(chosen)


def calibration_errors(logits: Tensor, survived: Tensor) -> list[float]:
    """The expected calibration error of the survival probability, at each draft position."""
    return _errors(logits.sigmoid().cumprod(1).T, survived.T).tolist()


def _errors(chances: Tensor, outcomes: Tensor) -> Tensor:
    """For each row: how far chances and outcomes are apart, within bins of like chances."""
    bins = (chances * _BINS).long().clamp(max=_BINS - 1)
    gaps = torch.zeros(len(chances), _BINS).scatter_add(1, bins, chances - outcomes)
    return gaps.abs().sum(1) / chances.shape[1]
