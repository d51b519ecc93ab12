"""Turns values into JSON as they arrive, from JSON or from what is nearly JSON."""

import re
import sys
from collections.abc import Callable
from string import hexdigits
from typing import ClassVar

from rorqual.frontend.scanner import Emit, Reading, Scanner
from rorqual.frontend.tool_parsers.base import expect
from rorqual.frontend.tool_parsers.json_text import dump_json, escape, parse_json
from rorqual.frontend.tool_parsers.signatures import Signature
from rorqual.frontend.tool_parsers.sink import CallSink, MalformedCallError

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
SCALAR = f"{_NUMBER}|true|false|null|True|False|None"
WORD = re.compile(r"[\w.+-]*")

_MAX_DEPTH = 100  # Each level takes a few frames of Python's stack.
_BARE_KEY = re.compile(r"""[^:=,{}()<>\[\]"'\\\n\ud800-\udfff]*""")
_PLAIN_JSON = re.compile(r'[^"\\\x00-\x1f]*')
_PLAIN_PYTHON = re.compile(r"""[^"'\\]*""")
_ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class ValueReader:
    """A value reader passes valid JSON on as it is, and mends the slips that have one meaning.

    Those are a trailing comma, single quotes, bare keys, Python's constants, line breaks and
    backslashes left bare in a string, and the missing last bracket of a call's arguments.
    """

    quotes: ClassVar[tuple[str, ...]] = ('"', "'")
    is_json: ClassVar[bool] = True  # If not, JSON's usual spacing is written.

    def __init__(self, scanner: Scanner, emit: Emit, guess: Callable[[], None] | None = None):
        """Without `guess`, which is told of it, no missing bracket or quote is made up for."""
        self.scanner, self.emit, self.guess = scanner, emit, guess
        self.signature: Signature | None = None
        self.given: set[str] = set()  # The outermost keys.

    @classmethod
    def read_call(
        cls, scanner: Scanner, sink: CallSink, name: str, assign: str = ":", closer: str = "}"
    ) -> Reading[None]:
        """Pass on a call, from after the bracket that opens its arguments."""
        reader = cls(scanner, sink.arguments, sink.guess)
        reader.signature = sink.start(name)
        yield from reader.members(0, assign, closer)
        sink.end()

    def arguments(self) -> Reading[None]:
        """Pass on an object, which may be written inside a string, or as null if it is empty."""
        yield from self.scanner.skip_space()
        if (yield from self.scanner.take("{")):
            yield from self.members(0)
            return
        pieces: list[str] = []
        yield from ValueReader(self.scanner, pieces.append).value()
        if (text := "".join(pieces)) in ("null", '""', "[]"):
            self.emit("{}")
        elif text[0] == '"' and (inner := as_json(parse_json(text))) and inner[0] == "{":
            self.emit(inner)
        else:
            raise MalformedCallError

    def members(self, depth: int, assign: str = ":", closer: str = "}") -> Reading[None]:
        """Pass on keys and values as far as `closer`, as an object."""
        self.emit("{")
        first = True
        while (yield from self._has_more(closer, first=first, may_end=not depth)):
            key, first = (yield from self._key()), False
            if not depth:
                if key in self.given:
                    raise MalformedCallError
                self.given.add(key)
            before = yield from self.scanner.skip_space()
            yield from expect(self.scanner, assign)
            after = yield from self.scanner.skip_space()
            self.emit(f"{before}:{after}" if self.is_json else ": ")
            yield from self.value(depth + 1, None if depth else key)
        self.emit("}")

    def value(self, depth: int = 1, parameter: str | None = None) -> Reading[None]:
        if depth > _MAX_DEPTH:
            raise MalformedCallError
        match (yield from self.scanner.take("{", "[", *self.quotes)):
            case "{":
                yield from self.members(depth)
            case "[":
                self.emit("[")
                first = True
                while (yield from self._has_more("]", first=first)):
                    first = False
                    yield from self.value(depth + 1)
                self.emit("]")
            case None:
                yield from self.scalar(parameter)
            case quote:
                self.emit('"')
                yield from self.string(quote, self.emit, parameter)
                self.emit('"')

    def scalar(self, parameter: str | None) -> Reading[None]:
        if not re.fullmatch(SCALAR, word := (yield from self.scanner.read(WORD))):
            raise MalformedCallError
        if self.signature and parameter is not None and re.fullmatch(_NUMBER, word):
            types = self.signature.types(parameter)
            if "string" in types and types.isdisjoint(("integer", "number")):
                word = dump_json(word)
        self.emit(PYTHON_CONSTANTS.get(word, word))

    def string(self, quote: str, emit: Emit, parameter: str | None) -> Reading[None]:
        """Pass on the rest of a string that `quote` opened, as the inside of a JSON string."""
        if quote == '"':
            return _json_string(self.scanner, emit)
        return python_string(self.scanner, emit, quote, mending=True)

    def _key(self) -> Reading[str]:
        if quote := (yield from self.scanner.take(*self.quotes)):
            pieces: list[str] = []
            yield from self.string(quote, pieces.append, None)
            text = f'"{"".join(pieces)}"'
        elif key := (yield from self.scanner.read(_BARE_KEY)).strip():
            text = dump_json(key)
        else:
            raise MalformedCallError
        self.emit(text)
        return str(parse_json(text))

    def _has_more(self, closer: str, *, first: bool, may_end: bool = False) -> Reading[bool]:
        """Consume what comes before the next item, or else the closer."""
        scanner = self.scanner
        before = yield from scanner.skip_space()
        comma = "" if first else (yield from scanner.take(",")) or ""
        after = yield from scanner.skip_space()
        if (yield from scanner.take(closer)):
            self.emit(before + after if self.is_json else "")
            return False
        if first or comma:
            self.emit(before + comma + after if self.is_json else comma and ", ")
            return True
        if not (may_end and self.guess) or scanner.truncated:
            raise MalformedCallError
        self.guess()
        return False


