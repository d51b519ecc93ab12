"""Reads the content of messages alike, so that every API gives the same tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from rorqual.core.errors import RequestError, UnsupportedError
from rorqual.frontend.conversation import IMAGE, Attachment, Effort, Role
from rorqual.server.common.encoding import Json, encode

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


class ImageUrl(msgspec.Struct, omit_defaults=True):
    url: str | None = None
    detail: str | None = None


class ContentPart(msgspec.Struct, omit_defaults=True):
    """This is one part of a message's content, in either of OpenAI's APIs."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    detail: str | None = None

    @property
    def image(self) -> ImageUrl | None:
        if "image" not in self.type:
            return None
        given = self.image_url if isinstance(self.image_url, ImageUrl) else ImageUrl(self.image_url)
        return ImageUrl(given.url, given.detail or self.detail)


Piece = str | Attachment


class Content(NamedTuple):
    text: str
    attachments: Sequence[Attachment] = ()

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> "Content":
        text = "\n".join(piece if isinstance(piece, str) else IMAGE for piece in pieces)
        return cls(text, [piece for piece in pieces if isinstance(piece, Attachment)] or ())


class ThinkingConfig(msgspec.Struct):
    type: str | None = None


def required(value: T | None, path: str) -> T:
    if value is None:
        raise RequestError(f"{path} is required", path)
    return value


def read_content(content: str | list[ContentPart] | Json | None, role: Role, path: str) -> Content:
    if isinstance(content, list):
        return Content.of([_piece(part, role, f"{path}[{n}]") for n, part in enumerate(content)])
    if content is None and role in ("assistant", "tool"):
        return Content("")
    return Content(as_text(required(content, path)))


def as_text(value: Any) -> str:
    """Give arguments or a result as text, if they came as JSON. Keys keep their order."""
    if value is None:
        return ""
    return value if isinstance(value, str) else encode(value).decode()


def attachment(url: str | None, role: Role, path: str, detail: str | None = None) -> Attachment:
    if role == "assistant":
        raise UnsupportedError(path, "images in an assistant's message")
    return Attachment(url or "", detail == "low", path)


def stand_in(kind: str, role: Role, path: str) -> str:
    """Give a placeholder for a tool's content that no model here can read, or refuse a user's.

    A user can take back a file. What a tool returned is sent again on every turn, so to refuse it
    would end the conversation.
    """
    if role != "tool":
        raise UnsupportedError(path, f"content of type {kind[:40]!r}")
    return "[Unsupported Content]"


def read_thinking(
    switch: ThinkingConfig | None, effort: str | None
) -> tuple[bool | None, Effort | None]:
    """Read the switch and the effort. The switch wins, and no unknown name is refused."""
    level = None if effort in (None, "none") else _EFFORTS.get(effort or "", "medium")
    if switch and switch.type:
        return (False, None) if switch.type == "disabled" else (True, level)
    return (None if effort is None else effort != "none"), level


def _piece(part: ContentPart, role: Role, path: str) -> Piece:
    if part.type == "refusal":
        return part.refusal or ""
    if part.type in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
        return required(part.text, f"{path}.text")
    if image := part.image:
        return attachment(image.url, role, path, image.detail)
    return stand_in(part.type, role, path)
