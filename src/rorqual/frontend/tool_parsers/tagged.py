"""Reads calls that have tags around each parameter: Qwen Coder's, GLM's and DSML's.

Their strings are not escaped, so a tag may be part of a value, and a value may lack its closer.
What follows a tag tells which it is.
"""

import re
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from rorqual.frontend.scanner import Emit, Reading, Scanner
from rorqual.frontend.tool_parsers.base import ToolParser
from rorqual.frontend.tool_parsers.json_text import dump_json, escape, parse_json
from rorqual.frontend.tool_parsers.signatures import ANY, Signature, Types, type_of
from rorqual.frontend.tool_parsers.sink import CallSink, MalformedCallError
from rorqual.frontend.tool_parsers.values import PYTHON_CONSTANTS, ValueReader, as_json

KEY = re.compile(r'[^<>"\n\ud800-\udfff]*')

_LAST_TAG = re.compile(r"<([^<>\n]*)>?\s*\Z")
_LIKE_MARKUP = re.compile("param|arg_|value|function|invoke|tool_call|think|[\ud800-\udfff]")
_TAIL = 128  # Of a value, as much as holds a tag.
_TRIAL_LINES = 8  # A trial looks no further past a call, since the stream waits for it.


class Header(NamedTuple):
    """A header is the markup before a parameter's value."""

    key: str
    is_string: bool | None = None  # If it says.
    lacking: str = ""  # A marker that it should have had.


class TaggedToolParser(ToolParser):
    call_closer: str
    parameter_opener: str
    parameter_closer: str
    header_tags: Sequence[str] = ()  # Those of a header, after its first.
    listed = False  # A block may hold several calls.
    lined = True  # Each header begins a line.
    padded = False  # A line break on each side of a value is not part of it.

    @property
    def tags(self) -> tuple[str, ...]:
        return (*super().tags, self.call_closer, self.parameter_opener, self.parameter_closer)

    @abstractmethod
    def read_name(self, scanner: Scanner, sink: CallSink) -> Reading[str | None]:
        """Read the markup that names a tool, if it comes next."""

    @abstractmethod
    def read_header(self, scanner: Scanner, *, lined: bool) -> Reading[Header | None]:
        """Read a header, if one comes next. `lined` says that it begins a line."""

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[None]:
        while True:
            if not (name := (yield from self.read_name(scanner, sink))):
                raise MalformedCallError
            yield from _CallReader(self, scanner, sink, sink.start(name)).read()
            end = scanner.position
            yield from scanner.skip_space()
            if not (yield from scanner.sees(self.call_opener)):
                scanner.seek(end)
                return


