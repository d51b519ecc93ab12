"""Defines the interface of tool parsers, and the steps that they share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.lark import Head, Lark
from rorqual.frontend.scanner import Reading, Scanner
from rorqual.frontend.tool_parsers.sink import CallSink, MalformedCallError

Calls = Sequence[tuple[str, Mapping[str, Any]]]  # Each is a name and its arguments.

_WORD = re.compile(r"[\w.:/-]*")
_SURPLUS = re.compile(r"[\s)\]}]*")
_REMAINS = (*".,:=\"')]}",)  # With these, what follows a call is the rest of it.


class ToolParser(ABC):
    name: str
    openers: Sequence[str]  # These begin a block of calls. The first is the one that is written.
    closer = ""  # This ends a block.
    call_opener = ""  # This begins each call in a block, and so shows a call without the block's.
    markup: Sequence[str]  # The spellings in calls that a tokenizer may have a control token for.
    stops: Sequence[str] = ()  # Tokens that end a reply, beside the one that closes a turn.
    clues: Sequence[str] = ()  # Text that marks the family's templates where they show no call.
    bare = False  # The family writes calls without an opener, at the start of a reply.
    heads: Sequence[Head] = ()  # How a grammar lets such a call begin.
    escapes = False  # A call that stands in a value is escaped, and cannot be read as one.
    ends_reply = False  # No text after calls counts.

    @property
    def starts(self) -> tuple[str, ...]:
        """These markers begin calls wherever they stand."""
        return (*self.openers, self.call_opener) if self.call_opener else tuple(self.openers)

    @property
    def tags(self) -> tuple[str, ...]:
        """These are all the markers in calls."""
        return (*self.markup, *self.starts, self.closer)

    def leads(self, names: Sequence[str]) -> tuple[str, ...]:
        """Give the text with which a line begins, if it is a call whose opener is missing."""
        return ()

    @abstractmethod
    def write(self, calls: Calls) -> str:
        """Write calls as the model would, for a template that cannot."""

    @abstractmethod
    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        """Consume the calls between an opener and the closer."""

    @abstractmethod
    def rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """Build the grammar of all that follows the first opener."""

    def read_block(self, scanner: Scanner, sink: CallSink, follower: str = "") -> Reading[None]:
        """Consume a block of calls. The last is finished only if what comes next bears it out.

        A `follower` that comes next is looked past.
        """
        sink.opened = yield from scanner.take_all(*self.openers)
        if not (sink.opened or self.bare):
            sink.lacks(*self.openers)
        yield from scanner.skip_space()
        yield from self.read(scanner, sink)
        gap = yield from scanner.read(_SURPLUS)
        closed = yield from scanner.take_all(self.closer)
        end = scanner.position
        yield from scanner.take_all(follower)
        gap += yield from scanner.skip_space()
        if (yield from scanner.sees(*self.starts)):
            is_clear = closed or not (sink.guessed and self.closer)
        elif (yield from scanner.peek()):
            # Text may follow only a call that leaves no doubt of where it ends.
            if self.closer:
                is_clear = closed or (sink.opened and "\n" in gap)
            else:
                is_clear = sink.opened or (not sink.free and ("\n" in gap or " " not in gap))
            is_clear &= not (sink.guessed or (yield from scanner.sees(*_REMAINS, *self.markup)))
        else:
            is_clear = True
        if not is_clear:
            raise MalformedCallError
        scanner.seek(end)
        if self.closer and not closed:
            if scanner.truncated or not (sink.opened or self.call_opener):
                raise MalformedCallError
            sink.lacks(self.closer)
        sink.finish()


def expect(scanner: Scanner, *choices: str) -> Reading[str]:
    """Consume one of the choices, after any white space."""
    yield from scanner.skip_space()
    if (found := (yield from scanner.take(*choices))) is None:
        raise MalformedCallError
    return found


def want(scanner: Scanner, sink: CallSink, marker: str) -> Reading[bool]:
    """Consume a marker without which a call is still clear, however often it is written."""
    if not (found := (yield from scanner.take_all(marker))):
        sink.lacks(marker)
    return found


def read_word(scanner: Scanner) -> Reading[str]:
    """Read a tool's name, or a call's id."""
    return scanner.read(_WORD)