def read_json_call(scanner: Scanner, sink: CallSink, name: str) -> Reading[None]:
    """Pass on a call whose arguments come next, as a JSON object."""
    sink.start(name)
    yield from ValueReader(scanner, sink.arguments, sink.guess).arguments()
    sink.end()


def as_json(text: str) -> str | None:
    """Give the JSON for a text that is one value, or nothing."""
    scanner, pieces = Scanner(), list[str]()
    scanner.feed(text := text.strip())
    scanner.close()
    try:
        next(ValueReader(scanner, pieces.append).value(), None)
    except MalformedCallError:
        return None
    return "".join(pieces) if scanner.position == len(text) else None


class _Backslashes:
    """This refuses a string in which some backslashes are bare, and others could be escapes.

    Nothing tells then whether `C:\\new\\dir` holds a line break.
    """

    def __init__(self) -> None:
        self._is_bare: bool | None = None

    def note(self, *, bare: bool) -> None:
        if self._is_bare not in (None, bare):
            raise MalformedCallError
        self._is_bare = bare


def python_string(
    scanner: Scanner, emit: Emit, quote: str, *, mending: bool = False
) -> Reading[None]:
    """Pass on a string. `mending` says that it stands where Python's rules may not be meant."""
    backslashes = _Backslashes()
    while True:
        yield from scanner.run(_PLAIN_PYTHON, lambda text: emit(escape(text)))
        if (char := (yield from scanner.next())) == quote:
            return
        if not char:
            raise MalformedCallError
        if mending and char == "\\" and (letter := (yield from scanner.peek())) != quote:
            backslashes.note(bare=letter not in _ESCAPES and letter not in _HEX_DIGITS)
        emit((yield from _python_escape(scanner)) if char == "\\" else escape(char))


def _python_escape(scanner: Scanner) -> Reading[str]:
    """Read what follows a backslash, as JSON. As in Python, an unknown escape stands for itself."""
    letter = yield from scanner.next()
    if letter not in _HEX_DIGITS:
        return escape(_ESCAPES.get(letter, "\\" + letter))
    digits = yield from _hex_digits(scanner, _HEX_DIGITS[letter])
    if len(digits) < _HEX_DIGITS[letter] or (code := int(digits, 16)) > sys.maxunicode:
        return escape(f"\\{letter}{digits}")
    return f"\\u{code:04x}" if code <= 0xFFFF else chr(code)


def _json_string(scanner: Scanner, emit: Emit) -> Reading[None]:
    backslashes = _Backslashes()
    while True:
        yield from scanner.run(_PLAIN_JSON, emit)
        match (yield from scanner.next()):
            case "":
                raise MalformedCallError
            case '"':
                return
            case "\\" if (yield from scanner.take("u")):
                # Without four hex digits, as in a path, the backslash is literal.
                digits = yield from _hex_digits(scanner, 4)
                if len(digits) < 4:
                    backslashes.note(bare=True)
                emit(("\\u" if len(digits) == 4 else "\\\\u") + digits)
            case "\\" if letter := (yield from scanner.take(*'"\\/bfnrt')):
                if letter != '"':
                    backslashes.note(bare=False)
                emit("\\" + letter)
            case "\\" if (yield from scanner.sees("'")):  # It may escape that quote, or be meant.
                raise MalformedCallError
            case "\\":
                backslashes.note(bare=True)
                emit(escape("\\"))
            case unescaped:
                emit(escape(unescaped))


def _hex_digits(scanner: Scanner, most: int) -> Reading[str]:
    digits = ""
    while len(digits) < most and (digit := (yield from scanner.take(*hexdigits))):
        digits += digit
    return digits
