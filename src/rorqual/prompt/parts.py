"""What a reply is made of, whichever way the model spells it.

Reasoning comes first. Text and calls follow in the order written. A call is one `CallStart`, any
number of `CallArguments` and one `CallEnd`, with nothing else between them. A call without a
`CallEnd` must not be run: it was cut off and ends the reply, or it broke and only text follows,
which spells it out. No part holds an empty text.
"""

from dataclasses import dataclass


def full_name(namespace: str | None, name: str) -> str:
    """What the model calls a tool."""
    return f"{namespace}::{name}" if namespace else name


@dataclass(slots=True)
class ToolCall:
    id: str  # May be empty.
    name: str
    arguments: str  # JSON as it was written, which may be broken. For a custom tool, its text.
    namespace: str | None = None
    custom: bool = False

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name)


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int  # From 0 in each reply.
    call: ToolCall  # With empty arguments. Its id is unique, and sorts after the reply's earlier.


@dataclass(frozen=True, slots=True)
class CallArguments:
    """Joined, these are the `arguments` of the finished call."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    index: int
    call: ToolCall  # The arguments are a valid JSON object, or a custom tool's text.


Part = Reasoning | Text | CallStart | CallArguments | CallEnd
