"""Stores responses, to be fetched, continued, and named by item references.

Each is a metadata entry with its own items and the id of the response before it. Clients that send
their whole history every time have it stored too, so long inputs are kept in runs named by their
content. Either way, a conversation takes room in proportion to its length. Reading renews it all.

What only a fetch needs, such as tools and log-probabilities, is in entries of its own, which are
named by their content too. An entry never changes, and other servers may hold it in memory. So a
response is deleted by a tombstone, and its items stay for the later responses that build on them.
"""

import re
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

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
_FIELDS, _TOMBSTONE, _DELETED = "response-fields/1:", "response-tombstone/1:", "response-deleted/1:"
_TOMBSTONE_SECONDS = 10 * 365 * 24 * 3600  # Later responses may keep renewing what it hides.
_RUN_ITEMS = 16
_RESPONSE_ID = re.compile(r"resp_([0-9a-f]{1,64})")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{1,64})_[0-9]+")


class _Stored(msgspec.Struct):
    previous: str | None
    runs: list[str]  # The digests of the input's first items.
    input: list[Item]  # The rest of it.
    output: msgspec.Raw  # The items that a later turn builds on.
    # Release 0.1.0 wrote neither of these.
    own: Json = {}  # The response's small fields.
    fields: list[str] = []  # The digests of objects that hold the others.


@dataclass(frozen=True, slots=True)
class PackedRequest:
    """This is what is stored of a request, encoded beforehand since `save` runs on the loop."""

    previous: str | None
    runs: Sequence[tuple[str, bytes]]
    rest: bytes
    echo: tuple[str, bytes]
    own: Json

    @classmethod
    def of(cls, previous: str | None, items: Sequence[Item], echo: Json, own: Json) -> Self:
        whole = len(items) - len(items) % _RUN_ITEMS
        runs = [_named(items[at : at + _RUN_ITEMS]) for at in range(0, whole, _RUN_ITEMS)]
        return cls(previous, runs, encode(items[whole:]), _named(echo), own)


def _named(value: object) -> tuple[str, bytes]:
    return blake3(data := encode(value)).hexdigest(), data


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

    def save(self, request_id: str, request: PackedRequest, history: list[Json], end: Json) -> None:
        """Store a response, given its items for later turns and the fields that it ended with."""
        own, fields = request.own | end, [request.echo]
        if (output := own.pop("output")) != history:
            fields.append(_named({"output": output}))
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
        for key, stored in reversed(list(self._chain(last, missing))):
            if key == last or not self._get(_TOMBSTONE + key, missing):
                items = self._input(stored, missing)
                items += [] if key == last else _decode_items(stored.output)
                yield from ((f"item_{key}_in{n}", item) for n, item in enumerate(items))

    def delete(self, response_id: str) -> None:
        """Delete a response, and wait until every server that shares the store can tell."""
        missing = _not_found()
        key = self._key(_RESPONSE_ID, response_id, missing)
        if not (value := self._get(_RESPONSE + key, missing)):
            raise missing
        retention = self._retention and _TOMBSTONE_SECONDS
        with self.permit.hold():
            self._metadata.commit(self._scope, (_TOMBSTONE + key).encode(), b"deleted", retention)
            # Without a tier, the tombstone may be evicted. So the entry must lose its name too.
            self._put(_DELETED + key, value)
            self._metadata.forget(self._scope, (_RESPONSE + key).encode())

    def _key(self, form: re.Pattern[str], id_: str, missing: RequestError) -> str:
        """Give the key of the response that an id belongs to, unless that was deleted."""
        if not (match := form.fullmatch(id_)) or self._get(_TOMBSTONE + match[1], missing):
            raise missing
        return match[1]

    def _chain(self, key: str, missing: RequestError) -> Iterator[tuple[str, _Stored]]:
        """Give a response, and then each one before it, deleted or not."""
        yield key, (stored := self._stored(key, missing))
        while stored.previous:
            key = stored.previous.removeprefix("resp_")
            yield key, (stored := self._stored(key, missing, (_RESPONSE, _DELETED)))

    def _stored(
        self, key: str, missing: RequestError, kinds: Sequence[str] = (_RESPONSE,)
    ) -> _Stored:
        for kind in kinds:
            if value := self._get(kind + key, missing):
                return _decode_response(value)
        raise missing

    def _input(self, stored: _Stored, missing: RequestError) -> list[Item]:
        items = []
        for digest in stored.runs:
            if not (run := self._get(_RUN + digest, missing)):
                raise missing
            items += _decode_items(run)
        return items + stored.input

    def _get(self, name: str, missing: RequestError) -> bytes | None:
        value = self._metadata.get(self._scope, name.encode(), self._retention, vital=True)
        self._bytes_read += len(value or b"")
        if self._bytes_read > MAX_READ_BYTES:
            limit, field = format_size(MAX_READ_BYTES), missing.field or "id"
            raise RequestError(f"{field}: the stored responses named come to over {limit}", field)
        return value

    def _put(self, name: str, value: bytes) -> None:
        self._metadata.put(self._scope, name.encode(), value, self._retention, vital=True)


def _not_found() -> HttpError:
    message = "no response has this id; it was not stored, has expired or was deleted"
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
