"""One request's progress through the engine."""

from collections import abc
from dataclasses import dataclass
from functools import cached_property

from rorqual.backends.step import LOOKBACK, Anchor, Chunk, Floats, LogitsRequest, Step
from rorqual.core.errors import RorqualError
from rorqual.core.events import Event, Finished, Prefilled, Prefilling, Token
from rorqual.core.request import Request
from rorqual.engine.grammar import Constraint

Message = Event | RorqualError  # An error ends its sequence.


@dataclass(frozen=True, slots=True)
class ImageEmbedding:
    """An encoded image: `rows[i]` takes the place of the prompt's token at `positions[i]`."""

    digest: bytes  # Of all that decides the rows. Only its first 16 bytes count.
    positions: abc.Sequence[int]
    rows: Floats


def mark_of(digest: bytes) -> int:
    """It stands for an image among tokens, so that prefixes match only if their images do."""
    return 1 << 128 | int.from_bytes(digest[:16], "little")


class Sequence:
    """Tokens, of which some have been computed. It has no prefill or decode phase.

    `tokens[known:]` are being drawn by launched steps, and stand as placeholders (see `Chunk`).
    A draft joins the tokens only when it has been drawn too, so a rejected one leaves nothing to
    undo: its KV lies beyond `computed`, where the next step overwrites it.
    """

    def __init__(
        self,
        request: Request,
        max_context: int,
        constraint: Constraint | None = None,
        pictures: abc.Sequence[ImageEmbedding] = (),
    ) -> None:
        self.request = request
        self.tenant: str = request.tenant
        self.call: abc.Hashable = request.call
        self.constraint = constraint
        self.known = len(request.prompt) + len(request.output)
        self.pages: list[int] = []
        self.window_pages: list[int] = []
        self.computed = 0  # Tokens whose KV launched steps have written, or will write.
        self.published = 0  # Those that others can find. More than that, while windows are rebuilt.
        self.horizon = 0  # Where the rebuilding began, if it had nothing before it.
        self.late_from = 0  # Under replay, the first token that runs the decoder.
        self.cached: int | None = None  # The hit, when it was first admitted.
        self.finished = False

        self._pictures = pictures
        self._given: dict[int, Floats] = {}

        allowance = max_context if request.max_tokens is None else request.max_tokens
        self._end = self.known if self._stopped() else min(self._prompt + allowance, max_context)
        # Even a request that wants no token draws one, whose arrival ends it.
        self._draws_left = max(1, self._end - self.known)
        self._next_score = 0 if request.score_prompt else self._prompt - 1
        self._scores: list[Token] | None = []  # None once they are reported.
        self._drafts: list[int] = []  # Being verified.
        self._void_reads = 0  # Those that follow a rejected draft.
        self._grammar_ends: dict[int, Finished | RorqualError] = {}  # In place of these draws.

    @cached_property
    def tokens(self) -> list[int]:
        """Made when first needed, so that a call's many choices take no room while they wait."""
        tokens = [*self.request.prompt, *self.request.output]
        for picture in self._pictures:
            mark = mark_of(picture.digest)
            for position, row in zip(picture.positions, picture.rows, strict=True):
                tokens[position], self._given[position] = mark, row
        return tokens

    @property
    def remaining(self) -> int:
        """Tokens that can be computed now."""
        return len(self.tokens) - self.computed if self._draws_left else 0

    @property
    def drawing(self) -> bool:
        return self.known < len(self.tokens)

    @property
    def awaits_mask(self) -> bool:
        """Whether it sits steps out, because its grammar is slow to say what may come next."""
        constraint = self.constraint
        return constraint is not None and constraint.slow and (self.drawing or not constraint.ready)

    @property
    def most_drafts(self) -> int:
        return 0 if self.constraint and self.constraint.slow else self._draws_left - 1

    @property
    def hit_limit(self) -> int:
        """The first token whose logits are needed, which no cache can spare."""
        return self._next_score if self._next_score < self._prompt - 1 else len(self.tokens) - 1

    def ids(self, start: int, end: int) -> list[int]:
        """The tokens as the model reads them, without the marks of images."""
        if not self._pictures or start >= self._prompt:
            return self.tokens[start:end]
        return [*self.request.prompt[start:end], *self.tokens[self._prompt : end]]

    def anchor(self) -> Anchor:
        """Its last token, for a drafter."""
        [token], horizon = self.ids(self.computed, self.known), max(self.horizon, self.late_from)
        sampling = self.request.sampling
        return Anchor(token, self.computed, self.pages, sampling, self.window_pages, horizon)

    def reads_in(self, count: int) -> int:
        """How many reads the next `count` tokens make."""
        return len(self._scored_in(count)) + (count == self.remaining)

    def advance(
        self, count: int, step: Step, first_row: int, drafts: abc.Sequence[int] = ()
    ) -> None:
        """Add the next `count` tokens to the step, where they start at `first_row`.

        Drafts may follow the last of its tokens. Their step must be received before the next.
        """
        start, end = self.computed, self.computed + count
        chunk = Chunk([*self.ids(start, end), *drafts], start, self.pages.copy())
        chunk.window_pages, chunk.horizon = self.window_pages.copy(), self.horizon
        chunk.kept, chunk.late_from = self.published, self.late_from
        chunk.before = self.tokens[max(start - LOOKBACK, 0) : start]
        if self._given:
            chunk.before = [-1 if token >> 128 else token for token in chunk.before]
            chunk.given = {i - start: self._given[i] for i in range(start, end) if i in self._given}
        step.chunks.append(chunk)
        for position in self._scored_in(count):
            scored = self.request.prompt[position + 1]
            step.reads.append(self._read(first_row + position - start, scored))
            self._next_score = position + 1
        if count == self.remaining:
            history = [*self.ids(0, end), *drafts] if self.request.sampling.penalises else []
            self._await_draw(~len(step.reads))
            self._drafts = list(drafts)
            if drafts and self.constraint:
                self.constraint.request_preview(drafts)
            for i in range(len(drafts) + 1):
                step.reads.append(read := self._read(first_row + count - 1 + i, None))
                read.masked = self.constraint is not None
                read.history, read.prompt_length = history[: end - 1 + i], self._prompt
        self.computed = end

    def progress(self) -> Prefilling | None:
        """How far launched steps have taken the prompt, until it is reported as prefilled."""
        if self._scores is None or self.finished:
            return None
        return Prefilling(min(self.cached or 0, self._prompt), min(self.computed, self._prompt))

    def masks(self, needed_at: float) -> list[bytes]:
        """The masks for its newest draws, once it has received all the earlier ones.

        If they are late, those draws are void, and a later step computes its last token again.
        """
        masks = [b""] * (len(self._drafts) + 1)
        if not self.constraint or self.finished or self.known >= self._end:
            return masks
        if (verdicts := self.constraint.masks(needed_at)) is None:
            self._void_draws()
        for i, verdict in enumerate(verdicts or ()):
            if isinstance(verdict, bytes) and verdict:
                masks[i] = verdict
            else:
                self._grammar_ends[self.known + i] = verdict or Finished("stop")
        return masks

    def receive(self, read: LogitsRequest, token: Token) -> list[Message]:
        """Take the result of its oldest outstanding read."""
        events: list[Message] = []
        if self._void_reads:
            self._void_reads -= 1
            return events
        if self._scores is not None:
            if read.token is not None:
                self._scores.append(token)
                return events
            events.append(Prefilled(min(self.cached or 0, self._prompt), tuple(self._scores)))
            self._scores = None
        if self.known in self._grammar_ends:
            self.finished = True
            return [*events, self._grammar_ends[self.known]]
        if self.known < self._end:
            self.tokens[self.known] = token.id
            self.known += 1
            events.append(token)
        accepted = bool(self._drafts) and self._verify(token.id)
        if self._stopped() or self.known >= self._end:
            self.finished = True
            events.append(Finished("stop" if self._stopped() else "length"))
        elif self.constraint:
            self.constraint.take(token.id)
            if not accepted:  # Otherwise this step has another token for it.
                self.constraint.request_mask()
        return events

    @property
    def _prompt(self) -> int:
        return len(self.request.prompt)

    def _await_draw(self, placeholder: int) -> None:
        self.tokens.append(placeholder)
        self._draws_left -= 1

    def _void_draws(self) -> None:
        self._void_reads, self._drafts = len(self._drafts) + 1, []
        self.tokens.pop()
        self._draws_left += 1
        self.computed -= 1

    def _verify(self, drawn: int) -> bool:
        if drawn == self._drafts[0]:
            del self._drafts[0]
            self.computed += 1
            self._await_draw(-1)  # The next read brings it.
            return True
        self._void_reads = len(self._drafts)
        self._drafts, self._grammar_ends = [], {}
        return False

    def _stopped(self) -> bool:
        return self.known > self._prompt and self.tokens[self.known - 1] in self.request.stop_tokens

    def _scored_in(self, count: int) -> range:
        return range(
            max(self._next_score, self.computed), min(self.computed + count, self._prompt - 1)
        )

    def _read(self, row: int, given: int | None) -> LogitsRequest:
        request = self.request
        logprobs = request.logprobs if given is None else request.logprobs or 0
        return LogitsRequest(
            row, request.sampling, given, logprobs=logprobs, keep_logits=request.keep_logits
        )
