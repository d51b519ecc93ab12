"""What the engine asks of a back end: steps, which run one after another in launch order.

That order is a promise. A step may read what an unfinished earlier step writes, and may overwrite
a page that an unfinished earlier step reads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.ops import Network
from rorqual.core.events import Token
from rorqual.core.options import WeightFormat
from rorqual.core.request import Sampling

Floats = NDArray[np.float32]
LOOKBACK = 7  # The most tokens before a chunk whose ids a model may read.
RECENT = 512  # Tokens.
MOST_TENTATIVE = 8  # Of a chunk's tokens, in a model with recurrent layers.
# What is kept of a page's tokens. Layers with a window have pages of their own, which a sequence
# needs only for its last tokens. A drafter's context shares the others, and may be missing.
# Recurrent layers have blocks, each with their state at one position.
Part = Literal["kv", "window", "draft", "recurrent"]


@dataclass(frozen=True, slots=True)
class PartInfo:
    id: str  # A digest of all that changes its bits.
    page_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    pages: int
    page_tokens: int
    step_tokens: int
    step_logits: int
    window_pages: int = 0
    recurrent_blocks: int = 0
    window_back: int = 0  # How many earlier tokens the widest window sees.
    window_reach: int = 0  # How many earlier tokens a window page depends on, through windows.
    replayed: int = 0  # If not 0, only so many of a prompt's last tokens run the decoder's layers.
    approximate: bool = False  # After a hit, windows are made from that many tokens alone.
    draft_block: int = 0  # The tokens that the drafter proposes at once.
    swept_layers: int = 0  # If not 0, the back end is `Sweeping`, over so many layers.
    bidirectional: bool = False  # A prompt's tokens all see each other, so a chunk must hold all.

    @property
    def context(self) -> int:
        """The longest sequence that fits."""
        return self.context_with(span=0)

    def context_with(self, span: int) -> int:
        """Give the longest that fits, if so many of its tokens may have to be in one chunk."""
        room, window_room = self.pages * self.page_tokens, self.window_pages * self.page_tokens
        # A window starts and ends within a page, and a snapshot takes a page more.
        held = self.window_back + self.replayed + span + 4 * self.page_tokens
        slides = not window_room or held <= window_room
        return room if slides else min(room, window_room)


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence.

    A negative token, `~i`, stands for the result of logits request `i` of the previous step.
    That lets a step start before the host has seen the last one's results.
    """

    tokens: Sequence[int]
    start: int  # The position of the first token.
    pages: Sequence[int] = ()  # The sequence's block table, from its beginning.
    window_pages: Sequence[int] = ()  # Likewise, with any number for those out of sight.
    embeddings: Mapping[int, Floats] = field(default_factory=dict)  # In place of these tokens.
    attention_start: int = 0  # Windows, and bidirectional tokens, see nothing before this position.
    kept: int = 0  # Tokens before this position write window pages only.
    bidirectional: bool = False  # Its tokens all see each other.
    decoder_start: int = 0  # Earlier tokens skip the decoder, whose windows start here.
    before: Sequence[int] = ()  # The last ids before the chunk, with -1 for those of images.
    # Recurrent state cannot be cut back, so it stays before the tokens that may yet be rejected or
    # computed again. What those would change is logged, for the sequence's next chunk.
    recurrent_block: int = 0  # Its state stands at `start - pending`. At 0, it counts as zeros.
    pending: int = 0  # The logged tokens that turned out right, and are applied first.
    tentative: int = 0  # The last tokens, which are only logged.
    snapshots: Mapping[int, int] = field(default_factory=dict)  # Blocks to fill, by ends of pages.
    # Each token's position on the axes of M-RoPE. By default, all three are its own position.
    rope_positions: Sequence[tuple[int, int, int]] = ()
    # Ranges of positions whose tokens all see each other, in layers with a window. They rise, and
    # end within the chunk. The first may begin before it.
    image_spans: Sequence[tuple[int, int]] = ()

    def can_cut(self, at: int) -> bool:
        """Say if a cut after so many tokens would part none that see each other."""
        spans = self.image_spans
        return not self.bidirectional and not any(a < self.start + at < b for a, b in spans)

    def cut(self, at: int) -> tuple["Chunk", "Chunk"]:
        """Give two chunks that compute the same, one after the other."""
        position = self.start + at
        ids = [-1 if i in self.embeddings else token for i, token in enumerate(self.tokens[:at])]
        # A cut among the tentative tokens leaves the earlier ones in the log, and still tentative.
        logged = max(self.tentative - (len(self.tokens) - at), 0)
        first = replace(
            self,
            tokens=self.tokens[:at],
            embeddings={i: row for i, row in self.embeddings.items() if i < at},
            tentative=logged,
            snapshots={end: block for end, block in self.snapshots.items() if end <= position},
            rope_positions=self.rope_positions[:at],
            image_spans=[span for span in self.image_spans if span[1] <= position],
        )
        rest = replace(
            self,
            tokens=self.tokens[at:],
            start=position,
            embeddings={i - at: row for i, row in self.embeddings.items() if i >= at},
            before=[*self.before, *ids][-LOOKBACK:],
            pending=logged,
            snapshots={end: block for end, block in self.snapshots.items() if end > position},
            rope_positions=self.rope_positions[at:],
            image_spans=[span for span in self.image_spans if span[1] > position],
        )
        return first, rest


