"""Reads and writes strict JSON."""

import json
from typing import Any, NoReturn


def parse_json(text: str) -> Any:
    """Parse JSON strictly. Anything else raises `ValueError`."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def dump_json(value: object) -> str:
    return _ENCODER.encode(value)


def escape(text: str) -> str:
    """Give a text as it stands inside a JSON string."""
    return dump_json(text)[1:-1]


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse)
_ENCODER = json.JSONEncoder(ensure_ascii=False)
