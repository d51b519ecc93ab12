"""The miss detector compares a prompt with its scope's recent ones. It changes no request."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

import numpy as np

from rorqual.core.request import Scope
from rorqual.frontend.chat_prompt import ChatPrompt
from rorqual.frontend.miss_analysis.causes import explain
from rorqual.frontend.miss_analysis.fingerprint import PromptFingerprint
from rorqual.frontend.miss_analysis.miss import ExpectedHit, Miss
from rorqual.frontend.prefix_rules.digests import first_difference
from rorqual.frontend.prefix_rules.replay import GeneratedTurn
from rorqual.frontend.tokenizer import Tokenizer

_CANDIDATES = 3  # Of each kind.
_OPENING = 8  # Tokens with which a template opens a reply, and may not write once it is past.
_PHRASE = 8  # Tokens in a row, which two unrelated texts seldom share.
_LEAST_SHARED = 32  # Phrases. A template's own words between two messages make fewer.


class Served(NamedTuple):
    fingerprint: PromptFingerprint
    at: float  # Seconds, by the caller's clock.
    retention: float


class RecentRequests:
    """These are each scope's latest prompts, in bounded memory. A conversation takes one place."""

    def __init__(self, size: int = 64 << 20, per_scope: int = 256) -> None:
        self._room, self._per_scope = size, per_scope
        self._lock = threading.Lock()
        self._scopes: OrderedDict[Scope, dict[PromptFingerprint, Served]] = OrderedDict()

    def of(self, scope: Scope) -> list[Served]:
        """List a scope's requests, the newest first."""
        with self._lock:
            return list(reversed(self._scopes.get(scope, {}).values()))

    def add(self, scope: Scope, served: Served, instead_of: PromptFingerprint | None) -> None:
        with self._lock:
            if instead_of:
                self._drop(scope, instead_of)
            self._drop(scope, served.fingerprint)
            held = self._scopes.setdefault(scope, {})
            self._scopes.move_to_end(scope)
            held[served.fingerprint] = served
            self._room -= served.fingerprint.size + len(scope.salt)
            if len(held) > self._per_scope:
                self._drop(scope, next(iter(held)))
            while self._room < 0:
                idlest, oldest_first = next(iter(self._scopes.items()))
                self._drop(idlest, next(iter(oldest_first)))

    def erase(self, selects: Callable[[str], bool]) -> None:
        with self._lock:
            for scope in [scope for scope in self._scopes if selects(scope.tenant)]:
                for fingerprint in list(self._scopes[scope]):
                    self._drop(scope, fingerprint)

    def _drop(self, scope: Scope, fingerprint: PromptFingerprint) -> None:
        if self._scopes.get(scope, {}).pop(fingerprint, None):
            self._room += fingerprint.size + len(scope.salt)
            if not self._scopes[scope]:
                del self._scopes[scope]


@dataclass(frozen=True, slots=True)
class Comparison:
    """A comparison holds what one prompt should find in the cache, and can record that prompt."""

    expected_hit: ExpectedHit
    _recent: RecentRequests
    _scope: Scope
    _fingerprint: PromptFingerprint
    _extends: PromptFingerprint | None  # The earlier request whose place this one takes.

    def record(self, now: datetime, retention: float, turn: GeneratedTurn | None = None) -> None:
        """Add the prompt to the recent ones, once it has been computed."""
        whole = self._fingerprint.with_reply(turn.digests, turn.ids) if turn else self._fingerprint
        self._recent.add(self._scope, Served(whole, now.timestamp(), retention), self._extends)


