"""Caches the rendering of a conversation's last turn, so that the next pays only for new text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rorqual.frontend.conversation import Message
from rorqual.frontend.prefix_rules.digests import Digests, first_difference
from rorqual.frontend.prefix_rules.metadata import ScopedMetadata
from rorqual.frontend.templates.chat_format import Encoded, Recalled
from rorqual.util.lru import Key, ScopedLru

_OPENING = 8  # Messages that tell one conversation from another. A shorter one is cheap anyway.
_TRUSTED_SECONDS = 3600  # Then a history's metadata is read again, which renews it.
_MESSAGE_BYTES = 1200  # What Python spends on a message in all its forms, beside the text.


@dataclass(frozen=True, slots=True)
class History:
    messages: Sequence[Message]
    digests: Digests
    recalled: Mapping[int, Recalled]
    encoded: Encoded
    checked_at: float  # When all its metadata was last read.


class Histories:
    """This caches the last rendering of each conversation. Losing one costs only time."""

    def __init__(self, size: int = 128 << 20) -> None:
        self._held: ScopedLru[History] = ScopedLru(size)

    def find(
        self, messages: Sequence[Message], first_link: bytes, metadata: ScopedMetadata, now: float
    ) -> tuple[History | None, int]:
        """Find an earlier turn, and the assistant's message from which to render anew."""
        history = self._held.get(_key(messages, first_link, metadata))
        trusted = min(_TRUSTED_SECONDS, metadata.retention / 4 or _TRUSTED_SECONDS)
        if not history or not 0 <= now - history.checked_at < trusted:
            return None, 0
        equal = min(first_difference(history.messages, messages), len(messages) - 1)
        places = (p for p in reversed(range(equal + 1)) if messages[p].role == "assistant")
        return next(((history, place) for place in places), (None, 0))

    def keep(self, history: History, metadata: ScopedMetadata) -> None:
        messages, encoded = history.messages, history.encoded
        if len(messages) >= _OPENING:
            # A template may have left out most of the text, or written much of its own.
            texts = sum([len(m.content) + len(m.reasoning or "") for m in messages])
            size = texts + 2 * encoded.settled.__sizeof__() + 12 * len(encoded.ids)
            size += len(metadata.scope.salt)
            key = _key(messages, history.digests.links[0], metadata)
            self._held.put(key, history, size + _MESSAGE_BYTES * len(messages))

    def erase(self, selects: Callable[[str], bool]) -> None:
        self._held.erase(selects)


def _key(messages: Sequence[Message], first_link: bytes, metadata: ScopedMetadata) -> Key:
    opening = hash(tuple(message.content for message in messages[:_OPENING]))
    return metadata.scope, first_link, opening
