"""Reads a conversation's messages in runs, and remembers what each gave for its next turn."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from blake3 import blake3

from rorqual.frontend.conversation import Message
from rorqual.frontend.pipeline import CacheAccess, MessageCache, Pipeline
from rorqual.frontend.settings import Settings
from rorqual.server.common.encoding import encode

RUN = 32
_PART_BYTES = 400  # What Python spends on a message, a call or an attachment, beside its text.

G = TypeVar("G")
Read = tuple[Message, ...]  # What one of an API's messages or items gives.


@dataclass(frozen=True, slots=True)
class Runs:
    """One request's view of the runs that its scope has sent."""

    cache: MessageCache
    access: CacheAccess

    @classmethod
    def of(cls, pipeline: Pipeline, settings: Settings) -> Self:
        return cls(pipeline.read_messages, pipeline.cache_access(settings))


def read_each(
    given: Sequence[G],
    read: Callable[[int, G], Iterable[Message]],
    runs: Runs | None,
    context: Hashable,
) -> list[Read]:
    """Read each with its index. `context` stands for all else on which `read` depends.

    The last is always read anew, since its sender can still take it back, and so may be refused.
    So is a run that loads tools, which may take far more memory than the words that name them.
    """

    def read_from(start: int, run: Sequence[G]) -> list[Read]:
        return [tuple(read(index, each)) for index, each in enumerate(run, start)]

    if not runs:
        return read_from(0, given)
    results: list[Read] = []
    for start in range(0, len(given) - RUN, RUN):
        spelled = encode(run := given[start : start + RUN])
        key = runs.access.scope, context, start, blake3(spelled).digest()
        if (known := runs.cache.get(key)) is None:
            known = read_from(start, run)
            messages = [message for each in known for message in each]
            if not any(message.loads for message in messages):
                size = sum(map(_size, messages)) + len(spelled) + len(runs.access.scope.salt)
                with runs.access.permit.hold():
                    runs.cache.put(key, known, size)
        results += known
    return results + read_from(len(results), given[len(results) :])


def _size(message: Message) -> int:
    parts = 1 + len(message.tool_calls) + len(message.attachments)
    return message.content.__sizeof__() + parts * _PART_BYTES
