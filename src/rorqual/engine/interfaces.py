"""All that the scheduler knows of sequences, of the KV cache and of drafts.

The engine implements these with real tokens and pages, and the simulator with counts.
"""

from collections.abc import Hashable, Sequence
from typing import Protocol, Self, TypeVar

from rorqual.backends.step import Chunk, LogitsRequest, Step
from rorqual.core.errors import RorqualError
from rorqual.core.events import Event, Token

Message = Event | RorqualError  # An error ends its sequence.


class Schedulable(Protocol):
    """A sequence of tokens, of which some have been computed. Only its own methods change it."""

    tenant: str
    call: Hashable
    computed: int  # Tokens that launched steps have computed, or will compute.
    running: bool
    finished: bool

    @property
    def remaining(self) -> int:
        """The tokens that can be computed now. A stream has one."""

    @property
    def least(self) -> int:
        """The fewest tokens that its next chunk can have. It is 1 unless they need each other."""

    @property
    def hit_limit(self) -> int:
        """The first token whose logits are needed, which no cache can spare."""

    @property
    def awaits_token(self) -> bool:
        """Whether a launched step is sampling its next token."""

    @property
    def awaits_mask(self) -> bool:
        """Whether it sits steps out, because its grammar is slow to say what may come next."""

    def shared_prefix(self, other: Self, start: int, least: int) -> int:
        """Count the first tokens that it may share with another, if that reaches `least`.

        Those before `start` are likely to agree, so they are compared last.
        """

    def round_down(self, count: int) -> int:
        """Give the most tokens, up to `count`, that its next chunk can have. That may be none."""

    def logits_in(self, count: int) -> int:
        """Count the logits requests that its next `count` tokens make."""

    def start(self, position: int) -> None:
        """Begin to run, with the tokens before this position cached."""

    def advance(self, count: int, step: Step, first_row: int, drafts: Sequence[int]) -> Chunk:
        """Add its next tokens to the step, where they start at `first_row`, and any drafts."""

    def receive(self, request: LogitsRequest, token: Token) -> list[Message]:
        """Take the result of its oldest logits request."""

    def finish(self) -> None: ...

    def stop(self) -> None:
        """Cease to run, for good or until it is started again."""


class Hit(Protocol):
    """What the cache has for a waiting sequence."""

    @property
    def start(self) -> int:
        """The first token that the sequence would compute."""

    @property
    def covered(self) -> int:
        """The tokens that it need not wait for another sequence to compute."""

    @property
    def pages(self) -> int:
        """The pages that it would take from the available ones."""


S = TypeVar("S", bound=Schedulable)
S_contra = TypeVar("S_contra", bound=Schedulable, contravariant=True)
H = TypeVar("H", bound=Hit)


class KvCache(Protocol[S_contra, H]):
    """The KV cache, with every kind of state that a model has, and the store behind it."""

    # Questions, which change nothing.

    def find(self, sequence: S_contra) -> H: ...

    def fits(self, sequence: S_contra, hit: H, promised: int, spare: int) -> bool:
        """Say whether it can begin, beside `promised` pages and with `spare` blocks left over."""

    def is_fetching(self, sequence: S_contra) -> bool:
        """Say whether, as of its last `fetch`, a longer hit may still come."""

    def is_saving(self) -> bool:
        """Say whether pages are being written to the store, and so will soon be free."""

    def has_room(self, sequence: S_contra) -> bool:
        """Say whether a running sequence's least chunk can be computed."""

    def pages(self, sequence: S_contra) -> Sequence[int]:
        """Give the block table of a running sequence."""

    def describe(self, sequence: S_contra, chunk: Chunk) -> None:
        """Tell the back end, in a chunk of the sequence, where its state lies."""

    # Commands.

    def fetch(self, sequence: S_contra, hit: H) -> None:
        """Look for more than the hit in the store, and load it. The sequence must fit."""

    def give_up_slow_saves(self) -> None:
        """Stop waiting for writes that have had their time, since pages are short."""

    def begin(self, sequence: S_contra, hit: H, step: Step) -> None:
        """Give the sequence its hit and its pages. Copies that it needs go into the step."""

    def reserve(self, sequence: S_contra, end: int, spare: int = 0) -> int:
        """Make room for the tokens before `end`, leaving `spare` blocks. Return how far it got."""

    def branch(self, sequence: S_contra, position: int) -> None:
        """Note that another sequence will want to begin at this position of this one."""

    def commit(self, sequence: S_contra) -> None:
        """Make its computed and known tokens findable, and roll back rejected drafts."""

    def release(self, sequence: S_contra) -> None:
        """Take back all that the sequence holds. What it has computed stays cached."""


class Drafts(Protocol[S]):
    """A source of guesses at the next tokens of streams."""

    def propose(self, streams: list[S], room: int, spare: int) -> dict[S, list[int]]:
        """Give at most `room` drafts in all, with pages reserved that leave `spare` over."""

    def leaves(self, sequence: S) -> None: ...
