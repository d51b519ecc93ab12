"""Parses JSON into typed values, with errors that name the field."""

import re
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from rorqual.core.errors import RequestError
from rorqual.util.cancellation import checkpoint

T = TypeVar("T")

_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF = rb"%b(?!%b)|%b|\xed[\xa0-\xbf][\x80-\xbf]" % (_HIGH, _LOW, _LOW)
# Whole pairs and escaped backslashes are passed over, so that what follows one is not misread.
_SOUND = rb"[^\\\xed]{1,256}|\\\\|%b%b|(?!%b)." % (_HIGH, _LOW, _HALF)
_PIECE = re.compile(rb"(?P<half>%b)|(?:%b){1,4096}+" % (_HALF, _SOUND), re.DOTALL)
_MOST_FIELDS = 2**17  # A dictionary of more would hold the GIL for long.
_COMPLAINT = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$\.?([^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")


class JsonBody:
    """A request's body. One pass finds its fields, and each shape then decodes only its own."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._fields: dict[str, msgspec.Raw] | None = None

    @property
    def fields(self) -> dict[str, msgspec.Raw]:
        if self._fields is None:
            self._fields = parse(self._data, dict[str, msgspec.Raw])
        return self._fields

    def part_for(self, shape: type[msgspec.Struct]) -> bytes:
        """Give JSON that holds all that the shape reads."""
        if self._fields is None and self._data.count(b":") > _MOST_FIELDS:
            return self._data
        names = shape.__struct_encode_fields__
        return msgspec.json.encode({name: v for name, v in self.fields.items() if name in names})


def parse(body: bytes | JsonBody, shape: type[T], path: str = "") -> T:
    """Parse a body, or the value at `path` in one."""
    checkpoint()
    if isinstance(body, JsonBody):
        assert issubclass(shape, msgspec.Struct)
        body = body.part_for(shape)
    try:
        return _decode(body, shape)
    except msgspec.ValidationError as error:
        raise _invalid(error, path) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    except RecursionError:
        raise RequestError("the request body is nested too deeply") from None


def element(given: Sequence[T | msgspec.Raw], index: int, shape: type[T], field: str) -> T:
    """Give an element of an array, which may have been left as JSON until it is needed."""
    each = given[index]
    return parse(bytes(each), shape, f"{field}[{index}]") if isinstance(each, msgspec.Raw) else each


def convert(value: object, shape: type[T], strict: bool = True) -> T:
    """Check a value that comes from Python as `parse` checks JSON.

    Unless it is `strict`, text may stand for a number or a switch, as in a URL.
    """
    try:
        return msgspec.convert(value, shape, strict=strict)
    except msgspec.ValidationError as error:
        raise _invalid(error) from None


def _decode(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeDecodeError):
        # JavaScript clients cut strings in mid-character, and then replay them on every turn.
        if (repaired := _without_half_pairs(body)) == body:
            raise
        return msgspec.json.decode(repaired, type=shape)


def _without_half_pairs(body: bytes) -> bytearray:
    """Replace lone surrogates piece by piece, since one search would hold the GIL too long."""
    repaired, at = bytearray(), 0
    while at < len(body):
        checkpoint()
        piece = _PIECE.match(body, at)
        assert piece  # The pattern takes any byte.
        repaired += "\ufffd".encode() if piece["half"] else piece[0]
        at = piece.end()
    return repaired


def _invalid(error: msgspec.ValidationError, path: str = "") -> RequestError:
    match = _COMPLAINT.fullmatch(str(error))
    assert match  # The pattern takes any text.
    complaint, field = match.groups()
    field = ".".join(filter(None, (path, field)))
    if missing := _MISSING.fullmatch(complaint):
        field = f"{field}.{missing[1]}" if field else missing[1]
        return RequestError(f"{field} is required", field)
    return RequestError(f"{field or 'the request body'}: {complaint}", field or None)
