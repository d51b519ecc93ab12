"""Comparing one request with its scope's recent ones, and then adding it to them."""

from collections.abc import Sequence

import numpy as np

from rorqual.prompt.misses.causes import explain
from rorqual.prompt.misses.miss import Miss, Outlook
from rorqual.prompt.misses.recent import RecentRequests, Served
from rorqual.prompt.misses.sketch import Sketch
from rorqual.prompt.stable.digests import Digests, first_difference
from rorqual.prompt.tokenizer import Tokenizer
from rorqual.prompt.turn import Turn
from rorqual.request import Scope

_CANDIDATES = 3  # Of each kind.
_OPENING = 8  # Tokens with which a template opens a reply, and may not write once it is past.
_PHRASE = 8  # Tokens in a row, which two unrelated texts seldom share.
_LEAST_SHARED = 32  # Phrases. A template's own words between two messages make fewer.


class Watch:
    def __init__(
        self, turn: Turn, tokenizer: Tokenizer, recent: RecentRequests, scope: Scope, now: float
    ) -> None:
        self._conversation, self._recent, self._scope = turn.conversation, recent, scope
        self._sketch = Sketch.of(turn)
        self._extended: Sketch | None = None  # This request makes that one needless.
        self.outlook = self._compare(recent.of(scope), tokenizer, now)

    def served(
        self, now: float, retention: float, reply: tuple[Digests, Sequence[int]] | None = None
    ) -> None:
        """The prompt has been computed."""
        sketch = self._sketch.with_reply(*reply) if reply else self._sketch
        self._recent.add(self._scope, Served(sketch, now, retention), self._extended)

    def _compare(self, recent: list[Served], tokenizer: Tokenizer, now: float) -> Outlook:
        new = self._sketch
        common = {each: _common(each.sketch.ids, new.ids) for each in self._candidates(recent)}
        if not common:
            return Outlook()
        nearest, *_ = ranked = sorted(common, key=lambda each: -common[each])
        reusable = common[nearest]
        divergence = None
        if reusable == len(nearest.sketch.ids):
            self._extended = nearest.sketch
        elif old := _retold([each.sketch for each in ranked], new, reusable):
            token = _common(old.ids, new.ids)
            cause, where = explain(old, new, token, self._conversation, tokenizer)
            lost = min(len(old.ids), len(new.ids)) - reusable
            if cause == "template" and lost <= _OPENING:
                self._extended = old
            else:
                divergence = Miss(cause=cause, where=where, token=reusable, lost_tokens=lost)
        overdue = now - nearest.at > nearest.retention
        return Outlook(reusable=reusable, overdue=overdue, divergence=divergence)

    def _candidates(self, recent: list[Served]) -> list[Served]:
        """Earlier turns and those that agree for longer; or else the most alike and the latest."""
        chain = self._sketch.messages.links
        links = set(chain)
        if earlier := [each for each in recent if each.sketch.messages.links[-1] in links]:
            earlier.sort(key=lambda each: -len(each.sketch.messages))
            # The longest may be another conversation that began alike, and that this one outgrew.
            past = len(earlier[0].sketch.messages.links)
            further = [e for e in recent if links & {*e.sketch.messages.links[past : past + 1]}]
            further.sort(key=lambda each: -first_difference(each.sketch.messages.links, chain))
            return earlier[:_CANDIDATES] + further[:_CANDIDATES]
        meanings = set(self._sketch.messages.meanings)
        alike = sorted(
            recent, key=lambda each: -len(meanings.intersection(each.sketch.messages.meanings))
        )
        return alike[:_CANDIDATES] + recent[:_CANDIDATES]


def _common(old: Sequence[int], new: Sequence[int]) -> int:
    size = min(len(old), len(new))
    differs = np.asarray(old)[:size] != np.asarray(new)[:size]
    return int(differs.argmax()) if differs.any() else size


def _retold(candidates: list[Sketch], new: Sketch, token: int) -> Sketch | None:
    """Only those that `new` follows for the most messages can be its own conversation."""
    places = {
        old: first_difference(old.messages.meanings, new.messages.meanings) for old in candidates
    }
    place = max(places.values())
    own = (old for old in candidates if places[old] == place)
    return next((old for old in own if _is_retold(old, new, place, token)), None)


def _is_retold(old: Sketch, new: Sketch, place: int, token: int) -> bool:
    """Whether `new` goes on to say again what `old` said, and is not merely another request."""
    if min(len(old.ids), len(new.ids)) <= token:
        return False
    if place >= min(len(old.messages), len(new.messages)):
        return True  # No message changed.
    if place == len(old.messages) - 1 and old.answered:
        return True  # The reply came back changed.
    asked = old.messages.meanings[place + 1 : len(old.messages) - old.answered]
    if asked and {*asked} <= {*new.messages.meanings[place:]}:
        return True
    earlier, later = _phrases(old.ids[token:]), _phrases(new.ids[token:])
    shared = np.count_nonzero(np.isin(later, earlier))
    return bool(shared >= max(_LEAST_SHARED, min(len(earlier), len(later)) / 2))


def _phrases(ids: Sequence[int]) -> np.typing.NDArray[np.uint64]:
    """A hash of each run of tokens."""
    tokens = np.asarray(ids).astype(np.uint64)
    hashes = np.zeros(max(0, len(tokens) - _PHRASE + 1), np.uint64)
    for offset in range(_PHRASE):
        hashes = hashes * np.uint64(1_000_003) + tokens[offset : offset + len(hashes)]
    return hashes
