"""Defines the interface of tool parsers, and the steps that they share."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.scanner import Reading, Scanner

WrittenCall = tuple[str, Mapping[str, Any]]  # A name and its arguments.


class MalformedCallError(Exception):
    """What follows an opener is no call, or has stopped being one."""


class CallSink(Protocol):
    """A sink receives each call from a tool parser as it is read."""

    def start(self, name: str) -> Tool: ...

    def arguments(self, text: str) -> None:
        """Take the next stretch of a JSON object."""

    def end(self) -> None: ...


class ToolParser(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def openers(self) -> Sequence[str]:
        """These begin calls. The first is the one that is written."""

    @property
    def markup(self) -> Sequence[str]:
        """These are the spellings in calls that a tokenizer may have a control token for."""

    @property
    def bare(self) -> bool:
        """Whether a reply that begins with `{` may be calls without an opener."""

    @property
    def ends_reasoning(self) -> bool:
        """Whether an opener counts in reasoning too. Most models only draft calls there."""

    def write(self, calls: Sequence[WrittenCall]) -> str:
        """Write calls as the model would, for a template that cannot."""

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        """Consume the calls that follow an opener."""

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


def before(scanner: Scanner, *markers: str) -> Reading[tuple[str, str]]:
    """Read the text before the next marker, and that marker."""
    pieces: list[str] = []
    if not (marker := (yield from scanner.until(markers, pieces.append))):
        raise MalformedCallError
    return "".join(pieces), marker
