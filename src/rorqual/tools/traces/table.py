"""Reads Azure's traces: a table of times and lengths, as published or saved by a spreadsheet."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice

from rorqual.tools.traces.request import MOST_TOKENS, LineError, TracedRequest

BLOCK_TOKENS = 512  # It names no blocks, so any size will do.

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 20
_GROUPED = re.compile(r"([1-9]\d{0,2}(?:[,.'\u2019\s]\d{3})+)(?:[.,]0{1,2})?")
_DAY = 24 * 3600
_MOMENT = re.compile(
    r"(?P<date>.+?)[\sT,_]+(?P<h>[01]?\d|2[0-3]):(?P<m>[0-5]\d)(?::(?P<s>[0-5]\d(?:[.,]\d+)?))?"
    r"\s*(?:(?P<half>[AP])\.?M\.?)?\s*(?:Z|UTC|GMT)?(?:(?P<zh>[+-]\d\d):?(?P<zm>\d\d)?)?",
    re.IGNORECASE,
)
_UNIX = re.compile(r"(\d{9,10}|(?P<milliseconds>\d{12,13}))([.,]\d+)?")
_WEEKDAY_OR_ORDINAL = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)", re.I)
_ORDERS = [
    "%Y %m %d",
    "%Y%m%d",
    *(
        order.format(month=month, year=year)
        for order in ("%d {month} {year}", "{month} %d {year}")
        for month in ("%m", "%b", "%B")
        for year in ("%Y", "%y")
    ),
]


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
    for seconds, pair in zip(_seconds_from_first(moments), lengths, strict=True):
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


def _seconds_from_first(cells: Sequence[tuple[int, str]]) -> list[float]:
    """Read a column of times, each with its line, as seconds since the earliest.

    One spelling holds for all, so 01/02/2024 needs no guess unless the days read both ways.
    """
    parts = [_split(number, text) for number, text in cells]
    days = _days({date: cell for (date, _), cell in zip(parts[::-1], cells[::-1], strict=True)})
    seconds = [days[date] * _DAY + time for date, time in parts]
    first = min(seconds, default=0)
    return [round(each - first, 6) for each in seconds]


def _split(number: int, text: str) -> tuple[str, float]:
    """Split a time into the words of its date, and the seconds since that midnight in UTC."""
    if unix := _UNIX.fullmatch(text):
        return "1970 01 01", float(text.replace(",", ".")) / (1000 if unix["milliseconds"] else 1)
    if not (match := _MOMENT.fullmatch(text)):
        raise _unreadable(number, text)
    hour = int(match["h"])
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].upper() == "P")
    minutes = hour * 60 + int(match["m"])
    if zone := match["zh"]:
        minutes -= int(zone) * 60 + int(zone[0] + (match["zm"] or "0"))
    words = re.findall(r"[^\W_]+", _WEEKDAY_OR_ORDINAL.sub("", match["date"]))
    return " ".join(words), minutes * 60 + float((match["s"] or "0").replace(",", "."))


def _days(dates: dict[str, tuple[int, str]]) -> dict[str, int]:
    """Count the days since the first date. Each is given with the first cell that has it."""
    readings: dict[str, list[int]] = {order: [] for order in _ORDERS}
    ordered = sorted(dates, key=dates.__getitem__)
    for count, date in enumerate(ordered, 1):
        for order, days in readings.items():
            with suppress(ValueError):
                days.append(datetime.strptime(date, order).toordinal())
        if not (readings := {o: days for o, days in readings.items() if len(days) == count}):
            raise _unreadable(*dates[date])
    since = {}
    for at, date in enumerate(ordered):
        since[date], *others = {days[at] - days[0] for days in readings.values()}
        if others:
            number, text = dates[date]
            raise LineError(number, f"{text!r:.40} may give day or month first; write YYYY-MM-DD")
    return since


def _unreadable(number: int, text: str) -> LineError:
    example = "a date and time like the others, such as 2023-11-16 18:17:03.98"
    return LineError(number, f"TIMESTAMP must be {example}, not {text!r:.40}")
