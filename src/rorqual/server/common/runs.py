"""Reads a conversation's messages in runs, and remembers what each gave for its next turn."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self, TypeVar

from blake3 import blake3

from rorqual.frontend.conversation import Message
from rorqual.frontend.pipeline import CacheAccess, MessageCache, Pipeline
from rorqual.frontend.settings import Settings
from rorqual.server.common.encoding import encode

RUN = 32
_PART_BYTES = 400  # What Python spends on a message, a call or an attachment, beside its text.

R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Runs:
    """One request's view of the runs that its scope has sent."""

    cache: MessageCache
    access: CacheAccess

    @classmethod
    def of(cls, pipeline: Pipeline, settings: Settings) -> Self:
        return cls(pipeline.read_messages, pipeline.cache_access(settings))

    def get(self, key: Hashable) -> Any:
        return self.cache.get((self.access.scope, key))

    def put(self, key: Hashable, value: object, size: int) -> None:
        with self.access.permit.hold():
            self.cache.put((self.access.scope, key), value, size + len(self.access.scope.salt))

    def drop(self, key: Hashable) -> None:
        self.cache.drop((self.access.scope, key))


def read_runs(
    given: Sequence[object],
    read: Callable[[range], tuple[R, int | None]],
    runs: Runs | None,
    context: Hashable,
) -> list[R]:
    """Read an array by runs of indices. `context` stands for all else on which `read` depends.

    `read` also gives its result's size, or None if that must not be kept. The last run is always
    read anew, since the sender can still take its last element back, and so may be refused.
    """
    results = []
    for start in range(0, len(given), RUN):
        run = range(start, min(start + RUN, len(given)))
        if not runs or run.stop == len(given):
            results.append(read(run)[0])
            continue
        spelled = encode(given[run.start : run.stop])
        key = context, start, blake3(spelled).digest()
        if (result := runs.get(key)) is None:
            result, size = read(run)
            if size is not None:
                runs.put(key, result, size + len(spelled))
        results.append(result)
    return results


def read_messages(
    given: Sequence[object],
    read: Callable[[int], Sequence[Message]],
    runs: Runs | None,
    context: Hashable,
) -> list[Message]:
    """Read an array, each of whose elements gives its own messages."""

    def read_run(run: range) -> tuple[list[Message], int | None]:
        messages = [message for index in run for message in read(index)]
        return messages, size_of(messages)

    return list(chain.from_iterable(read_runs(given, read_run, runs, context)))


def size_of(messages: Sequence[Message]) -> int | None:
    """Give None if they load tools, which may take far more memory than the words for them."""
    if any(message.loads for message in messages):
        return None
    parts = sum(1 + len(each.tool_calls) + len(each.attachments) for each in messages)
    return sum(each.content.__sizeof__() for each in messages) + parts * _PART_BYTES
