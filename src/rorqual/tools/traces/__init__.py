"""Reads traces: when requests came, how long they were, and which prefixes they shared."""

import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from rorqual.tools.traces.json_lines import read_json_lines
from rorqual.tools.traces.request import LineError, TracedRequest, TraceError
from rorqual.tools.traces.table import read_table

__all__ = ["TraceError", "TracedRequest", "read_trace"]

_UNPACKERS: dict[bytes, Callable[..., Any]] = {b"\xfd7": lzma.open, b"\x1f\x8b": gzip.open}


def read_trace(path: Path) -> Iterator[TracedRequest]:
    """Yield the requests in file order. The file may be compressed with xz or gzip."""
    try:
        with _open(path) as file:
            stripped = ((n, line.strip(" \r\n\ufeff\x1a")) for n, line in enumerate(file, 1))
            lines = ((number, line) for number, line in stripped if line.strip())
            if first := next(lines, None):
                read = read_json_lines if first[1].lstrip().startswith(("{", "[")) else read_table
                yield from read(chain([first], lines))
    except LineError as error:
        raise TraceError(f"{path}, {error}") from None
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
        raise TraceError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None


@contextmanager
def _open(path: Path) -> Iterator[io.TextIOWrapper]:
    """Open the file as text, and only once, since it may be a pipe."""
    with path.open("rb") as file:
        unpack = _UNPACKERS.get(file.peek(2)[:2])
        data = unpack(file) if unpack else file
        with io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4])) as text:
            yield text
