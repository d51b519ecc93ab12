"""A conversation is the chat that every API's request is parsed into.

An API's parser copies what the client sent. Normalising it (missing ids, broken arguments, results
out of order) and keeping its prefix stable happen later, once for all APIs.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rorqual.core.request import Image
from rorqual.prompt.parts import ToolCall, full_name

# Marks an image's place in a message's text. It is random in each process, so no one's text
# holds it. Once the image has been read, its digest follows in hex.
IMAGE = f"image{secrets.token_hex(12)}"

Role = Literal["system", "developer", "user", "assistant", "tool"]
SYSTEM_ROLES = ("system", "developer")
Effort = Literal["low", "medium", "high", "max"]
# Where a reply's reasoning goes: in its own parts, in tags before the text, or nowhere.
Display = Literal["apart", "text", "both", "hidden"]

SWITCHES = ("enable_thinking", "thinking")  # The variables by which templates switch reasoning.


@dataclass(frozen=True, slots=True)
class JsonSchema:
    """This format is JSON that the schema accepts or, without a schema, any JSON object."""

    schema: Mapping[str, Any] | None = None
    path: str = field(default="response_format", compare=False)  # In the request, for errors.
    strict: bool = field(default=True, repr=False)  # What cannot be enforced is refused.


@dataclass(frozen=True, slots=True)
class Regex:
    pattern: str  # It must match all of the text.
    path: str = field(default="regex", compare=False)


@dataclass(frozen=True, slots=True)
class Grammar:
    source: str  # In Lark's syntax, or GBNF.
    path: str = field(default="grammar", compare=False)


Format = JsonSchema | Regex | Grammar


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] | None = None  # A JSON Schema.
    strict: bool = False  # Arguments must follow the schema.
    namespace: str | None = None
    custom: bool = False  # It takes free text, and has no parameters.
    deferred: bool = False  # Hidden from the model until a message loads it.
    lenient: bool = False  # What cannot be enforced of its schema is named, and not refused.
    path: str = field(default="tools", compare=False)  # In the request, such as "tools[3]".

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name)

    @property
    def schema(self) -> Mapping[str, Any]:
        """The parameters as the model is shown them."""
        if self.custom:
            return {
                "type": "object",
                "properties": {"input": {"type": "string"}},
                "required": ["input"],
                "additionalProperties": False,
            }
        return self.parameters or {"type": "object", "properties": {}}


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """Naming one tool is `ToolChoice("required", [its full_name])`."""

    mode: Literal["auto", "none", "required"] = "auto"
    among: Sequence[str] | None = None  # The full names of the tools that may be called.
    parallel: bool = True  # A reply may hold several calls.


@dataclass(frozen=True, slots=True)
class Attachment:
    """An attachment is an image as the client sent it, or content that no model here can read."""

    url: str  # To fetch, or a data URL. Empty if the client gave neither.
    coarse: bool = False
    path: str = field(default="", compare=False)
    unreadable: str = ""  # What it is, if it is no image.


# Treat these two as frozen. A request may make thousands, and freezing makes that far slower.
@dataclass(slots=True)
class Message:
    """An assistant's whole turn is one message, and so is each tool's result."""

    role: Role
    content: str
    name: str | None = None
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None  # The call that a tool's message answers.
    loads: Sequence[Tool] = ()  # Tools that are shown here, and can be called from here on.
    path: str = field(default="", compare=False)  # In the request. By default, "messages[i]".
    attachments: Sequence[Attachment] = ()  # One for each IMAGE in the content, until loaded.


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template; JSON values.
    open_reply: bool = True  # End with the opening of an assistant's turn.
    continue_final: bool = False  # Instead, carry on the last message, which is the assistant's.
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    thinking: bool | None = None  # None leaves it to the template.
    effort: Effort | None = None  # Unless `thinking` is False, this turns it on.
    reasoning_budget: int | None = None  # In tokens. None leaves it to the server.
    budget_message: str = ""  # Reasoning that is cut short ends with this.
    display: Display = "apart"
    format: Format | None = None  # What the reply's text must be. Reasoning is left free.
    images: Mapping[str, Image] = field(default_factory=dict)  # Those read, by digest in hex.

    @property
    def wants_thinking(self) -> bool | None:
        """The template's own variables win, under either name."""
        for name in SWITCHES:
            if isinstance(switch := self.variables.get(name), bool):
                return switch
        return True if self.thinking is None and self.effort else self.thinking
