"""Stores responses, to be fetched, continued, and named by item references.

Each is a metadata entry with its own items and the id of the response before it. Long inputs are
kept in runs, and what only a fetch needs, such as tools and log-probabilities, in further pieces.
Clients that send their whole history every time have it stored too, so a piece that is sent again
is shared under a digest. A conversation thus takes room in proportion to its length. Reading
renews it all. What was read of a conversation is cached, so that its next turn reads only the last
response.

A delete overwrites a response and the pieces that are its alone with blanks, which no renewal can
undo. Other servers may hold them in memory, so it also leaves a tombstone.
"""

import re
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

import msgspec
from blake3 import blake3

from rorqual.core.errors import ErasedError, RequestError
from rorqual.core.metadata import MetadataStore
from rorqual.core.request import Scope
from rorqual.server.common.encoding import Json, encode
from rorqual.server.common.runs import Runs, size_of
from rorqual.server.errors import HttpError, MissingError
from rorqual.server.responses.items import Item, Transcript
from rorqual.store.erasure import Permit
from rorqual.util.units import format_size

MAX_READ_BYTES = 64 * 2**20  # By one request, whose few bytes could otherwise name any amount.

_RESPONSE, _RUN = "response/1:", "response-items/1:"  # Another layout takes another number.
_FIELDS, _TOMBSTONE, _SEEN = "response-fields/1:", "response-tombstone/1:", "response-seen/1:"
_TOMBSTONE_SECONDS = 10 * 365 * 24 * 3600  # Another server's memory may keep what it hides.
_EPOCH = b"response-epoch"  # It is only in memory, and is made anew after each delete.
_RENEW_SECONDS = 60  # Between renewals of a cached conversation's responses.
_RUN_ITEMS = 16
_TOOL_BYTES = 32  # The most that Python spends on a byte of a tool's JSON.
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


class Piece(NamedTuple):
    """A piece is JSON that responses may share."""

    digest: str
    data: bytes

    @classmethod
    def of(cls, value: object) -> Self:
        return cls(blake3(data := encode(value)).hexdigest(), data)


class _Chain(NamedTuple):
    """This is what has been read of a response and of all before it."""

    transcript: Transcript
    size: int
    bytes_read: int
    renewed_at: float


def pieces_of(items: Sequence[Item]) -> list[Piece]:
    return [Piece.of(items[at : at + _RUN_ITEMS]) for at in range(0, len(items), _RUN_ITEMS)]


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
        self,
        request_id: str,
        previous: str | None,
        pieces: Sequence[Piece],
        count: int,
        echo: Json,
        own: Json,
    ) -> PackedRequest:
        """Name what a request stores. Its input has `count` items, in these pieces."""
        whole = count // _RUN_ITEMS
        with self.permit.hold():
            [settings] = self._named(request_id, [Piece.of(echo)])
            runs = list(self._named(request_id, pieces[:whole]))
        rest = pieces[whole].data if count % _RUN_ITEMS else b"[]"
        return PackedRequest(previous, runs, rest, settings, own)

    def _named(self, request_id: str, pieces: Iterable[Piece]) -> Iterator[tuple[str, bytes]]:
        """Name pieces. From the first that no recent request had, they are this response's own."""
        is_shared = True
        for digest, data in pieces:
            seen = (_SEEN + digest).encode()  # A retention of 0 keeps this in memory.
            if not (is_shared := is_shared and bool(self._metadata.get(self._scope, seen, 0))):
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

    def history(self, response_id: str | None, runs: Runs | None) -> Transcript:
        """Read every item up to the end of that response. The result must not be changed."""
        if not response_id:
            return Transcript()
        missing = MissingError("previous_response_id", "previous_response_not_found")
        last = self._key(_RESPONSE_ID, response_id, missing)
        context = self._epoch(), self._retention
        now, bytes_before = time.monotonic(), self._bytes_read
        key: str | None = last
        known, new = _Chain(Transcript(), 0, 0, now), list[tuple[list[Item], int]]()
        while key:
            if runs and (cached := runs.get((context, key))):
                known = cached
                break
            start, stored = self._bytes_read, self._stored(key, missing)
            items = self._input(stored, missing) + _decode_items(stored.output)
            new.append((items, self._bytes_read - start))
            key = _previous(stored)
        if now - known.renewed_at < min(_RENEW_SECONDS, self._retention / 20 or _RENEW_SECONDS):
            self._count(known.bytes_read, missing)
        else:
            for _, stored in self._chain(key, missing):
                self._input(stored, missing)
            known = known._replace(renewed_at=now)

        transcript, size = Transcript(), known.size
        transcript.extend(known.transcript)
        for items, length in reversed(new):
            messages = [m for item in items for m in transcript.add(item, "previous_response_id")]
            size += length + (size_of(messages) or _TOOL_BYTES * length)
        if runs:
            runs.drop((context, key))
            chain = _Chain(transcript, size, self._bytes_read - bytes_before, known.renewed_at)
            runs.put((context, last), chain, size)
        return transcript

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
            self._metadata.forget(self._scope, _EPOCH)

    def _epoch(self) -> bytes:
        """Give a word that changes with each delete, which any cached chain may have passed."""
        if not (epoch := self._metadata.get(self._scope, _EPOCH, 0)):
            with self.permit.hold():
                self._metadata.put(self._scope, _EPOCH, epoch := secrets.token_bytes(16), 0)
        return epoch

    def _key(self, form: re.Pattern[str], id_: str, missing: RequestError) -> str:
        """Give the key of the response that an id belongs to, unless that was deleted."""
        if not (match := form.fullmatch(id_)) or self._get(_TOMBSTONE + match[1], missing):
            raise missing
        return match[1]

    def _chain(self, key: str | None, missing: RequestError) -> Iterator[tuple[str, _Stored]]:
        """Give a response, and then each one before it."""
        while key:
            yield key, (stored := self._stored(key, missing))
            key = _previous(stored)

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
        self._count(len(value or b""), missing)
        return value

    def _count(self, size: int, missing: RequestError) -> None:
        self._bytes_read += size
        if self._bytes_read > MAX_READ_BYTES:
            limit, field = format_size(MAX_READ_BYTES), missing.field or "id"
            raise RequestError(f"{field}: the stored responses named come to over {limit}", field)

    def _put(self, name: str, value: bytes) -> None:
        self._metadata.put(self._scope, name.encode(), value, self._retention, priority="vital")


def _previous(stored: _Stored) -> str | None:
    return stored.previous and stored.previous.removeprefix("resp_")


def _not_found() -> HttpError:
    message = "this response, or one that it continues, was not stored, has expired or was deleted"
    return HttpError(404, "response_not_found", message)
