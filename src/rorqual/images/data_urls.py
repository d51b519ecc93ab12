"""Reads and writes data URLs."""

import binascii
import re
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from rorqual.core.errors import RequestError
from rorqual.util.cancellation import checkpoint

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PIECE = re.compile(rb".{1,65536}[^%]*", re.DOTALL)  # It ends before an escape, never inside one.


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def data_url(base64: str, media_type: str = "") -> str:
    """Make a data URL. Some clients put a whole URL where only its data belongs."""
    return base64 if is_data_url(base64) else f"data:{media_type};base64,{base64}"


def read_data_url(url: str) -> bytes:
    """Decode a data URL, even with line breaks, percent escapes or lost padding."""
    head, _, data = url.encode(errors="replace").partition(b",")
    if not head.lower().endswith(b"base64"):
        if head.lower().startswith((b"data:text/", b"data:application/")):
            return b"".join(_unquoted(data))
        raise RequestError("an image's data URL must have the form data:image/png;base64,DATA")
    digits = b"".join(_unquoted(data)).translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise RequestError("the image's data is not valid base64") from None


def _unquoted(data: bytes) -> Iterator[bytes]:
    """Undo percent escapes piece by piece, since each takes a hundred bytes while it is read."""
    for piece in _PIECE.finditer(data):
        checkpoint()
        yield unquote_to_bytes(piece[0])
