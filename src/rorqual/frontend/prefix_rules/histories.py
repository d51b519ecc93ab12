"""Caches the rendering of a conversation's last turn, so that the next pays only for new text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rorqual.frontend.conversation import Conversation, Message
from rorqual.frontend.markup import Thinking
from rorqual.frontend.prefix_rules.canonicalise import without_billing
from rorqual.frontend.prefix_rules.digests import Digests, first_difference
from rorqual.frontend.prefix_rules.metadata import ScopedMetadata
from rorqual.frontend.templates.chat_format import Encoded, Recalled
from rorqual.frontend.templates.inline_reasoning import with_reasoning_apart
from rorqual.frontend.templates.normalise import normalise
from rorqual.util.lru import Key, ScopedLru

_OPENING = 8  # Messages that tell one conversation from another. A shorter one is cheap anyway.
_TRUSTED_SECONDS = 3600  # Then a history's metadata is read again, which renews it.
_MESSAGE_BYTES = 1200  # What Python spends on a message in all its forms, beside the text.


class Normalised(NamedTuple):
    """These are the messages from the assistant's first to just before its last turn.

    No later message changes them. Those before them are left out, since clients change those.
    """

    given: Sequence[Message] = ()
    messages: Sequence[Message] = ()
    size: int = 0


@dataclass(frozen=True, slots=True)
class History:
    normalised: Normalised
    messages: Sequence[Message]  # As they were rendered.
    digests: Digests
    recalled: Mapping[int, Recalled]
    encoded: Encoded
    checked_at: float  # When all its metadata was last read.

    def resumes_at(self, messages: Sequence[Message], first_link: bytes) -> int | None:
        """Find the assistant's message from which to render anew."""
        if first_link != self.digests.links[0]:
            return None
        equal = min(_count_alike(self.messages, messages), len(messages) - 1)
        return next((p for p in reversed(range(equal + 1)) if _is_turn(messages[p])), None)


class Histories:
    """This caches the last rendering of each conversation. Losing one costs only time."""

    def __init__(self, size: int = 128 << 20) -> None:
        self._held: ScopedLru[History] = ScopedLru(size)

    def find(
        self, given: Sequence[Message], metadata: ScopedMetadata, now: float
    ) -> History | None:
        history = self._held.get(_key(given, metadata))
        trusted = min(_TRUSTED_SECONDS, metadata.retention / 4 or _TRUSTED_SECONDS)
        return history if history and 0 <= now - history.checked_at < trusted else None

    def keep(self, given: Sequence[Message], history: History, metadata: ScopedMetadata) -> None:
        if len(given) >= _OPENING:
            encoded, first = history.encoded, _first_turn(given)
            others = [*given[:first], *given[first + len(history.normalised.given) :]]
            # A template may have left out most of the text, or written much of its own.
            size = history.normalised.size + _size(others) + len(metadata.scope.salt)
            size += 2 * encoded.settled.__sizeof__() + 12 * len(encoded.ids)
            size += sum(each.size for each in encoded.bookmarks.values())
            self._held.put(_key(given, metadata), history, size)

    def erase(self, selects: Callable[[str], bool]) -> None:
        self._held.erase(selects)


def normalise_new(
    conversation: Conversation, thinking: Thinking | None, earlier: History | None
) -> tuple[Conversation, Normalised]:
    """Normalise a conversation, but for the turns that it shares with an earlier one."""
    given, known = list(conversation.messages), earlier.normalised if earlier else Normalised()
    first = _first_turn(given)
    end = first + len(known.given)
    if conversation.continue_final or not _begins_with(given[first:], known.given):
        known, end = Normalised(), first
    rest = replace(conversation, messages=given[:first] + given[end:])
    rest = normalise(with_reasoning_apart(rest, thinking), known.given)
    messages = list(rest.messages)
    start = _first_turn(messages)
    messages[start:start] = known.messages
    last = _last_turn(given)
    size = known.size + _size(given[end:last])
    normalised = Normalised(given[first:last], messages[start : _last_turn(messages)], size)
    return replace(rest, messages=messages), normalised


def _begins_with(messages: Sequence[Message], turns: Sequence[Message]) -> bool:
    """Say whether these whole turns begin the messages, at the same place in the request."""
    end = len(turns)
    if not 0 < end < len(messages) or messages[end - 1].path != turns[-1].path:
        return False
    return _is_turn(messages[end]) and _count_alike(turns, messages) == end


def _count_alike(old: Sequence[Message], new: Sequence[Message]) -> int:
    """Count the leading messages that are shown alike. Equal schemas may be spelled otherwise."""
    equal = first_difference(old, new)
    loading = [place for place, message in enumerate(new[:equal]) if message.loads]
    return next((p for p in loading if _schemas(old[p]) != _schemas(new[p])), equal)


def _schemas(message: Message) -> str:
    return repr([tool.parameters for tool in message.loads])


def _is_turn(message: Message) -> bool:
    return message.role == "assistant"


def _first_turn(messages: Sequence[Message]) -> int:
    return next((p for p, message in enumerate(messages) if _is_turn(message)), len(messages))


def _last_turn(messages: Sequence[Message]) -> int:
    """Give where the assistant's last messages in a row begin, or 0 if it has none."""
    starts = (p for p in reversed(range(1, len(messages))) if not _is_turn(messages[p - 1]))
    return next((place for place in starts if _is_turn(messages[place])), 0)


def _size(messages: Sequence[Message]) -> int:
    return sum(_MESSAGE_BYTES + len(m.content) + len(m.reasoning or "") for m in messages)


def _key(given: Sequence[Message], metadata: ScopedMetadata) -> Key:
    opening = hash(tuple(message.content for message in without_billing(given[:_OPENING])))
    return metadata.scope, metadata.model, opening
