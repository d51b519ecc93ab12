"""A corpus: a file of conversations or a request log, of which a part is held out."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from rorqual.core.errors import RequestError, StartupError
from rorqual.core.options import PREFIX_RULES
from rorqual.frontend.conversation import Conversation, Message
from rorqual.frontend.prefix_rules.canonicalise import canonicalise
from rorqual.frontend.prefix_rules.digests import Digests
from rorqual.frontend.templates.normalise import normalise
from rorqual.tools.request_log import read_entries, read_request
from rorqual.train.progress import Progress

LEAST_CONVERSATIONS = 5  # One in so many is held out.

_PAIRS = (("question", "answer"), ("prompt", "completion"))
_OF_RESPONSES = ("choices", "role", "output", "error")


class Entry(NamedTuple):
    """A conversation of the corpus."""

    number: int  # Among the file's JSON values.
    line: int
    digest: bytes
    replies: tuple[int, ...]  # The places of the messages that a model wrote.


@dataclass(frozen=True, slots=True)
class Corpus:
    """Some conversations of a file. It holds their places, and reads them when they are wanted."""

    path: Path
    entries: tuple[Entry, ...]
    tenants: frozenset[str] = frozenset()  # Those that its lines name.

    @classmethod
    def open(cls, path: Path, tenants: Collection[str] | None = None) -> Self:
        """Check every line, and find the conversations: all, or those of no other tenants."""
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} must be a plain file, since it is read several times")
        found: dict[bytes, tuple[Entry, list[bytes]]] = {}
        continued: set[bytes] = set()
        named: set[str] = set()
        for number, (line, value) in enumerate(read_entries(path)):
            tenant = value.get("tenant") if isinstance(value, dict) else None
            if tenants and tenant and str(tenant) not in tenants:
                continue
            named.update([str(tenant)] if tenant else ())
            with blaming(path, line):
                messages = _read(value).messages
            links = Digests.begin(b"").then(0, messages).links[1:]
            replies = [i for i, each in enumerate(messages) if i and _is_reply(each)]
            if replies and links[replies[-1]] not in continued:
                # A log holds a conversation once for each turn. Only the longest counts.
                *earlier, last = ends = [links[i] for i in replies]
                found.setdefault(last, (Entry(number, line, last, tuple(replies)), ends))
                continued.update(earlier)
                for end in earlier:
                    found.pop(end, None)
        if len(found) < LEAST_CONVERSATIONS:
            raise StartupError(
                f"{path} is too small to hold anything out: it has {len(found)} distinct "
                f"conversations with an assistant's reply, and needs {LEAST_CONVERSATIONS}"
            )
        return cls(path, _with_own_replies(found.values()), frozenset(named))

    def __len__(self) -> int:
        return len(self.entries)

    def split(self) -> tuple[Self, Self]:
        """Give the part to mine, and the held-out part. The order of the lines changes neither."""
        ranked = sorted(self.entries, key=lambda entry: entry.digest)
        held = len(ranked) // LEAST_CONVERSATIONS
        mined, held_out = (tuple(sorted(part)) for part in (ranked[held:], ranked[:held]))
        return replace(self, entries=mined), replace(self, entries=held_out)

    def read(self, what: str | None) -> Iterator[tuple[Entry, Conversation]]:
        """Stream the conversations, and show the progress of `what` is done with them, if named."""
        wanted = {entry.number: entry for entry in self.entries}
        progress = Progress(what, len(wanted)) if what else None
        for number, (line, value) in enumerate(read_entries(self.path)):
            if entry := wanted.pop(number, None):
                with blaming(self.path, line):
                    conversation = _read(value)
                links = Digests.begin(b"").then(0, conversation.messages).links
                if entry.digest not in links:
                    break
                yield entry, conversation
                if progress:
                    progress.advance()
            if not wanted:
                return
        raise StartupError(f"{self.path} changed while it was being read")


@contextmanager
def blaming(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise StartupError(f"{path}: line {line}: {error}") from None


def _is_reply(message: Message) -> bool:
    said = message.content or message.tool_calls or message.reasoning
    return message.role == "assistant" and bool(said)


def _with_own_replies(found: Collection[tuple[Entry, list[bytes]]]) -> tuple[Entry, ...]:
    """Count a reply once, however many branches of a conversation go on from it.

    It goes to the highest digest, so it is held out only if all its branches are. The replies with
    which most conversations begin are a prompt's own examples, and go to none.
    """
    shared = Counter(end for _, ends in found for end in ends)
    taken = {end for end, count in shared.items() if count > len(found) / 2}
    entries = []
    for entry, ends in sorted(found, key=lambda each: each[0].digest, reverse=True):
        entries.append(entry._replace(replies=entry.replies[len(taken.intersection(ends)) :]))
        taken.update(ends)
    return tuple(sorted(entries))


def _read(value: object) -> Conversation:
    """Read a line as the server would, with the reply that a log keeps beside its request."""
    if isinstance(value, dict):
        value = _with_response(_as_chat(value))
    conversation = read_request(value).conversation
    if images := [each for message in conversation.messages for each in message.attachments]:
        raise RequestError(f"{images[0].path} is not text, and only text can be mined")
    return canonicalise(normalise(conversation), PREFIX_RULES)


def _as_chat(entry: dict[str, Any]) -> dict[str, Any]:
    for asked, answered in _PAIRS:
        if entry.get("messages") is None and entry.keys() >= {asked, answered}:
            turns = ("user", entry[asked]), ("assistant", entry[answered])
            return {"messages": [{"role": role, "content": text} for role, text in turns]}
    return entry


def _with_response(entry: dict[str, Any]) -> dict[str, Any]:
    body, response = _object(entry.get("body") or entry.get("request") or entry), _response(entry)
    field = "input" if body.get("messages") is None else "messages"
    match response:
        case {"choices": [{"message": message}, *_]}:
            reply = [message]
        case {"role": "assistant"}:
            reply = [{"role": "assistant", "content": response.get("content")}]
            reply[0] |= {"tool_calls": calls} if (calls := response.get("tool_calls")) else {}
        case {"output": list(reply)}:
            pass
        case _:  # None was kept, or it is an error.
            return entry
    asked = body.get(field)
    asked = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
    return entry | {"body": {**body, field: asked + reply}} if isinstance(asked, list) else entry


def _response(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give a logged response's body. A string that holds no such body is the reply's own text."""
    response = _object(given := entry.get("response"))
    if given and isinstance(given, str) and response.keys().isdisjoint(_OF_RESPONSES):
        return {"role": "assistant", "content": given}
    return _object(response.get("body") or response)


def _object(value: object) -> Mapping[str, Any]:
    """Give a JSON object, which a log may hold as a string. Anything else gives an empty one."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, dict) else {}
