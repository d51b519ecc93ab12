"""JSON to typed values, with errors that name the field."""

import re
from typing import TypeVar

import msgspec

from rorqual.errors import RequestError

T = TypeVar("T")

_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_PAIR = re.compile(
    rb"%b(?!%b)|%b(?<!%b%b)|\xed[\xa0-\xbf][\x80-\xbf]" % (_HIGH, _LOW, _LOW, _HIGH, _LOW)
)
_COMPLAINT = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$\.?([^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")


def parse(body: bytes, shape: type[T]) -> T:
    try:
        return _decode(body, shape)
    except msgspec.ValidationError as error:
        raise _invalid(error) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    except RecursionError:
        raise RequestError("the request body is nested too deeply") from None


def convert(value: object, shape: type[T]) -> T:
    """The same checks for values that come from Python."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise _invalid(error) from None


def _decode(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeDecodeError):
        # JavaScript clients cut strings in mid-character, and then replay them on every turn.
        # Escaped backslashes are respelled first, so that what follows one is not misread.
        mended, halves = _HALF_PAIR.subn("\ufffd".encode(), body.replace(rb"\\", rb"\u005c"))
        if not halves:
            raise
        return msgspec.json.decode(mended, type=shape)


def _invalid(error: msgspec.ValidationError) -> RequestError:
    match = _COMPLAINT.fullmatch(str(error))
    assert match  # The pattern takes any text.
    complaint, field = match.groups()
    if missing := _MISSING.fullmatch(complaint):
        field = f"{field}.{missing[1]}" if field else missing[1]
        return RequestError(f"{field} is required", field)
    return RequestError(f"{field or 'the request body'}: {complaint}", field or None)
