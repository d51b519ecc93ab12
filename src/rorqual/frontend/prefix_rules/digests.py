"""Hashes what a conversation means, however it was spelled."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

from rorqual.core.errors import RequestError
from rorqual.frontend.conversation import IMAGE, Message, Tool
from rorqual.prompt.parts import ToolCall

_RUN = 64


@dataclass(frozen=True, slots=True)
class Digests:
    """These are the hashes of a list of messages. The arrays hold only within this process."""

    links: list[bytes]  # A first link, and then a name for the conversation as far as each.
    meanings: "array[int]"
    contents: "array[int]"
    reasonings: "array[int]"  # 0 where there is none.

    @classmethod
    def begin(cls, first_link: bytes) -> "Digests":
        return cls([first_link], array("q"), array("q"), array("q"))

    def __len__(self) -> int:
        return len(self.meanings)

    def then(self, place: int, messages: Sequence[Message]) -> "Digests":
        """Give the digests with these messages in place of those from `place` on."""
        new = Digests(
            self.links[: place + 1],
            self.meanings[:place],
            self.contents[:place],
            self.reasonings[:place],
        )
        for message in messages:
            meaning = _meaning(message)
            new.links.append(digest(new.links[-1], meaning))
            new.meanings.append(hash(meaning))
            new.contents.append(hash(message.content.strip()))
            new.reasonings.append(hash(message.reasoning.strip()) if message.reasoning else 0)
        return new


def first_difference(old: Sequence[object], new: Sequence[object]) -> int:
    # Whole runs are compared first, which is quick where they hold the very same objects.
    starts = range(0, len(old), _RUN)
    start = next((at for at in starts if old[at : at + _RUN] != new[at : at + _RUN]), len(old))
    pairs = enumerate(zip(old[start:], new[start:], strict=False), start)
    return next((place for place, (a, b) in pairs if a != b), min(len(old), len(new)))


def digest(link: bytes, text: str) -> bytes:
    return sha256(link + text.encode(errors="surrogatepass")).digest()


def sorted_json(value: object) -> str:
    try:
        return _ENCODER.encode(value)
    except RecursionError:
        raise RequestError("the conversation is nested too deeply", "messages") from None
    except (TypeError, ValueError) as error:  # Only Python's callers can pass such values.
        raise RequestError(f"tools and template variables must be JSON: {error}") from None


def definition(tool: Tool) -> tuple[object, ...]:
    return tool.full_name, tool.description, tool.schema


def _meaning(message: Message) -> str:
    """Spell a message without the reasoning and ids that clients drop, or the space they trim."""
    if message.role == "assistant":
        calls = "".join([_call_meaning(call) for call in message.tool_calls])
        # Each wire format has its own way to join the text on both sides of calls.
        text = " ".join(message.content.split()) if calls else message.content.strip()
        return f"assistant {len(calls)} {calls}{text}"
    name = message.name if message.role != "tool" else None
    extras = sorted_json([name, *map(definition, message.loads)]) if name or message.loads else ""
    content = message.content.replace(IMAGE, "\ud800")  # The same in every process, and in no text.
    return f"{message.role} {len(extras)} {extras}{content}"


def _call_meaning(call: ToolCall) -> str:
    arguments = call.arguments
    if not call.custom:
        try:
            arguments = _ENCODER.encode(_DECODER.decode(arguments or "{}"))
        except (ValueError, RecursionError):
            arguments = call.arguments
    return f"{len(call.full_name)} {call.full_name} {len(arguments)} {arguments}"


def _number(text: str) -> float:
    """JavaScript writes 1.0 back as 1, and uses an exponent from 1e21 up."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 1e21 else number


_ENCODER = json.JSONEncoder(sort_keys=True)
_DECODER = json.JSONDecoder(parse_float=_number)
