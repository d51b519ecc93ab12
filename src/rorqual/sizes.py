"""Sizes and durations as options spell them."""

import re

from rorqual.errors import StartupError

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
