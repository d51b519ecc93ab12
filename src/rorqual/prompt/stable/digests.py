"""Names for what a conversation means, whatever way it was spelled."""

import json
from collections.abc import Iterable, Sequence
from hashlib import sha256

from rorqual.errors import RequestError
from rorqual.prompt.conversation import Message, Tool, ToolCall


def digest(*parts: bytes | str) -> bytes:
    """Only the last part may be of any length; the others are digests or fixed words."""
    encoded = (p.encode(errors="surrogatepass") if isinstance(p, str) else p for p in parts)
    return sha256(b"".join(encoded)).digest()


def sorted_json(value: object) -> str:
    try:
        return _ENCODER.encode(value)
    except RecursionError:
        raise RequestError("the conversation is nested too deeply", "messages") from None
    except (TypeError, ValueError) as error:  # Only Python's callers can pass such values.
        raise RequestError(f"tools and template variables must be JSON: {error}") from None


def definition(tool: Tool) -> tuple[object, ...]:
    return tool.full_name, tool.description, tool.schema


def meaning(message: Message) -> str:
    """Without reasoning and ids, which clients drop, and the white space that they trim."""
    if message.role == "assistant":
        calls = "".join([_call_meaning(call) for call in message.tool_calls])
        # Each wire format has its own way to join the text on both sides of calls.
        text = " ".join(message.content.split()) if calls else message.content.strip()
        return f"assistant {len(calls)} {calls}{text}"
    name = message.name if message.role != "tool" else None
    extras = sorted_json([name, *map(definition, message.loads)]) if name or message.loads else ""
    return f"{message.role} {len(extras)} {extras}{message.content}"


def chain(start: bytes, meanings: Iterable[str]) -> Sequence[bytes]:
    """`start`, and then a name for the conversation as far as each message."""
    links = [start]
    for each in meanings:
        links.append(sha256(links[-1] + each.encode(errors="surrogatepass")).digest())
    return links


def _call_meaning(call: ToolCall) -> str:
    arguments = call.arguments
    if not call.custom:
        try:
            arguments = _ENCODER.encode(_DECODER.decode(arguments or "{}"))
        except (ValueError, RecursionError):
            arguments = call.arguments
    return f"{len(call.full_name)} {call.full_name} {len(arguments)} {arguments}"


def _number(text: str) -> float:
    """JavaScript writes 1.0 back as 1."""
    number = float(text)
    return int(number) if number.is_integer() else number


_ENCODER = json.JSONEncoder(sort_keys=True)
_DECODER = json.JSONDecoder(parse_float=_number)
