"""Sizes and durations as options spell them."""

import re
from contextlib import suppress
from decimal import Decimal, DecimalException

from rich.filesize import decimal

from rorqual.core.errors import StartupError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) ?(?:([KMGT])i?)?B?", re.IGNORECASE | re.ASCII)
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhdSHD])", re.ASCII)  # M might mean months.
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600}


def parse_size(option: str, text: str) -> int:
    """Bytes, from text such as 512M or 1.5GiB. The units are powers of 1024."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise StartupError(f"{option} must be a size such as 512M or 20G, not {text!r}")
    power = " KMGT".index((match[2] or " ").upper())
    return int(float(match[1]) * 1024**power)


def format_size(size: int) -> str:
    """Bytes in the notation that the options take."""
    for unit, scale in (("T", 2**40), ("G", 2**30), ("M", 2**20), ("K", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f}".removesuffix(".0") + unit
    return f"{size} bytes"


def parse_duration(option: str, text: str) -> float:
    """Seconds, from text such as 90s or 3d. Only 0 may go without a unit."""
    if text.strip() == "0":
        return 0.0
    if not (match := _DURATION.fullmatch(text.strip())):
        raise StartupError(f"{option} must be a time such as 90s, 30m, 12h or 3d, not {text!r}")
    return float(match[1]) * _SECONDS[match[2].lower()]


_SCALES = {"": 0, "%": -2, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_NUMBER = re.compile(r"\$?(.*?) ?([%kmbgt]?)", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2}([, ])\d{3}(\1\d{3})*(\.\d+)?")
_LATENCY = re.compile(r"([\d.]{1,20}) ?(?:(ms)|s)?", re.IGNORECASE)
_LEAST, _MOST = 1e-12, 1e21  # Within these, no product or ratio of a few overflows.


def parse_amount(option: str, text: str) -> float:
    """Zero or more. The letters are powers of 1,000, and both B and G are a billion."""
    if (number := _number(text)) is None or "%" in text:
        raise StartupError(
            f"{option} must be a number such as 2.5, 155T or 1.5e12, not {text!r:.40}"
        )
    if number and not _LEAST <= number <= _MOST:
        fault = "negative" if number < 0 else "too small" if number < 1 else "too large"
        raise StartupError(f"{option} is {fault}: {text:.40}")
    return abs(number)


def parse_positive(option: str, text: str) -> float:
    if not (number := parse_amount(option, text)):
        raise StartupError(f"{option} must be more than 0")
    return number


def parse_share(option: str, text: str) -> float:
    if (number := _number(text)) is None or not 0 <= number <= 1:
        raise StartupError(
            f"{option} must be a share from 0 to 1, such as 0.96 or 96%, not {text!r:.40}"
        )
    return abs(number)


def parse_positive_share(option: str, text: str) -> float:
    if (share := parse_share(option, text)) < _LEAST:
        raise StartupError(f"{option} must be more than 0")
    return share


def parse_seconds(option: str, text: str) -> float:
    """A latency, such as 400ms or 1.5s. A bare number is seconds."""
    if not (match := _LATENCY.fullmatch(text.strip())) or (number := _number(match[1])) is None:
        raise StartupError(f"{option} must be a time such as 400ms or 1.5s, not {text!r:.40}")
    return number / (1000 if match[2] else 1)


def format_count(count: float) -> str:
    """Three or four digits, in the notation that the options take."""
    for letter, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= scale:
            return format_count(count / scale) + letter
    return f"{count:,.0f}" if count >= 1000 else f"{count:.4g}"


def format_bytes(size: float) -> str:
    """In the units that storage is sold in."""
    return decimal(round(size))


def format_money(amount: float) -> str:
    size = abs(amount)
    digits = ",.0f" if size >= 1000 else ".2f" if size >= 0.1 or not size else ".3g"
    return f"{'-' * (amount < 0)}${size:{digits}}"


def format_seconds(seconds: float) -> str:
    for unit, scale in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def _number(text: str) -> float | None:
    if match := _NUMBER.fullmatch(" ".join(text.split())):
        digits = re.sub("[, ]", "", match[1]) if _GROUPED.fullmatch(match[1]) else match[1]
        with suppress(DecimalException):
            if (number := Decimal(digits)).is_finite():
                return float(number.scaleb(_SCALES[match[2].lower()]))
    return None
