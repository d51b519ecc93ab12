"""Stores responses, to be fetched, continued, and named by item references.

Each is a metadata entry with its own items and the id of the response before it. Long inputs are
kept in runs, and what only a fetch needs, such as tools and log-probabilities, in further pieces.
Clients that send their whole history every time have it stored too, so a piece that is sent again
is shared under a digest. A conversation thus takes room in proportion to its length. Reading
renews it all.

A delete overwrites a response and the pieces that are its alone with blanks, which no renewal can
undo. Other servers may hold them in memory, so it also leaves a tombstone.
"""

import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from blake3 import blake3
from msgspec.structs import replace

from rorqual.core.errors import ErasedError, RequestError
from rorqual.core.metadata import MetadataStore
from rorqual.core.request import Scope
from rorqual.images.data_urls import data_url, is_data_url
from rorqual.images.fetching import Downloads, check_total_size
from rorqual.server.common.content import ContentPart, ImageUrl
from rorqual.server.common.encoding import Json, encode
from rorqual.server.errors import HttpError, MissingError
from rorqual.server.responses.items import Item
from rorqual.store.erasure import Permit
from rorqual.util.units import format_size

MAX_READ_BYTES = 64 * 2**20  # By one request, whose few bytes could otherwise name any amount.

_RESPONSE, _RUN = "response/1:", "response-items/1:"  # Another layout takes another number.
_FIELDS, _TOMBSTONE, _SEEN = "response-fields/1:", "response-tombstone/1:", "response-seen/1:"
_TOMBSTONE_SECONDS = 10 * 365 * 24 * 3600  # Another server's memory may keep what it hides.
_RUN_ITEMS = 16
_RESPONSE_ID = re.compile(r"resp_([0-9a-f]{1,64})")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{1,64})_[0-9]+")


class _Stored(msgspec.Struct):
    previous: str | None
    runs: list[str]  # The names of the pieces with the input's first items.
    input: list[Item]  # The rest of it.
    output: msgspec.Raw  # The items that a later turn builds on.
    # Release 0.1.0 wrote neither of these.
    own: Json = {}  # The response's small fields.
    fields: list[str] = []  # The names of objects that hold the others.


@dataclass(frozen=True, slots=True)
class PackedRequest:
    """This is what is stored of a request, encoded beforehand since `save` runs on the loop."""

    previous: str | None
    runs: Sequence[tuple[str, bytes]]
    rest: bytes
    echo: tuple[str, bytes]
    own: Json


_decode_response = msgspec.json.Decoder(_Stored).decode
_decode_items = msgspec.json.Decoder(list[Item]).decode


