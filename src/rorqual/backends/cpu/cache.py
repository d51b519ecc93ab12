"""The memory of the KV cache, and where each layer lies in a page."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.cpu import _native
from rorqual.backends.cpu._native import PAGE_TOKENS, KvFormat
from rorqual.backends.ops import Attention
from rorqual.backends.step import Part
from rorqual.errors import StartupError
from rorqual.sizes import format_size

_MOST_PAGES = 1 << 24
_MOST_WINDOWS = 512  # Those of running sequences, and snapshots.


def slice_bytes(attention: Attention, kv: KvFormat) -> int:
    both = _native.slice_bytes(attention.kv_heads, attention.head_dim, kv)
    return both // 2 if attention.latent else both  # Its keys are its values.


class Cache:
    def __init__(
        self, target: Sequence[Attention], drafter: Sequence[Attention], kv: KvFormat, size: int
    ) -> None:
        layers: dict[Part, Sequence[Attention]] = {
            "kv": [each for each in target if not each.window],
            "window": [each for each in target if each.window],
            "draft": drafter,
        }
        self.slices: dict[Attention, _native.Slice] = {}
        self.part_bytes: dict[Part, int] = {}
        places: dict[Attention, slice] = {}
        ends = {False: 0, True: 0}
        for part, attentions in layers.items():
            for each in attentions:
                start = ends[part == "window"]
                end = ends[part == "window"] = start + slice_bytes(each, kv)
                self.slices[each] = _native.Slice(each.window or 0, start)
                places[each] = slice(start, end)
            if attentions or part == "kv":
                self.part_bytes[part] = _spread(sum(slice_bytes(a, kv) for a in attentions))

        self.page_bytes, window_bytes = _spread(ends[False]), self.part_bytes.get("window", 0)
        self.backs = [each.window - 1 for each in target if each.window]
        self.window_count = 0
        if window_bytes:
            share = (0.5 if ends[False] else 0.9) * size
            enough = _MOST_WINDOWS * (max(self.backs) // PAGE_TOKENS + 5)
            self.window_count = min(int(share // window_bytes), enough, _MOST_PAGES)
        self.count = min((size - self.window_count * window_bytes) // self.page_bytes, _MOST_PAGES)
        if not self.count or (window_bytes and not self.window_count):
            raise StartupError(
                f"too little memory: the KV cache has {format_size(size)}, "
                f"but one page of it takes {format_size(self.page_bytes + window_bytes)}"
            )
        self.size = self.count * self.page_bytes + self.window_count * window_bytes
        self.pages = _native.Pages(self.count, self.page_bytes)
        self.window_pages = _native.Pages(self.window_count or 1, window_bytes or 64)
        self._layers: dict[Part, list[NDArray[np.uint8]]] = {}
        for part, attentions in layers.items():
            memory = (self.window_pages if part == "window" else self.pages).bytes
            self._layers[part] = [memory[:, places[each]] for each in attentions]

    def read(self, pages: list[int], part: Part) -> list[memoryview]:
        return [layer[pages].reshape(-1).data for layer in self._layers[part]]

    def write(self, pages: list[int], sections: Sequence[memoryview], part: Part) -> None:
        for layer, section in zip(self._layers[part], sections, strict=True):
            layer[pages] = np.frombuffer(section, np.uint8).reshape(len(pages), layer.shape[1])

    def touch(self, count: int) -> None:
        for layer in self._layers["kv"] + self._layers["draft"]:
            layer[:count, ::4096] = 0

    def clear_drafts(self, pages: list[int]) -> None:
        """Zeros are the mark, so it follows the page through copies and through the store."""
        for layer in self._layers["draft"]:
            layer[pages] = 0

    def drafts_from(self, pages: list[int]) -> int:
        """The position after the last of these pages that lacks the drafter's context."""
        [cleared] = np.nonzero(self._layers["draft"][0][:, :8].view(np.uint64)[pages, 0] == 0)
        return (int(cleared[-1]) + 1) * PAGE_TOKENS if len(cleared) else 0


def _spread(size: int) -> int:
    """An odd multiple of 8 KiB, or one layer's keys would all meet in a few cache sets."""
    return (-(-size // 8192) | 1) * 8192
