"""A sequence is one request's progress through the engine."""

from collections import abc
from dataclasses import dataclass
from functools import cached_property

from rorqual.backends.step import LOOKBACK, Chunk, Floats, History, LogitsRequest, Step
from rorqual.core.errors import RorqualError
from rorqual.core.events import Finished, Prefilled, Prefilling, Token
from rorqual.core.request import Request
from rorqual.engine.cache.prefix_cache import common_prefix
from rorqual.engine.grammar import Constraint
from rorqual.engine.image_positions import RopePositions, Spans
from rorqual.engine.interfaces import Message
from rorqual.engine.reasoning import ReasoningTracker


@dataclass(frozen=True, slots=True)
class ImageEmbedding:
    """An encoded image: `rows[i]` takes the place of the prompt's token at `positions[i]`."""

    digest: bytes  # Of all that decides the rows. Only its first 16 bytes count.
    positions: abc.Sequence[int]
    rows: Floats
    columns: int = 0  # For M-RoPE: its tokens are a grid of this width.
    bidirectional: bool = False  # Its tokens all see each other.
    token: int | None = None  # The id that the model reads for them, if not the prompt's.


def mark_of(digest: bytes) -> int:
    """Give what stands for an image among tokens, so that prefixes match only if images do."""
    return 1 << 128 | int.from_bytes(digest[:16], "little")


