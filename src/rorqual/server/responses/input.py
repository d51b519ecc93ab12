"""Reads a Responses request's input into messages, and into the pieces in which it is stored."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from rorqual.core.errors import RequestError
from rorqual.images.data_urls import data_url, is_data_url
from rorqual.images.fetching import Downloads, check_total_size
from rorqual.server.common.content import ContentPart, ImageUrl, required
from rorqual.server.common.runs import Runs, read_runs, size_of
from rorqual.server.parsing import element
from rorqual.server.responses.items import Item, Transcript
from rorqual.server.responses.store import Piece, ResponseStore, pieces_of


class Input(NamedTuple):
    transcript: Transcript
    pieces: list[Piece]  # Empty unless it is to be stored.
    length: int = 0  # In items.
    continues: bool = False  # The reply carries on its last item.


@dataclass
class InputReader:
    """The reader mends old items, looks references up, and with `downloads`, inlines images."""

    given: Sequence[Item | msgspec.Raw]
    store: ResponseStore
    stores: bool
    downloads: Downloads | None
    _downloaded: int = 0  # Bytes.
    _fetches: int = 0  # Of items and images, which may differ in the next request.

    def read(self, continues: bool | None, runs: Runs | None) -> Input:
        """Read the input. Unless `continues` says, the last item tells whether it is continued."""
        last, transcript, pieces = len(self.given) - 1, Transcript(), list[Piece]()

        def read_run(run: range) -> tuple[Input, int | None]:
            nonlocal continues
            fetches, own = self._fetches, Transcript()
            items = [self._item(index) for index in run]
            messages = [
                m for n, item in enumerate(items, run.start) for m in own.add(item, f"input[{n}]")
            ]
            if last in run:
                continues = items[-1].is_unfinished_text if continues is None else continues
                if continues:  # So that a later turn joins the reply to it.
                    items[-1] = replace(items[-1], status="incomplete")
            read = Input(own, pieces_of(items) if self.stores else [])
            if (size := size_of(messages)) is None or self._fetches > fetches:
                return read, None
            return read, size + sum(len(piece.data) for piece in read.pieces)

        context = "input", self.stores, bool(self.downloads)
        for each in read_runs(self.given, read_run, runs, context):
            transcript.extend(each.transcript)
            pieces += each.pieces
        return Input(transcript, pieces, len(self.given), bool(continues))

    def _item(self, index: int) -> Item:
        item = element(self.given, index, Item, "input")
        if index < len(self.given) - 1:
            item.mend()
        if item.is_reference:
            self._fetches += 1
            path = f"input[{index}].id"
            item = self.store.item(required(item.id, path), path)
        field = "content" if item.role else "output"
        if self.downloads and isinstance(parts := getattr(item, field), list):
            parts = [
                self._inlined(part, self.downloads, index, f"input[{index}].{field}[{n}]")
                for n, part in enumerate(parts)
            ]
            item = replace(item, **{field: parts})
        return item

    def _inlined(
        self, part: ContentPart, downloads: Downloads, index: int, path: str
    ) -> ContentPart:
        """Replace an image's URL by a data URL.

        One that fails is refused if it can be taken back, and is otherwise left for a placeholder.
        """
        if not (image := part.image) or not image.url or is_data_url(url := image.url.strip()):
            return part
        self._fetches += 1
        try:
            file = downloads.get(url)
            self._downloaded += len(file)  # Each part gets a copy, so each counts.
            check_total_size(self._downloaded)
        except RequestError as error:
            if index < self._first_revocable:
                return replace(part, image_url=None)
            raise RequestError(f"{path}: {error}", path) from None
        return replace(part, image_url=ImageUrl(data_url(b64encode(file).decode()), image.detail))

    @cached_property
    def _first_revocable(self) -> int:
        """This is where the messages that await an answer begin. After a tool's result, none do."""
        for index in reversed(range(len(self.given))):
            if (item := element(self.given, index, Item, "input")).role in (None, "assistant"):
                return index + 1 if item.output is None else len(self.given)
        return 0
