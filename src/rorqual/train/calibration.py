"""Making the confidences mean what they say: a draft of survival 0.7 survives 7 times in 10."""

import torch
from torch import Tensor

from rorqual.train.network import ConfidenceHead, Drafter
from rorqual.train.rounds import Rounds

_BINS = 10
_TEMPERATURES = torch.logspace(-2, 2, 41, base=2).tolist()
# The precision of a prior that the head's standardised weights need no change. It is high, since
# the rounds of one reply are far from independent.
_STIFFNESS = 20_000.0
_STEPS = 50


def calibrate(drafter: Drafter, rounds: Rounds) -> None:
    _refit(drafter.confidence_head, rounds)
    logits = drafter.confidence_head(rounds.confidence_inputs)
    drafter.temperatures = _fit_temperatures(logits, rounds.survived)


def calibration_errors(drafter: Drafter, rounds: Rounds) -> list[float]:
    """Give the expected calibration error of the survival probability, at each draft position."""
    logits = drafter.confidence_head(rounds.confidence_inputs) / drafter.temperatures
    return _errors(logits.sigmoid().cumprod(1).T, rounds.survived.T).tolist()


def _refit(head: ConfidenceHead, rounds: Rounds) -> None:
    """Correct the head by a logistic regression on real rounds.

    It is too sure: it learned on replies that the drafter had seen, and from anchors sampled at
    random, where a real one mostly follows a failed draft. No temperature lowers every confidence.
    """
    reached = torch.arange(rounds.survived.shape[1]) <= rounds.accepted[:, None]
    inputs, outcomes = rounds.confidence_inputs[reached], rounds.survived[reached]
    mean, spread, logits = inputs.mean(0), inputs.std(0, correction=0) + 1e-3, head(inputs)
    standard, each = (inputs - mean) / spread, torch.eye(len(mean))
    # Single weights may move only a little. Free are the head's scale, its bias, and an offset for
    # the anchor's row, as far as the inputs tell that row from the masks'.
    is_first = (reached.nonzero()[:, 1] == 0).float()
    first = torch.linalg.solve(standard.T @ standard + 100 * each, is_first @ standard)
    directions = torch.cat([each, head.proj.weight * spread, first[None]])
    x = torch.cat([standard @ directions.T, torch.ones(len(inputs), 1)], 1)
    prior = torch.tensor([_STIFFNESS] * len(mean) + [1.0] * 3)
    # No curvature exceeds this, so every step is safe.
    inverse = torch.linalg.inv(x.T @ x / 4 + prior.diag())
    change = torch.zeros(len(prior))
    for _ in range(_STEPS):
        change -= inverse @ (x.T @ ((logits + x @ change).sigmoid() - outcomes) + prior * change)
    moved = change[:-1] @ directions / spread
    head.proj.weight.add_(moved)
    head.proj.bias.add_(change[-1] - moved @ mean)


def _fit_temperatures(logits: Tensor, survived: Tensor) -> Tensor:
    """Fit each position's temperature in turn, to minimise the error of its survival."""
    grid, survival, chosen = torch.tensor(_TEMPERATURES), torch.ones(len(logits)), []
    for column, outcomes in zip(logits.T, survived.T, strict=True):
        tried = survival * (column / grid[:, None]).sigmoid()
        best = _errors(tried, outcomes).argmin()
        survival = tried[best]
        chosen.append(grid[best])
    return torch.stack(chosen)


def _errors(chances: Tensor, outcomes: Tensor) -> Tensor:
    """Give each row's gap between chances and outcomes, within bins of like chances."""
    bins = (chances * _BINS).long().clamp(max=_BINS - 1)
    gaps = torch.zeros(len(chances), _BINS).scatter_add(1, bins, chances - outcomes)
    return gaps.abs().sum(1) / chances.shape[1]