class Sequence:
    """The scheduler's `Schedulable`, for real tokens. It knows nothing of pages.

    `tokens[known:]` are being sampled by launched steps, and stand as placeholders (see `Chunk`).
    A draft joins the tokens only when it has been sampled too, so a rejected one lies beyond
    `computed`.
    """

    def __init__(
        self,
        request: Request,
        max_context: int,
        constraint: Constraint | None = None,
        images: abc.Sequence[ImageEmbedding] = (),
        reasoning: ReasoningTracker | None = None,
        bidirectional: bool = False,
    ) -> None:
        """A `bidirectional` prompt is computed in one chunk, and none of it is ever a hit."""
        self.request = request
        self.tenant: str = request.tenant
        self.call: abc.Hashable = request.call
        self.constraint = constraint
        self._prompt = len(request.prompt)
        self.known = self._prompt + len(request.output)
        self.computed = 0
        self._settled = 0  # Tokens that no later step will reject, or compute again.
        self.cached: int | None = None  # The hit, when it was first admitted.
        self.hit_end = max_context  # Any cached tokens from here on were computed for it.
        self.running = self.finished = False

        self._reasoning = reasoning
        if reasoning:
            for token in request.output:
                reasoning.take(token)

        self._images = images
        self._embeddings: dict[int, tuple[Floats, int | None]] = {}  # Rows, each with its id.
        self.rope_positions = RopePositions((e.positions, e.columns) for e in images if e.columns)
        self._bidirectional = bidirectional
        spans = (each.positions for each in images if each.bidirectional)
        self._spans = Spans([range(self.known)] if bidirectional else spans)

        allowance = max_context if request.max_tokens is None else request.max_tokens
        self._end = self.known if self._stopped() else min(self._prompt + allowance, max_context)
        # Even a request that wants no token samples one, whose arrival ends it.
        self._samples_left = max(1, self._end - self.known)
        self._next_score = 0 if request.score_prompt else self._prompt - 1
        self._scores: list[Token] | None = []  # None once they are reported.
        self._drafts: list[int] = []  # Being verified.
        self._history = History()  # For penalties.
        self._void_results = 0  # Those that follow a rejected draft.
        self._grammar_ends: dict[int, Finished | RorqualError] = {}  # In place of these samples.

    @cached_property
    def tokens(self) -> list[int]:
        """Made when first needed, so that a call's many choices take no room while they wait."""
        tokens = [*self.request.prompt, *self.request.output]
        for image in self._images:
            mark = mark_of(image.digest)
            for position, row in zip(image.positions, image.rows, strict=True):
                tokens[position], self._embeddings[position] = mark, (row, image.token)
        return tokens

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def committed(self) -> int:
        """The tokens that are both computed and known, whose state is therefore final."""
        return self.computed if self.computed < self.known else self.known

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed if self._samples_left else 0

    @property
    def least(self) -> int:
        has_spans = self._images or self._bidirectional
        return self.chunk_end(self.computed) - self.computed if has_spans else 1

    @property
    def awaits_token(self) -> bool:
        return self.known < len(self.tokens)

    @property
    def awaits_mask(self) -> bool:
        constraint = self.constraint
        return (
            constraint is not None
            and constraint.slow
            and (self.awaits_token or not constraint.ready)
        )

    @property
    def most_drafts(self) -> int:
        return 0 if self.constraint and self.constraint.slow else self._samples_left - 1

    @property
    def hit_limit(self) -> int:
        if self._bidirectional:
            return 0
        return self._next_score if self._next_score < self._prompt - 1 else len(self.tokens) - 1

    def ids(self, start: int, end: int) -> list[int]:
        """The tokens as the model reads them, without the marks of images."""
        if not self._images or start >= self._prompt:
            return self.tokens[start:end]
        return [*self.request.prompt[start:end], *self.tokens[self._prompt : end]]

    def shared_prefix(self, other: "Sequence", start: int, least: int) -> int:
        ours, theirs = self.tokens, other.tokens
        if self.request.scope != other.request.scope or ours[start:least] != theirs[start:least]:
            return 0
        return shared if (shared := common_prefix(ours, theirs)) >= least else 0

    def chunk_end(self, start: int) -> int:
        """Give the first place where a chunk that begins here can end."""
        return self._spans.around(start + 1)[1]

    def chunk_start(self, position: int) -> int:
        """Give the last place up to this position where a chunk can begin."""
        return self._spans.around(position)[0]

    def round_down(self, count: int) -> int:
        return max(self.chunk_start(self.computed + count) - self.computed, 0)

    def logits_in(self, count: int) -> int:
        return len(self._scored_in(count)) + (1 if count == self.remaining else 0)

    def start(self, position: int) -> None:
        self.running = True
        self.computed = self._settled = position
        self.cached = min(position, self.hit_end) if self.cached is None else self.cached

    def finish(self) -> None:
        self.finished = True

    def stop(self) -> None:
        self.running, self.computed = False, 0

    def chunk(self, start: int, end: int, drafts: abc.Sequence[int] = ()) -> Chunk:
        """Give a chunk of these tokens, which does not yet say where their state lies."""
        chunk = Chunk([*self.ids(start, end), *drafts], start)
        chunk.before = self.tokens[start - LOOKBACK if start > LOOKBACK else 0 : start]
        if self._embeddings:
            self._show_images(chunk)
        return chunk

    def advance(self, count: int, step: Step, first_row: int, drafts: abc.Sequence[int]) -> Chunk:
        start, end = self.computed, self.computed + count
        chunk = self.chunk(start, end, drafts)
        chunk.pending, chunk.tentative = start - self._settled, 1 + len(drafts)
        self._settled = end - 1
        step.chunks.append(chunk)
        if self._next_score < self._prompt - 1:
            self._ask_for_scores(count, step, first_row)
        if end == len(self.tokens):
            self._ask_for_samples(end, step, first_row + count - 1, drafts)
        self.computed = end
        return chunk

    def progress(self) -> Prefilling | None:
        """How far launched steps have taken the prompt, until it is reported as prefilled."""
        if self._scores is None or self.finished:
            return None
        return Prefilling(min(self.cached or 0, self._prompt), min(self.computed, self._prompt))

    def masks(self, needed_at: float) -> list[bytes]:
        """The masks for its newest samples, once it has received all the earlier ones.

        If they are late, those samples are void, and a later step computes its last token again.
        """
        masks = [b""] * (len(self._drafts) + 1)
        if self.finished or self.known >= self._end:
            return masks
        if (verdicts := self.constraint.masks(needed_at) if self.constraint else []) is None:
            self._void_samples()
            return masks
        for i, verdict in enumerate(verdicts):
            if isinstance(verdict, bytes) and verdict:
                masks[i] = verdict
            else:
                self._grammar_ends[self.known + i] = verdict or Finished("stop")
        return self._reasoning.narrow(masks, self._drafts) if self._reasoning else masks

    def receive(self, logits: LogitsRequest, token: Token) -> list[Message]:
        events: list[Message] = []
        if self._void_results:
            self._void_results -= 1
            return events
        if self._scores is not None:
            if logits.token is not None:
                self._scores.append(token)
                return events
            cached = min(self.cached or 0, self._prompt)
            last = token.logits if self.request.max_tokens == 0 else None
            events.append(Prefilled(cached, tuple(self._scores), last))
            self._scores = None
        if self.known in self._grammar_ends:
            self.finished = True
            return [*events, self._grammar_ends[self.known]]
        if self.known < self._end:
            self.tokens[self.known] = token.id
            self.known += 1
            events.append(token)
            if self._reasoning:
                self._reasoning.take(token.id)
        accepted = bool(self._drafts) and self._verify(token.id)
        if self._stopped() or self.known >= self._end:
            self.finished = True
            events.append(Finished("stop" if self._stopped() else "length"))
        elif self.constraint:
            self.constraint.take(token.id)
            if not accepted:  # Otherwise this step has another token for it.
                self.constraint.request_mask()
        return events

    def _show_images(self, chunk: Chunk) -> None:
        start, end = chunk.start, chunk.start + len(chunk.tokens)
        tokens, rows = list(chunk.tokens), {}
        for position in filter(self._embeddings.__contains__, range(start, end)):
            rows[position - start], token = self._embeddings[position]
            if token is not None:
                tokens[position - start] = token
        chunk.tokens, chunk.embeddings = tokens, rows
        chunk.before = [-1 if token >> 128 else token for token in chunk.before]
        chunk.rope_positions = self.rope_positions.between(start, end)
        chunk.image_spans = self._spans.between(start, end)

    def _await_sample(self, placeholder: int) -> None:
        self.tokens.append(placeholder)
        self._samples_left -= 1

    def _void_samples(self) -> None:
        self._void_results, self._drafts = len(self._drafts) + 1, []
        self.tokens.pop()
        self._samples_left += 1
        self.computed -= 1

    def _verify(self, sampled: int) -> bool:
        if sampled == self._drafts[0]:
            del self._drafts[0]
            self.computed += 1
            self._await_sample(-1)  # The next result brings it.
            return True
        self._void_results = len(self._drafts)
        self._drafts, self._grammar_ends = [], {}
        return False

    def _stopped(self) -> bool:
        return self.known > self._prompt and self.tokens[self.known - 1] in self.request.stop_tokens

    def _scored_in(self, count: int) -> range:
        return range(
            max(self._next_score, self.computed), min(self.computed + count, self._prompt - 1)
        )

    def _ask_for_scores(self, count: int, step: Step, first_row: int) -> None:
        request = self.request
        for position in self._scored_in(count):
            row, scored = first_row + position - self.computed, request.prompt[position + 1]
            logits = LogitsRequest(row, request.sampling, scored)
            logits.logprobs, logits.keep_logits = request.logprobs or 0, request.keep_logits
            step.logits_requests.append(logits)
            self._next_score = position + 1

    def _ask_for_samples(self, end: int, step: Step, row: int, drafts: abc.Sequence[int]) -> None:
        """Ask for the token at `end`, from this row of the step, and for one after each draft."""
        request = self.request
        if request.sampling.penalises:
            self._history += self.ids(len(self._history), end - 1)
        self._await_sample(~len(step.logits_requests))
        self._drafts = [*drafts]
        if drafts and self.constraint:
            self.constraint.request_preview(drafts)
        masked = self.constraint is not None
        if self._reasoning and not masked:
            masked = self._reasoning.may_force(end + len(drafts) - self._prompt)
        for i in range(len(drafts) + 1):
            logits = LogitsRequest(row + i, request.sampling, None, self._history, i, self._prompt)
            logits.logprobs, logits.keep_logits = request.logprobs, request.keep_logits
            logits.masked = masked
            step.logits_requests.append(logits)