class _CallReader:
    """This reads one call, from after its name. It leaves the block's closer."""

    def __init__(
        self, tags: TaggedToolParser, scanner: Scanner, sink: CallSink, signature: Signature
    ) -> None:
        self._tags, self._scanner, self._sink, self._signature = tags, scanner, sink, signature
        self._opener = tags.call_opener or tags.openers[0]
        self._inner = (tags.parameter_opener, tags.parameter_closer, *tags.header_tags)
        self._given: set[str] = set()
        self._is_unclosed = False  # A value has lacked its closer.
        self._goes_on = 0  # The call is known to go on as far as this position.

    def read(self) -> Reading[None]:
        scanner, sink, tags = self._scanner, self._sink, self._tags
        sink.arguments("{")
        while True:
            start = scanner.position
            lined = "\n" in (yield from scanner.skip_space())
            if not (header := (yield from tags.read_header(scanner, lined=lined))):
                break
            if header.key in self._given:
                raise MalformedCallError
            if header.lacking:
                self._lacks(header.lacking)
            sink.arguments(f"{', ' * bool(self._given)}{dump_json(header.key)}: ")
            self._given.add(header.key)
            yield from self._read_value(header, lined)
        scanner.seek(start)
        if not (yield from self._is_ending()):
            raise MalformedCallError
        if not (yield from scanner.take_all(tags.call_closer)):
            if (yield from self._sees_past_space(tags.call_opener)):
                if not self._given:  # The name may be doubled.
                    raise MalformedCallError
                sink.guess(every_parameter=True)
            if scanner.truncated:
                raise MalformedCallError
            self._lacks(tags.call_closer)
        elif tags.call_closer == tags.closer:
            scanner.put_back(tags.closer)
        sink.arguments("}")
        sink.end()

    def _read_value(self, header: Header, lined: bool) -> Reading[None]:
        scanner, sink, tool = self._scanner, self._sink, self._signature.tool
        is_json = header.key in self._signature.held_as_json and not header.is_string
        types = ANY if is_json else self._signature.types(header.key)
        on_own_lines = self._tags.padded and bool((yield from scanner.take("\n")))
        if self._tags.padded and not on_own_lines and (yield from scanner.sees("\r\n")):
            raise MalformedCallError  # That line break may be the markup's or the value's.
        if self._tags.lined and not lined and (yield from scanner.sees("\n")):
            raise MalformedCallError  # That line break may belong before the header.
        if header.is_string is not None:
            is_string = header.is_string and "string" in types
        elif is_string := types & ANY <= {"string", "null"} and "string" in types:
            is_string = not ("null" in types and (yield from scanner.sees("null", "None")))

        pieces: list[str] = []
        emit = (lambda text: sink.arguments(escape(text))) if is_string else pieces.append
        sink.arguments('"' * is_string)
        text = _Text(emit)
        if is_json and (yield from scanner.sees(*'"[{')):  # Its strings may hold the closer.
            yield from ValueReader(scanner, text.add).value()
        if not tool.strict:  # A grammar ends a strict tool's value at the first closer.
            follows_guess = self._is_unclosed
            yield from self._read_text(text, header, lined, on_own_lines)
            if follows_guess and text.is_blank:  # The header may stand before the missing closer.
                raise MalformedCallError
        elif (yield from scanner.until((self._tags.parameter_closer,), text.add)):
            text.end(strip=self._tags.padded)
        else:
            raise MalformedCallError
        sink.arguments('"' if is_string else _typed("".join(pieces), types, header))

    def _read_text(
        self, text: "_Text", header: Header, lined: bool, on_own_lines: bool
    ) -> Reading[None]:
        """Read a value as far as its closer, or as far as the place where that is missing."""
        scanner, sink, tags = self._scanner, self._sink, self._tags
        markers = (*self._inner, self._opener, tags.call_closer, tags.closer)
        unclosed: list[bool] = []  # For each header in the value: does it stand as real ones do?
        has_closer = False
        while marker := (yield from scanner.until(markers, text.add)):
            scanner.put_back(marker)
            start, stands = scanner.position, text.begins_line or not on_own_lines
            if marker == self._opener and (yield from self._read_example()):
                text.add(scanner.since(start))
                continue
            if marker == tags.parameter_closer:
                yield from scanner.take(marker)
                if (yield from self._closes(nested=bool(unclosed))):
                    # The value's last line break may belong after the closer.
                    has_break = text.ends_in_blank_line if tags.padded else text.ends_in_break
                    is_glued = tags.lined and lined and (yield from scanner.sees("<"))
                    if any(unclosed) or (has_break and is_glued):
                        raise MalformedCallError
                    text.end(strip=tags.padded)
                    return
                if not (unclosed and unclosed.pop()):
                    has_closer = True
                    yield from self._note_stray_closer(stands, lined)
            elif marker in self._inner:
                found = yield from self._header_ahead(lined)
                if text.is_blank and (found.key == header.key if found else stands):
                    raise MalformedCallError  # The header may be doubled.
                if has_closer:  # Another parameter's header may be broken, or another call's.
                    if found and found.key in self._given and stands:
                        raise MalformedCallError
                    sink.guess(every_parameter=True)
                if found and self._is_wanted(found.key):
                    if stands and not (unclosed or found.lacking):
                        break
                    sink.guess(every_parameter=not unclosed)
                if found and not found.lacking:
                    unclosed.append(stands and (text.begins_line or not lined))
            elif marker != self._opener and stands and (yield from self._is_ending(doubled=False)):
                break
            scanner.seek(start)
            yield from scanner.take(marker)
            text.add(marker)

        # The closer is missing. After a blank line, it is unclear how many breaks the value has.
        is_unclear = text.is_blank or (tags.padded and text.ends_in_blank_line)
        if not marker or scanner.truncated or unclosed or header.lacking or is_unclear:
            raise MalformedCallError
        if text.ends_like_closer(header.key):
            raise MalformedCallError
        self._lacks(tags.parameter_closer)
        self._is_unclosed = True
        text.end(strip=lined or tags.padded)

    def _closes(self, *, nested: bool) -> Reading[bool]:
        """Say whether what comes next shows that a parameter's closer ended the value."""
        if header := (yield from self._header_ahead(True)):
            is_wanted = self._is_wanted(header.key)
            return is_wanted or not (nested or header.lacking)
        return (yield from self._is_ending())

    def _note_stray_closer(self, stands: bool, lined: bool) -> Reading[None]:
        """Note a closer that has just been found to be part of a value."""
        scanner = self._scanner
        ends_line = "\n" in (yield from scanner.skip_space())
        if stands and (yield from scanner.sees(self._tags.parameter_closer)):
            raise MalformedCallError  # It may as well be doubled.
        # If it stands as a real one does, the next parameter's header may be missing.
        is_last_tag = yield from scanner.sees(self._tags.call_closer)
        if stands and ends_line and lined and self._tags.lined and not is_last_tag:
            self._sink.guess(every_parameter=True)

    def _read_example(self) -> Reading[bool]:
        """Consume a whole call inside a value, if one comes next."""
        scanner, tags, start = self._scanner, self._tags, self._scanner.position
        if not tags.call_opener:
            yield from scanner.take(self._opener)
        named = yield from tags.read_name(scanner, self._sink)
        if not (named and (yield from self._header_ahead(True))):
            scanner.seek(start)
            return False
        if not (yield from scanner.until((tags.call_closer,))):
            raise MalformedCallError
        return True

    def _header_ahead(self, lined: bool) -> Reading[Header | None]:
        start = self._scanner.position
        yield from self._scanner.skip_space()
        header = yield from self._tags.read_header(self._scanner, lined=lined)
        self._scanner.seek(start)
        return header

    def _is_ending(self, *, doubled: bool = True) -> Reading[bool]:
        """Say whether the call ends here: none of its tags comes later, before the next call."""
        scanner, tags, start = self._scanner, self._tags, self._scanner.position
        if start < self._goes_on:
            return False
        yield from scanner.skip_space()
        ends = not (yield from scanner.peek()) or (
            yield from scanner.sees(tags.call_closer, tags.closer, *tags.starts)
        )
        if ends:
            take = scanner.take_all if doubled and not tags.listed else scanner.take
            yield from take(tags.call_closer)
            own, marker = (*self._inner, tags.call_closer), None
            if not (yield from self._sees_unopened_call()):
                for lines in count():
                    marker = yield from scanner.until((*own, self._opener, "\n"))
                    if marker != "\n" or (self._sink.is_trial and lines == _TRIAL_LINES):
                        break
            if marker and marker in own:
                scanner.put_back(marker)
                ends, self._goes_on = False, scanner.position
        scanner.seek(start)
        return ends

    def _sees_unopened_call(self) -> Reading[bool]:
        scanner, start = self._scanner, self._scanner.position
        yield from scanner.skip_space()
        name = yield from self._tags.read_name(scanner, self._sink)
        is_call = name in self._sink.signatures.tools and (yield from self._header_ahead(True))
        scanner.seek(start)
        return bool(is_call)

    def _sees_past_space(self, marker: str) -> Reading[bool]:
        start = self._scanner.position
        found = yield from self._scanner.take_all(marker)
        self._scanner.seek(start)
        return found

    def _is_wanted(self, key: str) -> bool:
        return key not in self._given and self._signature.takes(key)

    def _lacks(self, marker: str) -> None:
        self._sink.lacks(marker)
        self._sink.guess()