class History(list[int]):
    """A history that comes again. Unlike a plain list, it can tell a back end when it is gone.

    It equals only itself, so it can be a weak key. A back end holds none beyond its step.
    """

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__  # type: ignore[assignment]


@dataclass(slots=True)
class LogitsRequest:
    """A use of one token's logits: to choose the next token, or to score a given one."""

    row: int  # Counted over the step's chunks. Requests are in rising order.
    sampling: Sampling
    token: int | None = None
    # For penalties: the tokens before the row's own, but for the last `drafts`, which are the
    # step's. A sequence brings the same `History` to each step, which only grows between steps.
    history: Sequence[int] = ()
    drafts: int = 0
    prompt_length: int = 0
    logprobs: int | None = None
    keep_logits: bool = False
    masked: bool = False  # The choice waits for `Launched.allow`.


@dataclass(slots=True)
class Step:
    chunks: list[Chunk] = field(default_factory=list)
    logits_requests: list[LogitsRequest] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # Pages (from, to); done first.
    window_copies: list[tuple[int, int]] = field(default_factory=list)
    recurrent_copies: list[tuple[int, int]] = field(default_factory=list)
    received: Sequence[Floats] = ()  # In a pipeline, what the stage before has sent; else zeros.


@dataclass(frozen=True, slots=True)
class Anchor:
    """A sequence's last token, which is not yet computed. The pages have room for a block."""

    token: int
    position: int
    pages: list[int]
    sampling: Sampling
    window_pages: Sequence[int] = ()
    attention_start: int = 0  # The decoder's windows hold nothing before this position.
    rope_lag: int = 0  # How far images have put its position for M-RoPE behind `position`.
    recent: Sequence[int] = ()  # Its last `RECENT` tokens, which a drafter scores however rare.


@dataclass(frozen=True, slots=True)
class DraftBlock:
    tokens: list[int]
    confidences: list[float]  # That each is accepted, if those before it are.


@dataclass(frozen=True, slots=True)
class StepOutput:
    tokens: list[Token]  # One for each logits request.
    seconds: float  # Of running, without the wait for earlier steps.
    # In place of tokens, a stage that is not the last gives the values for the next, each flat.
    sent: Sequence[Floats] = ()


class Launched(Protocol):
    def allow(self, masks: list[bytes]) -> None:
        """Give each request the tokens that it may choose, as bits from the lowest, or b"" for all.

        A step with masked requests fails unless this comes before `wait` and the next launch.
        """

    def wait(self) -> StepOutput: ...


class EncoderRunner(Protocol):
    numerics_id: str

    def run(
        self, tokens: Sequence[int], embeddings: Floats | None = None, lengths: Sequence[int] = ()
    ) -> list[Floats]:
        """The network's values, each [tokens, width]. `embeddings` has a row for every token.

        With `lengths`, the tokens are several sequences, each of which takes whole pages of the
        runner's rows. Any thread may call. The work takes turns with the steps, in short slices.
        """


class EncoderLoader(Protocol):
    def load_encoder(
        self,
        network: Network,
        rows: int,
        *,
        causal: bool = False,
        weights: WeightFormat | None = None,
    ) -> EncoderRunner:
        """Load a network for up to `rows` tokens. By default, its weights follow the options."""


class Backend(EncoderLoader, Protocol):
    limits: Limits
    parts: Mapping[Part, PartInfo]
    block_bytes: Mapping[Part, int]  # The memory of one block, for each part that has a pool.
    numerics_id: str
    summary: str

    def launch(self, step: Step) -> Launched:
        """Queue the step and return at once."""

    def draft(self, anchors: Sequence[Anchor]) -> list[DraftBlock]:
        """Run the drafter behind the launched steps, and wait for it."""

    def export_pages(self, pages: list[int], part: Part = "kv") -> list[memoryview]:
        """Copy full pages out, as one section for each layer with every page's bytes in turn.

        Any thread may call this or `import_pages`, on pages that no unfinished step writes.
        """

    def import_pages(
        self, pages: list[int], sections: Sequence[memoryview], part: Part = "kv"
    ) -> None:
        """The reverse. No unfinished step may read these pages either."""

    def lack_drafts(self, pages: list[int]) -> None:
        """Mark imported pages whose drafter's context was not to be had."""

    def prepare_pages(self, first: int, end: int) -> None:
        """Make these pages quick to write. None from `first` on has held anything yet."""

    def close(self) -> None:
        """Finish what was launched, and give back threads and memory."""


class Sweeping(Protocol):
    """A back end that can sweep: compute a chunk layer by layer, while its context still arrives.

    A layer is a section of the "kv" part. One sweep is under way at a time, and a launch ends it.
    """

    def import_layers(self, pages: list[int], first: int, sections: Sequence[memoryview]) -> None:
        """Import the layers from `first` on. Any thread may, if the sweep has not reached them."""

    def begin_sweep(self, chunk: Chunk) -> None: ...

    def sweep(self, layers: int | None = None) -> None:
        """Compute all that needs only the first so many layers, or else the rest, and wait."""
