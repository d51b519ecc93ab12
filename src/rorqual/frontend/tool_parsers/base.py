"""What every way of spelling tool calls must offer."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.scanner import Reading, Scanner

Call = tuple[str, Mapping[str, Any]]  # A name and its arguments.


class MalformedCallError(Exception):
    """What follows an opener is no call, or has stopped being one."""


class CallSink(Protocol):
    def start(self, name: str) -> Tool: ...

    def arguments(self, text: str) -> None:
        """The next stretch of a JSON object."""

    def end(self) -> None: ...


class ToolParser(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def openers(self) -> Sequence[str]:
        """What begins calls. The first is the one that is written."""

    @property
    def markup(self) -> Sequence[str]:
        """Every spelling in calls that a tokenizer may have a control token for."""

    @property
    def bare(self) -> bool:
        """Whether a reply that begins with `{` may be calls without an opener."""

    @property
    def ends_reasoning(self) -> bool:
        """Whether an opener counts in reasoning too. Most models only draft calls there."""

    def write(self, calls: Sequence[Call]) -> str:
        """For templates that cannot."""

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        """Consume the calls that follow an opener."""

    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """A grammar for all that follows the first opener."""


def expect(scanner: Scanner, *choices: str) -> Reading[str]:
    """Consume one of the choices, after any white space."""
    yield from scanner.skip_space()
    if (found := (yield from scanner.take(*choices))) is None:
        for choice in choices:  # A reply that is cut short must leave no piece of a tag behind.
            yield from scanner.skip(choice)
        raise MalformedCallError
    return found


def before(scanner: Scanner, *markers: str) -> Reading[tuple[str, str]]:
    """The text before the next marker, and that marker."""
    pieces: list[str] = []
    if not (marker := (yield from scanner.until(markers, pieces.append))):
        raise MalformedCallError
    return "".join(pieces), marker
