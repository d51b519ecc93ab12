"""Keeps a tally for each penalised sequence, so that a step hands over only its new tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from rorqual.backends.cpu import _native
from rorqual.backends.step import History, Step


@dataclass(slots=True)
class _Counted:
    tally: _native.Tally = field(default_factory=_native.Tally)
    length: int = 0  # Of what launched steps add to the tally.


class Tallies:
    """A tally lasts as long as its `History`. Any other list is counted anew in its step."""

    def __init__(self) -> None:
        self._counted = WeakKeyDictionary[History, _Counted]()

    def launch(self, runner: _native.Runner, step: Step) -> _native.Step:
        tallies: dict[int, tuple[_native.Tally, Sequence[int]]] = {}
        try:
            for index, request in enumerate(step.logits_requests):
                if isinstance(history := request.history, History) and history:
                    each = self._counted.get(history) or self._counted.setdefault(
                        history, _Counted()
                    )
                    tallies[index] = each.tally, history[each.length :]
                    each.length = len(history)
            return runner.launch(step, tallies)
        except BaseException:
            self._counted.clear()  # So all are counted again.
            raise
