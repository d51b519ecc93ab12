"""JSON to typed values, with errors that name the field."""

import re
from typing import TypeVar

import msgspec

from rorqual.errors import RequestError

T = TypeVar("T")

# Pairs and escaped backslashes are matched too, so that no part of them is taken for a half.
_SURROGATE = re.compile(
    rb"(\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)"
    rb"|\\u[dD][89a-fA-F][0-9a-fA-F]{2}|\xed[\xa0-\xbf][\x80-\xbf]"
)
_COMPLAINT = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$\.?([^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")


def parse(body: bytes, shape: type[T]) -> T:
    try:
        try:
            return msgspec.json.decode(body, type=shape)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError):
            # JavaScript clients cut strings in mid-character, and then replay them on every turn.
            mended = _SURROGATE.sub(lambda match: match[1] or "\ufffd".encode(), body)
            return msgspec.json.decode(mended, type=shape)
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


def _invalid(error: msgspec.ValidationError) -> RequestError:
    match = _COMPLAINT.fullmatch(str(error))
    assert match  # The pattern takes any text.
    complaint, field = match.groups()
    if missing := _MISSING.fullmatch(complaint):
        field = f"{field}.{missing[1]}" if field else missing[1]
        return RequestError(f"{field} is required", field)
    return RequestError(f"{field or 'the request body'}: {complaint}", field or None)
