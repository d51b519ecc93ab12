"""A chat as every wire format is translated to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "developer", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON as it was written, which may be broken.


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str
    name: str | None = None
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None  # The call that a tool's message answers.


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template; JSON values.
    open_reply: bool = True  # End with the opening of an assistant's turn.
