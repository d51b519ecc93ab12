"""Defines the interface of tool parsers, and the steps that they share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.scanner import Reading, Scanner

Calls = Sequence[tuple[str, Mapping[str, Any]]]  # Each is a name and its arguments.

_WORD = re.compile(r"[\w.:/-]*")


class MalformedCallError(Exception):
    """What follows an opener is no call, or has stopped being one."""


class CallSink(Protocol):
    """A sink receives each call from a tool parser as it is read."""

    def start(self, name: str) -> Tool: ...

    def arguments(self, text: str) -> None:
        """Take the next stretch of a JSON object."""

    def end(self) -> None: ...


class ToolParser(ABC):
    name: str
    openers: Sequence[str]  # These begin calls. The first is the one that is written.
    markup: Sequence[str]  # The spellings in calls that a tokenizer may have a control token for.
    stops: Sequence[str] = ()  # Tokens that end a reply, beside the one that closes a turn.
    clues: Sequence[str] = ()  # Text that marks the family's templates where they show no call.
    bare = False  # A reply that begins with `{` may be calls without an opener.
    ends_reasoning = False  # An opener counts in reasoning too. Most models only draft calls there.

    @abstractmethod
    def write(self, calls: Calls) -> str:
        """Write calls as the model would, for a template that cannot."""

    @abstractmethod
    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        """Consume the calls that follow an opener."""

    @abstractmethod
    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """Build the grammar of all that follows the first opener."""


def expect(scanner: Scanner, *choices: str) -> Reading[str]:
    """Consume one of the choices, after any white space."""
    yield from scanner.skip_space()
    if (found := (yield from scanner.take(*choices))) is None:
        for choice in choices:  # A reply that is cut short must leave no piece of a tag behind.
            yield from scanner.skip(choice)
        raise MalformedCallError
    return found


def read_word(scanner: Scanner) -> Reading[str]:
    """Read a tool's name, or a call's id."""
    pieces: list[str] = []
    yield from scanner.run(_WORD, pieces.append)
    return "".join(pieces)


def before(scanner: Scanner, *markers: str) -> Reading[tuple[str, str]]:
    """Read the text before the next marker, and that marker."""
    pieces: list[str] = []
    if not (marker := (yield from scanner.until(markers, pieces.append))):
        raise MalformedCallError
    return "".join(pieces), marker
