"""Reads Azure's traces: a table of times and lengths, as published or saved by a spreadsheet."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from rorqual.tools.traces.request import MOST_TOKENS, LineError, TracedRequest
from rorqual.tools.traces.timestamps import seconds_from_first

BLOCK_TOKENS = 512  # It names no blocks, so any size will do.

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 20
_GROUPED = re.compile(r"([1-9]\d{0,2}(?:[,.'\u2019\s]\d{3})+)(?:[.,]0{1,2})?")


def read_table(lines: Iterator[tuple[int, str]]) -> Iterator[TracedRequest]:
    separator, header = _find_header(lines)
    places = [header.index(name.lower()) for name in _COLUMNS]
    moments, lengths = [], []
    for number, line in lines:
        cells = _cells(number, line, separator)
        if not any(cells) or _names(cells) == header:  # Joined files repeat their header.
            continue
        if len(cells) <= max(places) or any(cells[len(header) :]):
            raise LineError(number, f"it has {len(cells)} cells, and the header {len(header)}")
        moment, context, generated = (cells[place] for place in places)
        moments.append((number, moment))
        lengths.append((_count(number, 1, context), _count(number, 2, generated)))
    for seconds, pair in zip(seconds_from_first(moments), lengths, strict=True):
        yield TracedRequest(seconds, *pair, BLOCK_TOKENS, ())


def _find_header(lines: Iterator[tuple[int, str]]) -> tuple[str, list[str]]:
    first = 0
    for number, line in islice(lines, _MOST_TITLE_LINES):
        first = first or number
        for separator in _SEPARATORS:
            names = _names(_cells(number, line, separator))
            if all(name.lower() in names for name in _COLUMNS):
                return separator, names
    raise LineError(first, f"neither a JSON object nor a header with {', '.join(_COLUMNS)}")


def _cells(number: int, line: str, separator: str) -> list[str]:
    try:
        [cells] = csv.reader([line], delimiter=separator, skipinitialspace=True)
    except csv.Error as error:
        raise LineError(number, error) from None
    return [cell.strip() for cell in cells]


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell).lower() for cell in cells]


def _count(number: int, column: int, cell: str) -> int:
    grouped = _GROUPED.fullmatch(cell)  # A count is whole, so 4.808 can only be thousands.
    with suppress(ValueError):
        count = float(re.sub(r"\D", "", grouped[1]) if grouped else cell.replace(",", "."))
        if count.is_integer() and 0 <= count <= MOST_TOKENS:
            return int(count)
    raise LineError(number, f"{_COLUMNS[column]} must be a count of tokens, not {cell!r:.40}")
