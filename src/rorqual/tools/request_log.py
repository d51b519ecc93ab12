"""Reads a file of requests, as proxies, batch jobs and people save them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from rorqual.core.errors import RequestError
from rorqual.core.request import DEFAULT_TENANT, Scope
from rorqual.frontend.conversation import Conversation
from rorqual.server.formats import read_conversation
from rorqual.util.files import read_lines

_GAP = re.compile(r"[\s,\ufeff\x1a\x1e]*")
_FIRST_GAP = re.compile(rf"{_GAP.pattern}(?:\[{_GAP.pattern})?")
_GAP_IN_ARRAY = re.compile(rf"{_GAP.pattern}(?:\]{_GAP.pattern}\Z)?")
_MILLISECONDS_FROM = 1e11  # As seconds, this is three thousand years away.


@dataclass(frozen=True, slots=True)
class Logged:
    conversation: Conversation
    scope: Scope
    at: datetime | None


def read_entries(path: Path) -> Iterator[tuple[int, object]]:
    """Yield each JSON value with its line, or a `RequestError` in place of a damaged one.

    The values may be the items of one array. Only the one that is being read is held in memory.
    """
    lines, decoder = read_lines(path), json.JSONDecoder()
    text, at, line, gaps = "", 0, 1, _FIRST_GAP
    while True:
        start = gap.end() if (gap := gaps.match(text, at)) else at
        if gaps is _FIRST_GAP and (start < len(text) or "[" in text):
            gaps = _GAP_IN_ARRAY if "[" in text[:start] else _GAP
        line, at = line + text.count("\n", at, start), start
        if at == len(text):
            if not (text := next(lines, "")):
                return
            at = 0
            continue
        try:
            entry, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            is_cut = getattr(error, "pos", None) == len(text)
            if is_cut and (more := "".join(islice(lines, 1 + text.count("\n", at)))):
                text, at = text[at:] + more, 0
                continue
            entry = RequestError(f"not valid JSON: {getattr(error, 'msg', 'it is too deep')}")
            end = text.find("\n", at) + 1 or len(text)
        yield line, entry
        line, at = line + text.count("\n", at, end), end


def read_request(entry: object) -> Logged:
    """Parse an entry, which is a request's body or holds one under `body` or `request`."""
    if isinstance(entry, RequestError):
        raise entry
    if not isinstance(entry, dict):
        raise RequestError("a request must be a JSON object")
    body = _first(entry, "body", "request") or entry
    if isinstance(body, str):
        try:
            body = json.loads(body)
        except (ValueError, RecursionError):
            raise RequestError("its body is not valid JSON") from None
    route = _first(entry, "path", "url")
    conversation = read_conversation(json.dumps(body).encode(), route and str(route))
    scope = Scope(str(entry.get("tenant") or DEFAULT_TENANT), str(body.get("cache_salt") or ""))
    return Logged(conversation, scope, _moment(_first(entry, "time", "timestamp")))


def _first(entry: dict[str, Any], *names: str) -> Any:
    return next((entry[name] for name in names if entry.get(name) is not None), None)


def _moment(given: object) -> datetime | None:
    if given is None:
        return None
    try:
        if not re.fullmatch(r"[\d.]+", str(given)):
            return datetime.fromisoformat(str(given)).astimezone()
        seconds = float(str(given))
        return datetime.fromtimestamp(seconds / 1000 if seconds > _MILLISECONDS_FROM else seconds)
    except (ValueError, OverflowError, OSError):
        complaint = f"time must be ISO 8601 or seconds since 1970, not {given!r:.40}"
        raise RequestError(complaint) from None
