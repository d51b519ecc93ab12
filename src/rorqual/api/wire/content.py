"""Reading the parts of a conversation alike, so that every format gives the same tokens."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from rorqual.api.failures import UnsupportedError
from rorqual.api.wire.encoding import Json, encode
from rorqual.errors import RequestError
from rorqual.prompt.conversation import Effort, Role

T = TypeVar("T")

MAX_MESSAGES = 2**15

_EFFORTS: dict[str, Effort] = {
    "minimal": "low",
    "low": "low",
    "high": "high",
    "xhigh": "max",
    "max": "max",
    "ultra": "max",
}


class Part(msgspec.Struct, omit_defaults=True):
    """A piece of content in either of OpenAI's formats."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class Thinking(msgspec.Struct):
    type: str | None = None


def required(value: T | None, path: str) -> T:
    if value is None:
        raise RequestError(f"{path} is required", path)
    return value


def joined(texts: Iterable[str]) -> str:
    return "\n".join(texts)


def text_of(content: str | list[Part] | Json | None, role: Role, path: str) -> str:
    if isinstance(content, list):
        return joined(_text(part, role, f"{path}[{index}]") for index, part in enumerate(content))
    if content is None and role in ("assistant", "tool"):
        return ""
    return as_text(required(content, path))


def as_text(value: Any) -> str:
    """Clients send arguments and results as JSON values too. Keys keep their order."""
    if value is None:
        return ""
    return value if isinstance(value, str) else encode(value).decode()


def stand_in(kind: str, role: Role, path: str) -> str:
    """For content that is not text.

    A user can take back a picture. What a tool returned is sent again on every turn, so to refuse
    it would end the conversation.
    """
    if role != "tool":
        raise UnsupportedError(path, f"content of type {kind[:40]!r}")
    return "[Unsupported Image]" if "image" in kind else "[Unsupported Content]"


def read_thinking(switch: Thinking | None, effort: str | None) -> tuple[bool | None, Effort | None]:
    """The switch wins over the effort. Names of both come and go, so none is refused."""
    level = None if effort in (None, "none") else _EFFORTS.get(effort or "", "medium")
    if switch and switch.type:
        return (False, None) if switch.type == "disabled" else (True, level)
    return (None if effort is None else effort != "none"), level


def _text(part: Part, role: Role, path: str) -> str:
    if part.type == "refusal":
        return part.refusal or ""
    if part.type in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
        return required(part.text, f"{path}.text")
    return stand_in(part.type, role, path)
