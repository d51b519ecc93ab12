"""Parses the items of a Responses conversation into messages."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from rorqual.frontend.conversation import IMAGE, Attachment, Message
from rorqual.frontend.templates.convention import UNKNOWN_TOOL
from rorqual.prompt.parts import ToolCall
from rorqual.server.common.content import (
    ContentPart,
    as_text,
    mend_parts,
    read_content,
    reasoning_in,
    required,
)
from rorqual.server.common.encoding import Json
from rorqual.server.common.past_reasoning import PastReasoning, from_encrypted_content, joined
from rorqual.server.common.tools import TOOL_SEARCH, ToolSpec, read_tools


class Item(PastReasoning, omit_defaults=True):
    """This has the fields of every type of item. They are stored, so their names must stay."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: str | list[ContentPart] | Json | None = None
    tools: list[ToolSpec] | None = None
    current_time: str | None = None

    @property
    def is_reference(self) -> bool:
        bare = self.type is None and self.role is None and self.content is None
        return self.type == "item_reference" or (bare and self.id is not None)

    @property
    def is_hosted(self) -> bool:
        """Whether it is the work of a hosted tool, which the model is not offered."""
        kind = self.type or ""
        ours = kind.startswith(("function_call", "custom_tool_call", "tool_search_call"))
        return not ours and (kind.endswith(("_call", "_call_output")) or kind.startswith("mcp_"))

    @property
    def is_unfinished_text(self) -> bool:
        return self.role == "assistant" and self.status in ("in_progress", "incomplete")

    def mend(self) -> None:
        """Fill in what an old item lacks, since it comes again with every turn."""
        for parts in (self.content, self.summary, self.output):
            mend_parts(parts)
        if self.type in ("function_call", "custom_tool_call"):
            self.name = self.name or UNKNOWN_TOOL
        elif self.role and self.content is None:
            self.content = ""

    def read(self, path: str) -> Message | None:
        match self.type:
            case None | "message":
                role = required(self.role, f"{path}.role")
                text, attachments = read_content(self.content, role, f"{path}.content")
                reasoning = self.past_reasoning() or reasoning_in(self.content, role)
                return Message(role, text, None, reasoning, path=path, attachments=attachments)
            case "reasoning":
                whole = _thoughts(self.content) or from_encrypted_content(self.encrypted_content)
                reasoning = whole or _thoughts(self.summary)
                return Message("assistant", "", None, reasoning, path=path) if reasoning else None
            case "function_call" | "custom_tool_call" | "tool_search_call":
                return Message("assistant", "", tool_calls=[self._call(path)], path=path)
            case "function_call_output" | "custom_tool_call_output":
                text, attachments = read_content(self.output, "tool", f"{path}.output")
                return Message(
                    "tool", text, tool_call_id=self.call_id, path=path, attachments=attachments
                )
            case "tool_search_output":
                found = read_tools(self.tools, f"{path}.tools")
                return Message("tool", "", tool_call_id=self.call_id, loads=found, path=path)
            case "additional_tools":
                return Message(
                    "developer", "", loads=read_tools(self.tools, f"{path}.tools"), path=path
                )
            case "current_time_reminder":
                return Message("developer", f"The time is {self.current_time}.", path=path)
            case _ if self.is_hosted:
                return None
        unknown = Attachment("", path=f"{path}.type", unreadable=f"items of type {self.type!r:.40}")
        return Message("user", IMAGE, path=path, attachments=[unknown])

    def _call(self, path: str) -> ToolCall:
        custom = self.type == "custom_tool_call"
        return ToolCall(
            self.call_id or "",
            TOOL_SEARCH if self.type == "tool_search_call" else required(self.name, f"{path}.name"),
            as_text(self.input if custom else self.arguments),
            self.namespace,
            custom,
        )


class _Part(NamedTuple):
    """This is what one item gives of an assistant's turn."""

    message: Message
    is_text: bool
    is_unfinished: bool


@dataclass(slots=True)
class Transcript:
    """A transcript is what items in a row give. The assistant's in a row make one turn.

    So those at either end stay apart, for the transcripts before and after it to add to.
    """

    before: list[_Part] = field(default_factory=list)
    settled: list[Message] = field(default_factory=list)  # It begins and ends with another's.
    after: list[_Part] = field(default_factory=list)

    def add(self, item: Item, path: str) -> list[Message]:
        """Add an item, and give its message, if it has one."""
        if not (message := item.read(path)):
            return []
        if message.role == "assistant":
            self._join([_Part(message, bool(item.role), item.is_unfinished_text)], [])
        else:
            self._join([], [message])
        return [message]

    def extend(self, other: "Transcript") -> None:
        self._join(other.before, other.settled)
        self.after += other.after

    def messages(self) -> list[Message]:
        return [*_turn(self.before), *self.settled, *_turn(self.after)]

    def _join(self, parts: Sequence[_Part], settled: Sequence[Message]) -> None:
        (self.after if self.settled else self.before).extend(parts)
        if settled:
            self.settled += _turn(self.after)
            self.settled += settled
            self.after = []


def _turn(parts: Sequence[_Part]) -> list[Message]:
    pieces: list[list[Message]] = []  # Each message, with those that carry it on.
    for place, part in enumerate(parts):
        if place and parts[place - 1].is_unfinished and part.is_text:  # Perhaps in mid-word.
            pieces[-1].append(part.message)
        else:
            pieces.append([part.message])
    return [_merged(pieces)] if pieces else []


def _thoughts(parts: str | list[ContentPart] | None) -> str | None:
    return joined(part.thought for part in parts) if isinstance(parts, list) else parts


def _continued(pieces: list[Message]) -> Message:
    if len(pieces) == 1:
        return pieces[0]
    return replace(pieces[0], content="".join(each.content for each in pieces))


def _merged(pieces: list[list[Message]]) -> Message:
    turn = list(map(_continued, pieces))
    if len(turn) == 1:
        return turn[0]
    return replace(
        turn[0],
        content="\n".join(each.content for each in turn if each.content),
        reasoning=joined(each.reasoning for each in turn),
        tool_calls=[call for each in turn for call in each.tool_calls],
    )
