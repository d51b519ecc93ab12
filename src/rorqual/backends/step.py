"""What the engine asks of a back end: steps, which run one after another in launch order.

That order is a promise. A step may read what an unfinished earlier step writes, and may overwrite
a page that an unfinished earlier step reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rorqual.events import Token
from rorqual.request import Sampling


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    pages: int
    page_tokens: int
    step_tokens: int
    step_reads: int


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence.

    A negative token, `~i`, stands for the result of read `i` of the previous step. That lets a
    step start before the host has seen the last one's results.
    """

    tokens: list[int]
    start: int  # The position of the first token.
    pages: list[int]  # The sequence's, from its beginning.


@dataclass(slots=True)
class Read:
    """A use of one token's logits: to choose the next token, or to score a given one."""

    row: int  # Counted over the step's chunks. Reads are in rising order.
    sampling: Sampling
    token: int | None = None
    history: Sequence[int] = ()  # For penalties: the tokens before the row's own.
    prompt_length: int = 0
    logprobs: int | None = None
    keep_logits: bool = False
    masked: bool = False  # The choice waits for `Launched.allow`.


@dataclass(slots=True)
class Step:
    chunks: list[Chunk] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # Pages (from, to); done first.


@dataclass(frozen=True, slots=True)
class Outcome:
    tokens: list[Token]  # One for each read.
    seconds: float  # Of running, without the wait for earlier steps.


class Launched(Protocol):
    def allow(self, masks: list[bytes]) -> None:
        """Give each read the tokens that it may choose, as bits from the lowest, or b"" for all.

        A step with masked reads fails unless this comes before `wait` and the next launch.
        """

    def wait(self) -> Outcome: ...


class Backend(Protocol):
    limits: Limits
    page_bytes: int
    numerics_id: str
    summary: str

    def launch(self, step: Step) -> Launched:
        """Queue the step and return at once."""

    def export_pages(self, pages: list[int]) -> list[memoryview]:
        """Copy full pages out, as one section for each layer with every page's bytes in turn.

        Any thread may call this or `import_pages`, on pages that no unfinished step writes.
        """

    def import_pages(self, pages: list[int], sections: Sequence[memoryview]) -> None:
        """The reverse. No unfinished step may read these pages either."""

    def prepare_pages(self, count: int) -> None:
        """Make the first pages, which hold nothing yet, quick to write."""

    def close(self) -> None:
        """Finish what was launched, and give back threads and memory."""
