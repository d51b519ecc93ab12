"""Mirrors sequences' histories in the last stage, so that a micro-batch brings only new tokens."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count

from rorqual.backends.pipeline.messages import Growth, MicroBatch
from rorqual.backends.step import History, Step


@dataclass(slots=True)
class _Sent:
    number: int
    length: int = 0


class HistorySender:
    """The first stage's side. A history that is not a `History` is sent whole each time."""

    def __init__(self, on_gone: Callable[[int], object]) -> None:
        """`on_gone` gets the number of a history that is gone. The garbage collector may call."""
        self._on_gone, self._numbers = on_gone, count()
        self._sent = weakref.WeakKeyDictionary[History, _Sent]()

    def pack(self, step: Step) -> MicroBatch:
        """Give a message that shares no history with the step."""
        requests, growths = [], []
        for index, request in enumerate(step.logits_requests):
            history = request.history if request.sampling.penalises else ()
            if isinstance(history, History):
                sent = self._sent.get(history) or self._watch(history)
                growths.append(Growth(index, sent.number, history[sent.length :]))
                sent.length, history = len(history), ()
            requests.append(replace(request, history=[*history]))
        return MicroBatch(replace(step, logits_requests=requests), growths)

    def _watch(self, history: History) -> _Sent:
        sent = self._sent[history] = _Sent(next(self._numbers))
        weakref.finalize(history, self._on_gone, sent.number).atexit = False
        return sent


class HistoryMirror:
    """The last stage's side."""

    def __init__(self) -> None:
        self._histories: dict[int, History] = {}

    def unpack(self, batch: MicroBatch) -> Step:
        for index, number, tokens in batch.growths:
            history = self._histories.setdefault(number, History())
            history += tokens
            batch.step.logits_requests[index].history = history
        return batch.step

    def forget(self, number: int) -> None:
        self._histories.pop(number, None)