class ResponseStore:
    """This is one request's view of its scope's responses. Only reading may wait."""

    def __init__(
        self, metadata: MetadataStore, scope: Scope, retention: float, permit: Permit | None = None
    ) -> None:
        self._metadata, self._scope, self._retention = metadata, scope, retention
        self.permit = permit or Permit()
        self._bytes_read = 0

    def pack(
        self, request_id: str, previous: str | None, items: Sequence[Item], echo: Json, own: Json
    ) -> PackedRequest:
        whole = len(items) - len(items) % _RUN_ITEMS
        runs = (items[at : at + _RUN_ITEMS] for at in range(0, whole, _RUN_ITEMS))
        [settings] = self._pieces(request_id, [echo])
        pieces = list(self._pieces(request_id, runs))
        return PackedRequest(previous, pieces, encode(items[whole:]), settings, own)

    def _pieces(self, request_id: str, values: Iterable[object]) -> Iterator[tuple[str, bytes]]:
        """Name values. From the first that no recent request had, they are this response's own."""
        is_shared = True
        for data in map(encode, values):
            digest = blake3(data).hexdigest()
            seen = (_SEEN + digest).encode()  # A retention of 0 keeps this in memory.
            with self.permit.hold():
                is_shared = is_shared and bool(self._metadata.get(self._scope, seen, 0))
                self._metadata.put(self._scope, seen, b"seen", 0)
            yield digest if is_shared else f"{request_id}-{digest}", data

    def save(self, request_id: str, request: PackedRequest, history: list[Json], end: Json) -> None:
        """Store a response, given its items for later turns and the fields that it ended with."""
        own, fields = request.own | end, [request.echo]
        if (output := own.pop("output")) != history:
            fields.append((f"{request_id}-output", encode({"output": output})))
        stored = {
            "previous": request.previous,
            "runs": [digest for digest, _ in request.runs],
            "input": msgspec.Raw(request.rest),
            "output": history,
            "own": own,
            "fields": [digest for digest, _ in fields],
        }
        with suppress(ErasedError), self.permit.hold():
            for digest, run in request.runs:
                self._put(_RUN + digest, run)
            for digest, value in fields:
                self._put(_FIELDS + digest, value)
            self._put(_RESPONSE + request_id, encode(stored))

    def history(self, response_id: str | None) -> list[Item]:
        """Give every item up to the end of that response."""
        if not response_id:
            return []
        missing = MissingError("previous_response_id", "previous_response_not_found")
        chain = list(self._chain(self._key(_RESPONSE_ID, response_id, missing), missing))
        return [
            item
            for _, stored in reversed(chain)
            for item in (*self._input(stored, missing), *_decode_items(stored.output))
        ]

    def item(self, item_id: str, path: str) -> Item:
        missing = MissingError(path, "item_not_found")
        stored = self._stored(self._key(_ITEM_ID, item_id, missing), missing)
        for item in _decode_items(stored.output):
            if item.id == item_id:
                return item
        raise missing

    def response(self, response_id: str) -> Json:
        """Give those of a response's fields that are stored."""
        missing = _not_found()
        stored = self._stored(self._key(_RESPONSE_ID, response_id, missing), missing)
        response = {"previous_response_id": stored.previous, **stored.own}
        response["output"] = msgspec.json.decode(stored.output)
        for digest in stored.fields:  # Later turns do not renew these, so they may have expired.
            response |= msgspec.json.decode(self._get(_FIELDS + digest, missing) or b"{}")
        return response

    def inputs(self, response_id: str) -> Iterator[tuple[str, Item]]:
        """Give the items before a response's output, each with a name for its place."""
        missing = _not_found()
        last = self._key(_RESPONSE_ID, response_id, missing)
        chain = list(self._chain(last, missing))
        if any(self._get(_TOMBSTONE + key, missing) for key, _ in chain[1:]):
            raise missing
        for key, stored in reversed(chain):
            items = self._input(stored, missing)
            items += [] if key == last else _decode_items(stored.output)
            yield from ((f"item_{key}_in{n}", item) for n, item in enumerate(items))

    def delete(self, response_id: str) -> None:
        """Erase a response, and wait until every server that shares the store can tell."""
        missing = _not_found()
        key = self._key(_RESPONSE_ID, response_id, missing)
        stored = self._stored(key, missing)
        names = [_RUN + name for name in stored.runs if name.startswith(f"{key}-")]
        names += [_FIELDS + name for name in stored.fields if name.startswith(f"{key}-")]
        names.append(_RESPONSE + key)
        retention = self._retention and _TOMBSTONE_SECONDS
        with self.permit.hold():
            for name in dict.fromkeys(names):
                self._metadata.commit(self._scope, name.encode(), b"", self._retention)
            self._metadata.commit(self._scope, (_TOMBSTONE + key).encode(), b"deleted", retention)
            for name in names:  # Only now, so that a delete that failed can be tried again.
                self._metadata.forget(self._scope, name.encode())

    def _key(self, form: re.Pattern[str], id_: str, missing: RequestError) -> str:
        """Give the key of the response that an id belongs to, unless that was deleted."""
        if not (match := form.fullmatch(id_)) or self._get(_TOMBSTONE + match[1], missing):
            raise missing
        return match[1]

    def _chain(self, key: str | None, missing: RequestError) -> Iterator[tuple[str, _Stored]]:
        """Give a response, and then each one before it."""
        while key:
            yield key, (stored := self._stored(key, missing))
            key = stored.previous and stored.previous.removeprefix("resp_")

    def _stored(self, key: str, missing: RequestError) -> _Stored:
        if not (value := self._get(_RESPONSE + key, missing)):
            raise missing
        return _decode_response(value)

    def _input(self, stored: _Stored, missing: RequestError) -> list[Item]:
        items = []
        for digest in stored.runs:
            if not (run := self._get(_RUN + digest, missing)):
                raise missing
            items += _decode_items(run)
        return items + stored.input

    def _get(self, name: str, missing: RequestError) -> bytes | None:
        value = self._metadata.get(self._scope, name.encode(), self._retention, priority="vital")
        self._bytes_read += len(value or b"")
        if self._bytes_read > MAX_READ_BYTES:
            limit, field = format_size(MAX_READ_BYTES), missing.field or "id"
            raise RequestError(f"{field}: the stored responses named come to over {limit}", field)
        return value

    def _put(self, name: str, value: bytes) -> None:
        self._metadata.put(self._scope, name.encode(), value, self._retention, priority="vital")


def _not_found() -> HttpError:
    message = "this response, or one that it continues, was not stored, has expired or was deleted"
    return HttpError(404, "response_not_found", message)


def inline_images(items: Sequence[Item], downloads: Downloads) -> list[Item]:
    """Replace the items' image URLs by data URLs.

    One that fails is refused if it can be taken back, and is otherwise left for a placeholder.
    """
    size = 0
    others = (n for n, item in enumerate(items) if item.role in (None, "assistant"))
    settled = max(others, default=-1)
    if settled >= 0 and items[settled].output is not None:
        settled = len(items)

    def inline(url: str) -> str:
        """Fetch one image. Each part gets a copy, so a file counts as often as it is named."""
        nonlocal size
        file = downloads.get(url)
        check_total_size(size := size + len(file))
        return data_url(b64encode(file).decode())

    inlined = []
    for index, item in enumerate(items):
        field = "content" if item.role else "output"
        if isinstance(parts := getattr(item, field), list):
            path = f"input[{index}].{field}" if index > settled else None
            parts = [
                _inlined(part, inline, path and f"{path}[{n}]") for n, part in enumerate(parts)
            ]
            item = replace(item, **{field: parts})
        inlined.append(item)
    return inlined


def _inlined(part: ContentPart, inline: Callable[[str], str], path: str | None) -> ContentPart:
    if not (image := part.image) or not image.url or is_data_url(url := image.url.strip()):
        return part
    try:
        return replace(part, image_url=ImageUrl(inline(url), image.detail))
    except RequestError as error:
        if path is None:
            return replace(part, image_url=None)
        raise RequestError(f"{path}: {error}", path) from None
