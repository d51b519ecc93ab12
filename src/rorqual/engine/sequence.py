"""One request's progress through the engine."""

from rorqual.backends.step import Chunk, Read, Step
from rorqual.engine.grammar import Constraint
from rorqual.errors import EngineError
from rorqual.events import Event, Finished, Prefilled, Prefilling, Token
from rorqual.request import Request

Message = Event | EngineError  # An error ends its sequence.


class Sequence:
    """Tokens, of which some have been computed. It has no prefill or decode phase.

    `tokens[known:]` are being drawn by launched steps, and stand as placeholders (see `Chunk`).
    """

    def __init__(
        self, request: Request, max_context: int, constraint: Constraint | None = None
    ) -> None:
        self.request = request
        self.tokens = [*request.prompt, *request.output]
        self.known = len(self.tokens)
        self.pages: list[int] = []
        self.computed = 0  # Tokens whose KV launched steps have written, or will write.
        self.published = 0  # Those of them that others can find.
        self.cached: int | None = None  # The hit, when it was first admitted.
        self.finished = False

        allowance = max_context if request.max_tokens is None else request.max_tokens
        self._end = self.known if self._stopped() else min(self._prompt + allowance, max_context)
        # Even a request that wants no token draws one, whose arrival ends it.
        self._draws_left = max(1, self._end - self.known)
        self._next_score = 0 if request.score_prompt else self._prompt - 1
        self._scores: list[Token] | None = []  # None once they are reported.
        self._constraint = constraint
        self._grammar_end: Finished | EngineError | None = None  # Takes the next draw's place.

    @property
    def remaining(self) -> int:
        """Tokens that can be computed now."""
        return len(self.tokens) - self.computed if self._draws_left else 0

    @property
    def drawing(self) -> bool:
        return self.known < len(self.tokens)

    @property
    def hit_limit(self) -> int:
        """The first token whose logits are needed, which no cache can spare."""
        return self._next_score if self._next_score < self._prompt - 1 else len(self.tokens) - 1

    def reads_in(self, count: int) -> int:
        """How many reads the next `count` tokens make."""
        return len(self._scored_in(count)) + (count == self.remaining)

    def advance(self, count: int, step: Step, first_row: int) -> None:
        """Add the next `count` tokens to the step, where they start at `first_row`."""
        start, end = self.computed, self.computed + count
        step.chunks.append(Chunk(self.tokens[start:end], start, self.pages.copy()))
        for position in self._scored_in(count):
            step.reads.append(self._read(first_row + position - start, self.tokens[position + 1]))
            self._next_score = position + 1
        if count == self.remaining:
            self.tokens.append(~len(step.reads))
            self._draws_left -= 1
            step.reads.append(read := self._read(first_row + count - 1, None))
            read.masked = self._constraint is not None
            if self.request.sampling.penalises:
                read.history, read.prompt_length = self.tokens[: end - 1], self._prompt
        self.computed = end

    def progress(self) -> Prefilling | None:
        """How far launched steps have taken the prompt, until it is reported as prefilled."""
        if self._scores is None or self.finished:
            return None
        return Prefilling(min(self.cached or 0, self._prompt), min(self.computed, self._prompt))

    def mask(self) -> bytes:
        """For its newest draw, once it has received all the earlier ones."""
        if self._constraint and not self.finished and self.known < self._end:
            try:
                if mask := self._constraint.mask():
                    return mask
                self._grammar_end = Finished("stop")
            except EngineError as error:
                self._grammar_end = error
        return b""

    def receive(self, read: Read, token: Token) -> list[Message]:
        """Take the result of its oldest outstanding read."""
        events: list[Message] = []
        if self._scores is not None:
            if read.token is not None:
                self._scores.append(token)
                return events
            events.append(Prefilled(min(self.cached or 0, self._prompt), tuple(self._scores)))
            self._scores = None
        if self._grammar_end:
            self.finished = True
            return [*events, self._grammar_end]
        if self.known < self._end:
            self.tokens[self.known] = token.id
            self.known += 1
            events.append(token)
        if self._stopped() or self.known >= self._end:
            self.finished = True
            events.append(Finished("stop" if self._stopped() else "length"))
        elif self._constraint:
            self._constraint.take(token.id)
        return events

    @property
    def _prompt(self) -> int:
        return len(self.request.prompt)

    def _stopped(self) -> bool:
        return self.known > self._prompt and self.tokens[self.known - 1] in self.request.stop_tokens

    def _scored_in(self, count: int) -> range:
        return range(
            max(self._next_score, self.computed), min(self.computed + count, self._prompt - 1)
        )

    def _read(self, row: int, given: int | None) -> Read:
        request = self.request
        logprobs = request.logprobs if given is None else request.logprobs or 0
        return Read(
            row, request.sampling, given, logprobs=logprobs, keep_logits=request.keep_logits
        )
