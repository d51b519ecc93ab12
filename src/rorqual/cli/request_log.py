"""Reads a file of requests, as proxies, batch jobs and people save them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from rorqual.core.errors import RequestError
from rorqual.core.request import DEFAULT_TENANT, Scope
from rorqual.frontend.conversation import Conversation
from rorqual.server.formats import read_conversation
from rorqual.util.files import read_text

_GAP = re.compile(r"[\s,\ufeff\x1a\x1e]*")
_MILLISECONDS_FROM = 1e11  # As seconds, this is three thousand years away.


@dataclass(frozen=True, slots=True)
class Logged:
    conversation: Conversation
    scope: Scope
    at: datetime | None


def read_entries(path: Path) -> Iterator[tuple[int, object]]:
    """Yield each JSON value with its line, or a `RequestError` in place of a damaged one."""
    text, decoder = read_text(path), json.JSONDecoder()
    at = counted = 0
    line = 1
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):
        at, text = text.index("[") + 1, text.rstrip()[:-1]
    while (gap := _GAP.match(text, at)) and (at := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        try:
            entry, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            entry = RequestError(f"not valid JSON: {getattr(error, 'msg', 'it is too deep')}")
            at = text.find("\n", at) + 1 or len(text)
        yield line, entry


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
