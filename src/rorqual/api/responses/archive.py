"""Stored responses, for `previous_response_id` and item references.

Each is a note of its own items and the id of the response before it, so a conversation takes room
in proportion to its length. Reading it renews all of it.
"""

import re

import msgspec

from rorqual.api.failures import MissingError
from rorqual.api.responses.items import Item
from rorqual.api.wire.content import MAX_MESSAGES
from rorqual.api.wire.encoding import Json, encode
from rorqual.errors import RequestError
from rorqual.notes import Notes
from rorqual.request import Scope

_NOTE = b"response/1:"  # Another layout takes another number.
_RESPONSE_ID = re.compile(r"resp_([0-9a-f]{1,64})")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{1,64})_[0-9]+")


class _Stored(msgspec.Struct):
    previous: str | None
    input: list[Item]
    output: list[Item]


_decode = msgspec.json.Decoder(_Stored).decode


class Archive:
    """One tenant's. Reading may wait for the store; writing does not."""

    def __init__(self, notes: Notes, tenant: str, retention: float) -> None:
        self._notes, self._scope, self._retention = notes, Scope(tenant), retention

    def save(self, call_id: str, previous: str | None, input_: bytes, output: list[Json]) -> None:
        """`input_` is a list of items, encoded beforehand since this runs on the event loop."""
        value = encode({"previous": previous, "input": msgspec.Raw(input_), "output": output})
        self._notes.put(self._scope, _NOTE + call_id.encode(), value, self._retention)

    def history(self, response_id: str | None) -> list[Item]:
        """Every item up to the end of that response."""
        field = "previous_response_id"
        chain: list[_Stored] = []
        while response_id:
            if not (stored := self._find(_RESPONSE_ID, response_id)):
                raise MissingError(field, "previous_response_not_found")
            if len(chain) == MAX_MESSAGES:
                raise RequestError(f"{field} leads through over {MAX_MESSAGES} responses", field)
            chain.append(stored)
            response_id = stored.previous
        return [item for stored in reversed(chain) for item in (*stored.input, *stored.output)]

    def item(self, item_id: str, path: str) -> Item:
        stored = self._find(_ITEM_ID, item_id)
        for item in stored.output if stored else ():
            if item.id == item_id:
                return item
        raise MissingError(path, "item_not_found")

    def _find(self, form: re.Pattern[str], id_: str) -> _Stored | None:
        if not (match := form.fullmatch(id_)):
            return None
        note = self._notes.get(self._scope, _NOTE + match[1].encode(), self._retention)
        return _decode(note) if note else None