@dataclass(frozen=True, slots=True)
class MissDetector:
    """The detector finds where a prompt leaves the earlier request that it should extend."""

    recent: RecentRequests = field(default_factory=RecentRequests)

    def compare(
        self, prompt: ChatPrompt, tokenizer: Tokenizer, scope: Scope, now: datetime
    ) -> Comparison:
        new = PromptFingerprint.of(prompt)
        candidates = _candidates(self.recent.of(scope), new)
        common = {each: _common(each.fingerprint.ids, new.ids) for each in candidates}
        if not common:
            return Comparison(ExpectedHit(), self.recent, scope, new, None)
        nearest, *_ = ranked = sorted(common, key=lambda each: -common[each])
        reusable, divergence, extends = common[nearest], None, None
        is_first = all(each.role != "assistant" for each in prompt.conversation.messages)
        if reusable == len(nearest.fingerprint.ids):
            extends = nearest.fingerprint
        elif old := _retold([each.fingerprint for each in ranked], new, reusable, is_first):
            token = _common(old.ids, new.ids)
            cause, where = explain(old, new, token, prompt.conversation, tokenizer)
            lost = min(len(old.ids), len(new.ids)) - reusable
            if cause == "template" and lost <= _OPENING:
                extends = old
            else:
                divergence = Miss(cause=cause, where=where, token=reusable, lost_tokens=lost)
        overdue = now.timestamp() - nearest.at > nearest.retention
        expected = ExpectedHit(reusable=reusable, overdue=overdue, divergence=divergence)
        return Comparison(expected, self.recent, scope, new, extends)

    def erase(self, selects: Callable[[str], bool]) -> None:
        self.recent.erase(selects)


def _candidates(recent: list[Served], new: PromptFingerprint) -> list[Served]:
    """Pick earlier turns and those that agree for longer; or else the most alike and the latest."""
    chain = new.messages.links
    links = set(chain)
    if earlier := [each for each in recent if each.fingerprint.messages.links[-1] in links]:
        earlier.sort(key=lambda each: -len(each.fingerprint.messages))
        # The longest may be another conversation that began alike, and that this one outgrew.
        past = len(earlier[0].fingerprint.messages.links)
        further = [e for e in recent if links & {*e.fingerprint.messages.links[past : past + 1]}]
        further.sort(key=lambda each: -first_difference(each.fingerprint.messages.links, chain))
        return earlier[:_CANDIDATES] + further[:_CANDIDATES]
    meanings = set(new.messages.meanings)
    alike = sorted(
        recent, key=lambda each: -len(meanings.intersection(each.fingerprint.messages.meanings))
    )
    return alike[:_CANDIDATES] + recent[:_CANDIDATES]


def _common(old: Sequence[int], new: Sequence[int]) -> int:
    size = min(len(old), len(new))
    differs = np.asarray(old)[:size] != np.asarray(new)[:size]
    return int(differs.argmax()) if differs.any() else size


def _retold(
    candidates: list[PromptFingerprint], new: PromptFingerprint, token: int, is_first: bool
) -> PromptFingerprint | None:
    """Find the earlier turn of `new`, among those that it follows for the most messages."""
    places = {
        old: first_difference(old.messages.meanings, new.messages.meanings) for old in candidates
    }
    place = max(places.values())
    own = (old for old in candidates if places[old] == place)
    return next((old for old in own if _is_retold(old, new, place, token, is_first)), None)


def _is_retold(
    old: PromptFingerprint, new: PromptFingerprint, place: int, token: int, is_first: bool
) -> bool:
    """Whether `new` goes on to say again what `old` said, and is not merely another request."""
    if min(len(old.ids), len(new.ids)) <= token:
        return False
    if place >= min(len(old.messages), len(new.messages)):
        return True  # No message changed.
    if place == len(old.messages) - 1 and old.answered:
        return True  # The reply came back changed.
    asked = old.messages.meanings[place + 1 : len(old.messages) - old.answered]
    # Two chats may well begin with the same greeting, so a first turn must share more than that.
    if asked and not is_first and {*asked} <= {*new.messages.meanings[place:]}:
        return True
    earlier, later = _phrases(old.ids[token:]), _phrases(new.ids[token:])
    shared = np.count_nonzero(np.isin(later, earlier))
    return bool(shared >= max(_LEAST_SHARED, min(len(earlier), len(later)) / 2))


def _phrases(ids: Sequence[int]) -> np.typing.NDArray[np.uint64]:
    """Hash each run of tokens."""
    tokens = np.asarray(ids).astype(np.uint64)
    hashes = np.zeros(max(0, len(tokens) - _PHRASE + 1), np.uint64)
    for offset in range(_PHRASE):
        hashes = hashes * np.uint64(1_000_003) + tokens[offset : offset + len(hashes)]
    return hashes
