"""Parses the tools and content blocks of a Messages request."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from rorqual.core.errors import RequestError
from rorqual.frontend.conversation import Message, Role, Tool
from rorqual.frontend.templates.convention import UNKNOWN_TOOL
from rorqual.images.data_urls import data_url
from rorqual.prompt.parts import ToolCall
from rorqual.server.common.content import (
    Content,
    Piece,
    as_text,
    attachment,
    read_file,
    required,
    unreadable,
)
from rorqual.server.common.encoding import Json
from rorqual.server.common.past_reasoning import REASONING_PARTS, first_text, joined

# What only Anthropic's own servers can read, or have done. The text around it still makes sense.
_FOREIGN = ("redacted_thinking", "server_tool_use", "mcp_tool_use", "container_upload")
_ROLES = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class CacheControl(msgspec.Struct):
    ttl: str | None = None


class ToolSpec(msgspec.Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    cache_control: CacheControl | None = None

    @property
    def is_hosted(self) -> bool:
        return self.input_schema is None and self.type not in (None, "custom")

    def read(self, path: str) -> Tool:
        return Tool(
            self.name or "",
            self.description or "",
            self.input_schema,
            strict=bool(self.strict),
            deferred=bool(self.defer_loading),
            path=path,
        )


class ToolChange(msgspec.Struct):
    name: str | None = None
    definition: ToolSpec | None = None


class Source(msgspec.Struct):
    type: str | None = None
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "str | list[ContentBlock] | None" = None


class ContentBlock(msgspec.Struct, gc=False):
    """This has the fields of every type of block, so that an unknown type still parses."""

    type: str = "text"
    text: str | None = None
    thinking: Any = None
    reasoning: Any = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | Json | None" = None
    is_error: bool | None = None
    tool_name: str | None = None
    tool: ToolChange | None = None
    source: str | Source | None = None
    title: str | None = None
    cache_control: CacheControl | None = None


Given = str | list[ContentBlock] | Json | None


class TurnReader:
    """This reads turns as messages. It knows the request's tools, which a block may load."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools: Mapping[str, Tool] = {tool.name: tool for tool in tools}

    def read(self, role: Role, content: Given, path: str) -> Iterator[Message]:
        """Read one turn. A user's gives its tool results first, each as a message."""
        if not isinstance(content, list):
            yield Message(role, as_text(content), path=path)
            return
        at = path if path == "system" else f"{path}.content"
        pieces: list[Piece] = []
        thoughts: list[str] = []
        calls: list[ToolCall] = []
        loads: list[Tool] = []
        answers = False
        for index, block in enumerate(content):
            here = f"{at}[{index}]"
            if _ROLES.get(block.type, role) != role:
                message = f"{here}: a {block.type} block needs the role {_ROLES[block.type]}"
                raise RequestError(message, here)
            if block.type == "tool_result":
                answers = True
                yield self._result(block, here)
            elif block.type == "tool_use":
                name = required(block.name, f"{here}.name")
                calls.append(ToolCall(block.id or "", name, as_text(block.input)))
            elif block.type in REASONING_PARTS and role == "assistant":
                thoughts.append(first_text(block.thinking, block.reasoning, block.text))
            elif block.type in ("tool_reference", "tool_addition"):
                loads += self._loaded(block, here)
            elif block.type not in _FOREIGN and not block.type.endswith("_tool_result"):
                pieces += _pieces(block, role, here)
        if pieces or loads or not answers:
            text, attachments = Content.of(pieces)
            yield Message(role, text, None, joined(thoughts), calls, None, loads, path, attachments)

    def _result(self, block: ContentBlock, path: str) -> Message:
        [inner] = self.read("tool", block.content, path)
        text = f"Error: {inner.content}" if block.is_error else inner.content
        return Message(
            "tool", text, None, None, (), block.tool_use_id, inner.loads, path, inner.attachments
        )

    def _loaded(self, block: ContentBlock, path: str) -> Iterator[Tool]:
        change = block.tool or ToolChange(block.tool_name)
        if change.definition and not change.definition.is_hosted:
            yield change.definition.read(f"{path}.tool.definition")
        elif (tool := self.tools.get(change.name or "")) and tool.deferred:
            yield tool


def mend_blocks(content: Given, role: Role) -> None:
    """Fill in what old blocks lack. One in the wrong role is left to a placeholder."""
    for block in content if isinstance(content, list) else ():
        if _ROLES.get(block.type, role) != role:
            block.type = f"misplaced {block.type}"
        elif block.type == "text":
            block.text = block.text or ""
        elif block.type == "tool_use":
            block.name = block.name or UNKNOWN_TOOL
        elif inner := block.source.content if isinstance(block.source, Source) else block.content:
            mend_blocks(inner, "tool")


def _pieces(block: ContentBlock, role: Role, path: str) -> list[Piece]:
    match block:
        case ContentBlock(type="text"):
            return [required(block.text, f"{path}.text")]
        case ContentBlock(type="image", source=Source(type="base64", data=str(data))):
            return [attachment(data_url(data), role, path)]
        case ContentBlock(type="image", source=source):
            return [attachment(source.url if isinstance(source, Source) else None, role, path)]
        case ContentBlock(type="tool_removal", tool=ToolChange(name=str(name))):
            return [f"The tool {name} is no longer available."]
        case ContentBlock(type="document", source=Source(type="text", data=str(text))):
            return _titled(block, [text])
        case ContentBlock(type="document", source=Source(type="content", content=content)):
            return _titled(block, _inner_pieces(content, role, f"{path}.source.content"))
        case ContentBlock(type="document", source=Source(type="base64", data=str(data)) as source):
            return read_file(data_url(data, source.media_type or ""), block.title, role, path)
        case ContentBlock(type="search_result"):
            return _titled(block, _inner_pieces(block.content, role, f"{path}.content"))
    return [unreadable(block.type, path)]


def _inner_pieces(content: Given, role: Role, path: str) -> list[Piece]:
    if isinstance(content, list):
        return [p for n, block in enumerate(content) for p in _pieces(block, role, f"{path}[{n}]")]
    return [as_text(content)]


def _titled(block: ContentBlock, body: list[Piece]) -> list[Piece]:
    origin = block.source if isinstance(block.source, str) else None
    return [*filter(None, (block.title, origin)), *(body if body != [""] else ())] or [""]
