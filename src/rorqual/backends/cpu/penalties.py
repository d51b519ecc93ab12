"""Keeps a tally for each penalised sequence, so that a step hands over only its new tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rorqual.backends.cpu import _native
from rorqual.backends.step import Step

_KEPT_STEPS = 16  # A sequence may sit steps out, as when its grammar mask is late.


@dataclass(slots=True)
class _Counted:
    history: Sequence[int]  # While it is held, no other has its identity.
    tally: _native.Tally = field(default_factory=_native.Tally)
    length: int = 0  # Of what launched steps add to the tally.
    absent: int = 0  # Steps in a row.


class Tallies:
    """The tallies of the histories that recent steps have read."""

    def __init__(self) -> None:
        self._counted: dict[int, _Counted] = {}  # By the identity of the history.

    def launch(self, runner: _native.Runner, step: Step) -> _native.Step:
        counted, self._counted = self._counted, {}  # If this fails, all are counted again.
        tallies = {}
        for index, request in enumerate(step.logits_requests):
            if history := request.history:
                if not (each := counted.get(id(history))):
                    each = counted[id(history)] = _Counted(history)
                tallies[index] = each.tally, history[each.length :]
                each.length, each.absent = len(history), 0
        launched = runner.launch(step, tallies)
        for key, each in counted.items():
            if each.absent < _KEPT_STEPS:
                each.absent += 1
                self._counted[key] = each
        return launched
