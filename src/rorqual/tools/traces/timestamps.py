"""A column of dates and times. Only the time between them matters, and one spelling holds for all.

So 01/02/2024 needs no guess, unless the trace spans days that read both ways.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from rorqual.tools.traces.request import LineError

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


def seconds_from_first(cells: Sequence[tuple[int, str]]) -> list[float]:
    """Each cell comes with its line. The earliest is at 0."""
    parts = [_split(number, text) for number, text in cells]
    days = _days({date: cell for (date, _), cell in zip(parts[::-1], cells[::-1], strict=True)})
    seconds = [days[date] * _DAY + time for date, time in parts]
    first = min(seconds, default=0)
    return [round(each - first, 6) for each in seconds]


def _split(number: int, text: str) -> tuple[str, float]:
    """The date's words, and the seconds since its midnight in UTC."""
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
    """Days since the first date. Each is given with the first cell that has it."""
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
