"""Stores responses, for `previous_response_id` and item references.

Each is a metadata entry with its own items and the id of the response before it. Clients that send
their whole history every time have it stored too, so long inputs are kept in runs named by their
content. Either way, a conversation takes room in proportion to its length. Reading renews it all.
"""

import re
from base64 import b64encode
from collections.abc import Callable, Sequence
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
from rorqual.server.errors import MissingError
from rorqual.server.responses.items import Item
from rorqual.store.erasure import Permit
from rorqual.util.units import format_size

MAX_READ_BYTES = 64 * 2**20  # By one request, whose few bytes could otherwise name any amount.

_RESPONSE, _RUN = "response/1:", "response-items/1:"  # Another layout takes another number.
_RUN_ITEMS = 16
_RESPONSE_ID = re.compile(r"resp_([0-9a-f]{1,64})")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{1,64})_[0-9]+")


class _Stored(msgspec.Struct):
    previous: str | None
    runs: list[str]  # The digests of the input's first items.
    input: list[Item]  # The rest of it.
    output: list[Item]


@dataclass(frozen=True, slots=True)
class PackedInput:
    """This is a request's input, encoded beforehand since `save` runs on the event loop."""

    previous: str | None
    runs: Sequence[tuple[str, bytes]]
    rest: bytes

    @classmethod
    def of(cls, previous: str | None, items: Sequence[Item]) -> "PackedInput":
        whole = len(items) - len(items) % _RUN_ITEMS
        runs = [encode(items[at : at + _RUN_ITEMS]) for at in range(0, whole, _RUN_ITEMS)]
        return cls(previous, [(blake3(r).hexdigest(), r) for r in runs], encode(items[whole:]))


_decode_response = msgspec.json.Decoder(_Stored).decode
_decode_run = msgspec.json.Decoder(list[Item]).decode


class ResponseStore:
    """This is one request's view of its scope's responses. Only reading may wait."""

    def __init__(
        self, metadata: MetadataStore, scope: Scope, retention: float, permit: Permit | None = None
    ) -> None:
        self._metadata, self._scope, self._retention = metadata, scope, retention
        self.permit = permit or Permit()
        self._bytes_read = 0

    def save(self, request_id: str, input_: PackedInput, output: list[Json]) -> None:
        stored = {
            "previous": input_.previous,
            "runs": [digest for digest, _ in input_.runs],
            "input": msgspec.Raw(input_.rest),
            "output": output,
        }
        with suppress(ErasedError), self.permit.hold():
            for digest, run in input_.runs:
                self._put(_RUN + digest, run)
            self._put(_RESPONSE + request_id, encode(stored))

    def history(self, response_id: str | None) -> list[Item]:
        """Give every item up to the end of that response."""
        missing = MissingError("previous_response_id", "previous_response_not_found")
        newest_first: list[list[Item]] = []
        while response_id:
            stored = self._find(_RESPONSE_ID, response_id, missing)
            runs = [_decode_run(self._get(_RUN + name, missing)) for name in reversed(stored.runs)]
            newest_first += [stored.output, stored.input, *runs]
            response_id = stored.previous
        return [item for items in reversed(newest_first) for item in items]

    def item(self, item_id: str, path: str) -> Item:
        missing = MissingError(path, "item_not_found")
        for item in self._find(_ITEM_ID, item_id, missing).output:
            if item.id == item_id:
                return item
        raise missing

    def _find(self, form: re.Pattern[str], id_: str, missing: MissingError) -> _Stored:
        if not (match := form.fullmatch(id_)):
            raise missing
        return _decode_response(self._get(_RESPONSE + match[1], missing))

    def _get(self, name: str, missing: MissingError) -> bytes:
        value = self._metadata.get(self._scope, name.encode(), self._retention, vital=True)
        if not value:
            raise missing
        self._bytes_read += len(value)
        if self._bytes_read > MAX_READ_BYTES:
            limit, field = format_size(MAX_READ_BYTES), missing.field
            raise RequestError(f"{field}: the stored responses named come to over {limit}", field)
        return value

    def _put(self, name: str, value: bytes) -> None:
        self._metadata.put(self._scope, name.encode(), value, self._retention, vital=True)


def inline_images(items: Sequence[Item], downloads: Downloads) -> list[Item]:
    """Replace the items' image URLs by data URLs."""
    size = 0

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
            path = f"input[{index}].{field}"
            parts = [_inlined(part, inline, f"{path}[{n}]") for n, part in enumerate(parts)]
            item = replace(item, **{field: parts})
        inlined.append(item)
    return inlined


def _inlined(part: ContentPart, inline: Callable[[str], str], path: str) -> ContentPart:
    if not (image := part.image) or not image.url or is_data_url(url := image.url.strip()):
        return part
    try:
        return replace(part, image_url=ImageUrl(inline(url), image.detail))
    except RequestError as error:
        raise RequestError(f"{path}: {error}", path) from None
