"""Where each layer's state lies in a page, and how memory is divided into pages."""

import logging
from collections.abc import Callable, Sequence

from blake3 import blake3

from rorqual.backends.ops import Attention
from rorqual.backends.sparse import CompressedKv, CompressorState, SparseAttention
from rorqual.backends.step import Limits, Part, PartInfo
from rorqual.core.errors import StartupError
from rorqual.core.options import KvFormat, Replay
from rorqual.util.units import format_size

log = logging.getLogger(__name__)

# Each stands for its slice of the pages.
State = Attention | SparseAttention | CompressedKv | CompressorState

PAGE_TOKENS = 32
_MOST_PAGES = 1 << 24
_MOST_WINDOWS = 512  # Those of running sequences, and snapshots.
_REPLAY_SUMMARIES = {"off": "", "decoder": ", decoder replay", "both": ", approximate replay"}


class Layout:
    """A model's KV cache, as both back ends lay it out, name its parts and give its limits."""

    def __init__(
        self,
        target: Sequence[State],
        drafter: Sequence[State],
        slice_bytes: Callable[[State], int],
        replay: Replay | None,
    ) -> None:
        self.replay, self.replayed = _choose_replay(target, replay)
        self._obeys_kv_format = isinstance(target[0], Attention)

        def is_shared(state: State) -> bool:
            """Say if others can use a window. A replayed one depends on where the prompt ended."""
            late = isinstance(state, SparseAttention) and state.in_decoder
            return not isinstance(state, CompressorState) and not (late and self.replayed)

        windows = [each for each in (*target, *drafter) if each.window]
        self.parts: dict[Part, list[State]] = {
            "kv": [each for each in target if not each.window],
            "window": [each for each in windows if is_shared(each)],
            "draft": [each for each in drafter if not each.window],
        }
        self.places: dict[State, slice] = {}
        ends = {False: 0, True: 0}
        for each in (*self.parts["kv"], *self.parts["draft"], *windows):
            start = -(-ends[bool(each.window)] // 64) * 64
            end = ends[bool(each.window)] = start + slice_bytes(each)
            self.places[each] = slice(start, end)
        self.page_bytes = _spread(ends[False])
        self.window_page_bytes = _spread(ends[True]) if windows else 0
        self.part_bytes: dict[Part, int] = {
            part: _spread(sum(map(slice_bytes, states)))
            for part, states in self.parts.items()
            if states or part == "kv"
        }
        # How far back each window sees. A target's window counts the token itself, while a
        # drafter's block sees a whole window before it.
        backs: dict[State, int] = {each: each.window - 1 for each in target if each.window}
        backs |= {each: each.window for each in drafter if each.window}
        self.window_back = max(backs.values(), default=0)
        self.window_reach = sum([backs[e] for e in self.parts["window"] if e in target][:-1])
        self._windows_hold_drafts = bool(set(drafter) & set(self.parts["window"]))

    def count_pages(self, size: int) -> tuple[int, int]:
        """Divide so many bytes into counts of pages and of window pages."""
        page_bytes, window_bytes, window_count = self.page_bytes, self.window_page_bytes, 0
        if window_bytes:
            share = (0.5 if self.parts["kv"] else 0.9) * size
            enough = _MOST_WINDOWS * (self.window_back // PAGE_TOKENS + 5)
            window_count = min(int(share // window_bytes), enough, _MOST_PAGES)
        count = min((size - window_count * window_bytes) // page_bytes, _MOST_PAGES)
        if not count or (window_bytes and not window_count):
            raise StartupError(
                f"too little memory: the KV cache has {format_size(size)}, "
                f"but one page of it takes {format_size(page_bytes + window_bytes)}"
            )
        return count, window_count

    def limits(self, size: int, tokens: int, reads: int, draft_block: int) -> Limits:
        """Give the limits of a cache of `size` bytes, and of steps of so many tokens and reads."""
        pages, window_pages = self.count_pages(size)
        return Limits(
            pages=pages,
            page_tokens=PAGE_TOKENS,
            step_tokens=tokens,
            step_logits=reads,
            window_pages=window_pages,
            window_back=self.window_back,
            window_reach=self.window_reach,
            replayed=self.replayed,
            approximate=self.replay == "both",
            draft_block=draft_block,
        )

    def summary(self, size: int, kv: KvFormat) -> str:
        pages, window_pages = self.count_pages(size)
        held = format_size(pages * self.page_bytes + window_pages * self.window_page_bytes)
        kind = kv if self._obeys_kv_format else "FP4 and FP8"
        return f"{kind} KV cache (up to {held}){_REPLAY_SUMMARIES[self.replay]}"

    def numerics_id(self, exact_id: str) -> str:
        """Give the numerics id, from the one that the model has without decoder replay."""
        if not self.replayed:
            return exact_id
        return blake3(f"{exact_id} replay {self.replay}".encode()).hexdigest(16)

    def name_parts(self, exact_id: str, drafter_id: str | None) -> dict[Part, PartInfo]:
        """Give each part's id and size."""
        numerics_id = self.numerics_id(exact_id)
        window_id = f"{numerics_id} window"
        ids = {
            # Replaying the decoder changes logits, but not the pages that other turns share.
            "kv": numerics_id if self.replay == "both" else exact_id,
            "window": f"{window_id} {drafter_id}" if self._windows_hold_drafts else window_id,
            "draft": f"{numerics_id} draft {drafter_id}",
        }
        return {part: PartInfo(ids[part], size) for part, size in self.part_bytes.items()}


def _choose_replay(states: Sequence[State], wanted: Replay | None) -> tuple[Replay, int]:
    """Give the mode of decoder replay, and how many of a prompt's last tokens run the decoder."""
    windows = [
        each.window for each in states if isinstance(each, SparseAttention) and each.in_decoder
    ]
    replay = wanted or ("decoder" if windows else "off")
    if replay != "off" and not windows:
        raise StartupError(f"replay is {replay}, but this model was not trained for it; use off")
    if replay == "both":
        log.warning("replay is both: replies are approximate, and vary with what is cached")
    return replay, 0 if replay == "off" else max(windows)


def _spread(size: int) -> int:
    """Round up to an odd multiple of 8 KiB, or one layer's keys would share a few cache sets."""
    return (-(-size // 8192) | 1) * 8192
