"""Where each layer's state lies in a page, and how memory is divided into pages."""

import copy
import logging
from collections.abc import Callable, Collection, Mapping, Sequence

from blake3 import blake3

from rorqual.backends.ops import Attention, LastRows
from rorqual.backends.recurrent import Recurrent
from rorqual.backends.sparse import BlockIndex, CompressedKv, CompressorState, SparseAttention
from rorqual.backends.step import Chunk, Floats, Limits, Part, PartInfo
from rorqual.core.errors import StartupError
from rorqual.core.options import Replay
from rorqual.util.units import format_size

log = logging.getLogger(__name__)

# Each stands for its slice of the pages.
State = (
    Attention | SparseAttention | CompressedKv | CompressorState | BlockIndex | Recurrent | LastRows
)

PAGE_TOKENS = 32
_MOST_PAGES = 1 << 24
_MOST_SNAPSHOTS = 512  # Windows or recurrent states, with those of running sequences.
_LEAST_STATES = 3  # A running sequence's, and its last two snapshots.
_REPLAY_SUMMARIES = {"off": "", "decoder": ", decoder replay", "both": ", approximate replay"}


class Layout:
    """A model's KV cache, as both back ends lay it out, name its parts and give its limits."""

    def __init__(
        self,
        target: Sequence[State],
        drafter: Sequence[State],
        slice_bytes: Callable[[State], int],
        replay: Replay | None,
        log_bytes: Callable[[State], int] = lambda state: 0,
    ) -> None:
        """A slice ends in `log_bytes` of tentative tokens, which no snapshot needs."""
        self.replay, self.replayed = _choose_replay(target, replay)
        self._obeys_kv_format = not any(isinstance(each, SparseAttention) for each in target)

        def is_shared(state: State) -> bool:
            """Say if others can use a window. A replayed one depends on where the prompt ended."""
            late = isinstance(state, SparseAttention) and state.in_decoder
            return not isinstance(state, CompressorState) and not (late and self.replayed)

        windows = [each for each in (*target, *drafter) if each.window]
        drafts = [each for each in drafter if not each.window]
        self.parts: dict[Part, list[State]] = {
            "kv": [each for each in target if pool_of(each) == "kv"],
            "window": [each for each in windows if is_shared(each)],
            # Keys come first, since their first bytes tell whether a page has this part.
            "draft": sorted(drafts, key=lambda each: isinstance(each, LastRows)),
            "recurrent": [each for each in target if pool_of(each) == "recurrent"],
        }
        self._slice_bytes, self._log_bytes = slice_bytes, log_bytes
        in_order = (*self.parts["kv"], *self.parts["draft"], *windows, *self.parts["recurrent"])
        self._place(in_order, pools=["kv"])
        self.part_bytes: dict[Part, int] = {
            part: _spread(sum(slice_bytes(each) - log_bytes(each) for each in states))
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

    def only(self, states: Collection[State]) -> "Layout":
        """Give the layout of the blocks that a stage of a pipeline holds, for its own states."""
        own = copy.copy(self)
        own.parts = {part: [s for s in each if s in states] for part, each in self.parts.items()}
        own._place([each for each in self.places if each in states], pools=[*self.block_bytes])
        return own

    def count_blocks(self, size: int) -> dict[Part, int]:
        """Divide so many bytes into a count of blocks for each pool."""
        sizes, counts = self.block_bytes, dict[Part, int]()
        share = (0.5 if self.parts["kv"] else 0.9) * size / max(len(sizes) - 1, 1)
        if "window" in sizes:
            enough = _MOST_SNAPSHOTS * (self.window_back // PAGE_TOKENS + 5)
            counts["window"] = min(int(share // sizes["window"]), enough, _MOST_PAGES)
        if "recurrent" in sizes:
            fitting = min(int(share // sizes["recurrent"]), _MOST_SNAPSHOTS)
            counts["recurrent"] = max(fitting, _LEAST_STATES)
        counts["kv"] = min((size - self.bytes_of(counts)) // sizes["kv"], _MOST_PAGES)
        if min(counts.values()) < 1:
            least = sum(sizes.values()) + (_LEAST_STATES - 1) * sizes.get("recurrent", 0)
            states = " with the recurrent states" if "recurrent" in sizes else ""
            raise StartupError(
                f"too little memory: the KV cache has {format_size(size)}, "
                f"but one page of it{states} takes {format_size(least)}"
            )
        return counts

    def bytes_of(self, counts: Mapping[Part, int]) -> int:
        return sum(count * self.block_bytes[pool] for pool, count in counts.items())

    def limits(self, size: int, tokens: int, reads: int, draft_block: int) -> Limits:
        """Give the limits of a cache of `size` bytes, and of steps of so many tokens and reads."""
        counts = self.count_blocks(size)
        return Limits(
            pages=counts["kv"],
            page_tokens=PAGE_TOKENS,
            step_tokens=tokens,
            step_logits=reads,
            window_pages=counts.get("window", 0),
            recurrent_blocks=counts.get("recurrent", 0),
            window_back=self.window_back,
            window_reach=self.window_reach,
            replayed=self.replayed,
            approximate=self.replay == "both",
            draft_block=draft_block,
        )

    def summary(self, size: int, kv: str) -> str:
        held = format_size(self.bytes_of(self.count_blocks(size)))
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
            "recurrent": f"{numerics_id} recurrent",
        }
        return {part: PartInfo(ids[part], size) for part, size in self.part_bytes.items()}

    def _place(self, states: Sequence[State], pools: Sequence[Part]) -> None:
        self.places: dict[State, slice] = {}
        self.exported: dict[State, slice] = {}  # What moves to the store and to other engines.
        ends = dict.fromkeys(pools, 0)
        for each in states:
            start = -(-ends.get(pool_of(each), 0) // 64) * 64
            end = ends[pool_of(each)] = start + self._slice_bytes(each)
            self.places[each] = slice(start, end)
            self.exported[each] = slice(start, end - self._log_bytes(each))
        self.block_bytes = {pool: _spread(end) for pool, end in ends.items()}


def encoder_chunks(
    tokens: Sequence[int], embeddings: Floats | None, lengths: Sequence[int], causal: bool
) -> list[Chunk]:
    """Cut an encoder's tokens into whole sequences, each with pages of its own."""
    chunks, first, page = [], 0, 0
    for length in lengths or [len(tokens)]:
        own, pages = slice(first, first + length), range(page, page - (-length // PAGE_TOKENS))
        rows = {} if embeddings is None else dict(enumerate(embeddings[own]))
        chunks.append(Chunk([*tokens[own]], 0, [*pages], [*pages], rows, bidirectional=not causal))
        first, page = own.stop, pages.stop
    return chunks


def pool_of(state: State) -> Part:
    """Name the pool in whose blocks a state lies."""
    return "recurrent" if isinstance(state, Recurrent) else "window" if state.window else "kv"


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
