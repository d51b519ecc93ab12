"""Reads the content of messages alike, so that every API gives the same tokens."""

import json
import mimetypes
from collections.abc import Sequence
from contextlib import suppress
from email.message import Message
from typing import Any, NamedTuple, TypeVar

import msgspec

from rorqual.core.errors import RequestError
from rorqual.frontend.conversation import IMAGE, Attachment, Role
from rorqual.images.data_urls import data_url, is_data_url, read_data_url
from rorqual.server.common.encoding import Json, encode
from rorqual.server.common.past_reasoning import REASONING_PARTS, first_text, joined

T = TypeVar("T")

MAX_MESSAGES = 2**15
_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


class ImageUrl(msgspec.Struct, omit_defaults=True):
    url: str | None = None
    detail: str | None = None


class File(msgspec.Struct, omit_defaults=True):
    file_data: str | None = None
    filename: str | None = None


class ContentPart(msgspec.Struct, omit_defaults=True):
    """This is one part of a message's content, in either of OpenAI's APIs."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    detail: str | None = None
    file: File | None = None  # Chat Completions nests what Responses has in the next three.
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None
    thinking: Any = None  # A part of reasoning has its text in `text`, or in one of these three.
    reasoning: Any = None
    summary: Any = None

    @property
    def thought(self) -> str:
        return first_text(self.thinking, self.reasoning, self.text, self.summary)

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


def required(value: T | None, path: str) -> T:
    if value is None:
        raise RequestError(f"{path} is required", path)
    return value


def read_content(content: str | list[ContentPart] | Json | None, role: Role, path: str) -> Content:
    if isinstance(content, list):
        parts = (_pieces(part, role, f"{path}[{n}]") for n, part in enumerate(content))
        return Content.of([piece for pieces in parts for piece in pieces])
    if content is None and role in ("assistant", "tool"):
        return Content("")
    return Content(as_text(required(content, path)))


def reasoning_in(content: str | list[ContentPart] | Json | None, role: Role) -> str | None:
    """Give the reasoning among a content's parts, which `read_content` passes over."""
    if role != "assistant" or not isinstance(content, list):
        return None
    return joined(part.thought for part in content if part.type in REASONING_PARTS)


def mend_parts(content: object) -> None:
    """Fill in the text that old parts lack, as when a client leaves out empty fields."""
    for part in content if isinstance(content, list) else ():
        if part.text is None and part.type in _TEXTS:
            part.text = ""


def as_text(value: Any) -> str:
    """Give arguments or a result as text, if they came as JSON. Keys keep their order."""
    if value is None:
        return ""
    return value if isinstance(value, str) else encode(value).decode()


def attachment(url: str | None, role: Role, path: str, detail: str | None = None) -> Attachment:
    if role == "assistant":
        return Attachment("", path=path, unreadable="images in an assistant's message")
    return Attachment(url or "", detail == "low", path)


def unreadable(kind: str, path: str) -> Attachment:
    return Attachment("", path=path, unreadable=f"content of type {kind[:40]!r}")


def read_file(data: str | None, name: str | None, role: Role, path: str) -> list[Piece]:
    """Read a file, given as a data URL or in base64, as text under its name or as an image."""
    header = Message()
    header["Content-Type"] = (url := data_url(data or "")).partition(",")[0][5:300]
    stated = url[5:6] not in ";," and header.get_content_type() != "application/octet-stream"
    kind = header.get_content_type() if stated else mimetypes.guess_type(name or "")[0] or ""
    if kind.startswith("image/") and "xml" not in kind:
        return [attachment(url, role, path)]
    if data and kind != "application/pdf":
        with suppress(RequestError, ValueError, LookupError):
            content = read_data_url(url)
            charset = header.get_content_charset("utf-8")
            text = content.decode(json.detect_encoding(content) if charset == "utf-8" else charset)
            if "\0" not in text and not text.startswith("%PDF-"):
                return [*filter(None, [name]), text.replace("\r\n", "\n")]
        if kind.startswith("text/"):
            return [Attachment("", path=path, unreadable="text that is not in its stated encoding")]
    return [unreadable(kind if data and kind else "file", path)]


def _pieces(part: ContentPart, role: Role, path: str) -> list[Piece]:
    if part.type in REASONING_PARTS and role == "assistant":
        return []
    if part.type == "refusal":
        return [part.refusal or ""]
    if part.type in _TEXTS:
        return [required(part.text, f"{path}.text")]
    if image := part.image:
        return [attachment(image.url, role, path, image.detail)]
    if part.type in ("file", "input_file"):
        file = part.file or part
        inline = part.file_url if is_data_url(part.file_url or "") else None
        return read_file(file.file_data or inline, file.filename, role, path)
    return [unreadable(part.type, path)]