class _Text:
    """This is a value's text. It holds back a last line break, which may belong to the markup."""

    def __init__(self, emit: Emit) -> None:
        self.is_blank = True
        self._emit = emit
        self._tail = ""

    @property
    def begins_line(self) -> bool:
        return self._tail[-1:] in ("", "\n")

    @property
    def ends_in_break(self) -> bool:
        return self._tail.endswith("\n")

    @property
    def ends_in_blank_line(self) -> bool:
        return self._tail[-2:] in ("\n", "\n\n")

    def ends_like_closer(self, key: str) -> bool:
        """Say whether it ends with what may be its closer, misspelled or named after its key."""
        tail = self._tail.rstrip()
        if not (tag := _LAST_TAG.search(tail)):
            return "\ud800" <= tail[-1:] <= "\udfff"  # A control token.
        return tag[1] in ("/", f"/{key}") or bool(_LIKE_MARKUP.search(tag[1]))

    def add(self, text: str) -> None:
        if not text:
            return
        self._emit("\n" * self.ends_in_break + text.removesuffix("\n"))
        self._tail = (self._tail + text)[-_TAIL:]
        self.is_blank &= text.isspace()

    def end(self, *, strip: bool) -> None:
        self._emit("\n" * (self.ends_in_break and not strip))


def _typed(text: str, types: Types, header: Header) -> str:
    """Give a text as JSON: as the value that it spells if it may be that, or else as a string."""
    written: str | None = PYTHON_CONSTANTS.get(text.strip(), text.strip())
    if "string" not in types and text.strip().lower() in ("true", "false", "null"):
        written = text.strip().lower()
    if types != ANY and types & {"array", "object"} and text.lstrip().startswith(("[", "{")):
        written = as_json(text)  # Some templates show these as Python prints them.
    with suppress(ValueError):
        kind = type_of(parse_json(written or ""))
        # A quoted text is a string with its quotes, unless nothing says that it is raw.
        is_typed = kind in types if kind != "string" else types == ANY or header.is_string is False
        if written and f'"{text}' not in types and (is_typed or "string" not in types):
            return written
    return dump_json(text)
