"""Parses and formats quantities as the options spell them: sizes, times, counts and shares."""

import re
from contextlib import suppress
from decimal import Decimal, DecimalException

from rich.filesize import decimal

from rorqual.core.errors import StartupError

_BYTES = {"T": 2**40, "G": 2**30, "M": 2**20, "K": 2**10}
_SECONDS = {"d": 24 * 3600, "h": 3600, "m": 60, "s": 1}
_EXPONENTS = {"": 0, "%": -2, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_LEAST, _MOST = 1e-12, 1e21  # Within these, no product or ratio of a few overflows.

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) ?(?:([KMGT])i?)?B?", re.IGNORECASE | re.ASCII)
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhdSHD])", re.ASCII)  # M might mean months.
_LATENCY = re.compile(r"([\d.]{1,20}) ?(?:(ms)|s)?", re.IGNORECASE)
_NUMBER = re.compile(r"\$?(.*?) ?([%kmbgt]?)", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2}([, ])\d{3}(\1\d{3})*(\.\d+)?")


def parse_size(option: str, text: str) -> int:
    """Parse bytes from text such as 512M or 1.5GiB. The units are powers of 1024."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise _refusal(option, "a size such as 512M or 20G", text)
    return int(float(match[1]) * _BYTES.get((match[2] or "").upper(), 1))


def format_size(size: int) -> str:
    """Format bytes in powers of 1024, as the options take them."""
    for unit, scale in _BYTES.items():
        if size >= scale:
            return f"{size / scale:.1f}".removesuffix(".0") + unit
    return f"{size} bytes"


def format_bytes(size: float) -> str:
    """Format bytes in powers of 1,000, in which storage is sold."""
    return decimal(round(size))


def parse_duration(option: str, text: str) -> float:
    """Parse seconds from text such as 90s or 3d. Only 0 may go without a unit."""
    if text.strip() == "0":
        return 0.0
    if not (match := _DURATION.fullmatch(text.strip())):
        raise _refusal(option, "a time such as 90s, 30m, 12h or 3d", text)
    return float(match[1]) * _SECONDS[match[2].lower()]


def parse_seconds(option: str, text: str) -> float:
    """Parse a latency, such as 400ms or 1.5s. A bare number is seconds."""
    if not (match := _LATENCY.fullmatch(text.strip())) or (number := _number(match[1])) is None:
        raise _refusal(option, "a time such as 400ms or 1.5s", text)
    return number / (1000 if match[2] else 1)


def format_seconds(seconds: float) -> str:
    for unit, scale in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def parse_amount(option: str, text: str) -> float:
    """Parse a number of 0 or more. Letters are powers of 1,000; both B and G are a billion."""
    if (number := _number(text)) is None or "%" in text:
        raise _refusal(option, "a number such as 2.5, 155T or 1.5e12", text)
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
        raise _refusal(option, "a share from 0 to 1, such as 0.96 or 96%", text)
    return abs(number)


def parse_positive_share(option: str, text: str) -> float:
    if (share := parse_share(option, text)) < _LEAST:
        raise StartupError(f"{option} must be more than 0")
    return share


def format_count(count: float) -> str:
    """Format a count to three or four digits, as the options take it."""
    for letter, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= scale:
            return format_count(count / scale) + letter
    return f"{count:,.0f}" if count >= 1000 else f"{count:.4g}"


def format_money(amount: float) -> str:
    size = abs(amount)
    digits = ",.0f" if size >= 1000 else ".2f" if size >= 0.1 or not size else ".3g"
    return f"{'-' * (amount < 0)}${size:{digits}}"


def _number(text: str) -> float | None:
    if match := _NUMBER.fullmatch(" ".join(text.split())):
        digits = re.sub("[, ]", "", match[1]) if _GROUPED.fullmatch(match[1]) else match[1]
        with suppress(DecimalException):
            if (number := Decimal(digits)).is_finite():
                return float(number.scaleb(_EXPONENTS[match[2].lower()]))
    return None


def _refusal(option: str, wanted: str, text: str) -> StartupError:
    return StartupError(f"{option} must be {wanted}, not {text!r:.40}")
