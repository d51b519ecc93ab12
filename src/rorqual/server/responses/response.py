"""Writes a reply as a response, or as its events."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from rorqual.core.errors import RequestError
from rorqual.frontend.generation import Generation
from rorqual.frontend.pieces import Pieces
from rorqual.frontend.reply import Delta
from rorqual.frontend.text_tokens import TextToken
from rorqual.prompt.parts import Text
from rorqual.server.adapter import ApiAdapter
from rorqual.server.common.encoding import Json, encode, named_event
from rorqual.server.common.logprobs import MAX_LOGPROBS, token_entry
from rorqual.server.errors import Failure
from rorqual.server.responses.output import Output


@dataclass(eq=False, repr=False)
class ResponsesAdapter(ApiAdapter):
    streamed: bool
    prewarm: bool
    fixed: Json  # The response's fields that never change.
    output: Output
    save: Callable[[list[Json], Json], None] | None  # It takes the history's items, and `ending`.
    pieces: Pieces
    generation: Generation

    def __post_init__(self) -> None:
        self._numbers = itertools.count()
        self._response: Json = self.fixed | {
            "status": "in_progress",
            "completed_at": None,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        self._status = "completed"  # Once it ends.
        self._characters = 0  # Of text so far.
        self._logprobs = 0  # So far, with their alternatives.

    def whole(self, replies: Sequence[Delta]) -> Iterator[bytes]:
        self._take(replies)
        yield encode(self._finish())

    def work(self, delta: Delta) -> int:
        """Count the log-probabilities too. The events that end a text repeat all of its own."""
        ends_text = delta.finish or not all(isinstance(part, Text) for part in delta.parts)
        new = sum(1 + len(token.top) for _, token in delta.text_tokens)
        return len(delta.tokens) + new + (self._logprobs if ends_text else 0)

    def opening(self) -> bytes:
        return self._write([_lifecycle("created", self._response)]) + self.heartbeat()

    def events(self, deltas: Sequence[Delta]) -> bytes:
        return self._write(self._take(deltas))

    def heartbeat(self) -> bytes:
        return self._write([_lifecycle("in_progress", self._response)])

    def closing(self, failure: Failure | None) -> bytes:
        if not failure:
            return self._write([_lifecycle(self._status, self._finish())])
        code = "invalid_prompt" if failure.status == 400 else "server_error"
        error = {"code": code, "message": failure.message}
        failed = {"status": "failed", "error": error, "output": self.output.items()}
        return self._write([_lifecycle("failed", self._response | failed)])

    def _take(self, deltas: Sequence[Delta]) -> list[Json]:
        [delta] = deltas
        events: list[Json] = []
        tokens = deque(delta.text_tokens)
        for part in delta.parts:
            self._characters += len(part.text) if isinstance(part, Text) else 0
            events += self.output.add(part, list(self._entries(tokens)))
        if delta.finish == "length" and not self.prewarm:
            self._status = "incomplete"
        if delta.finish:
            events += self.output.close(self._status)
        return events

    def _entries(self, tokens: deque[TextToken]) -> Iterator[msgspec.Raw]:
        """Write those of the tokens that begin in the text so far."""
        while tokens and tokens[0].offset < self._characters:
            token = tokens.popleft().token
            self._logprobs += 1 + len(token.top)
            if self._logprobs > MAX_LOGPROBS:  # A response keeps them all until its end.
                message = f"a response holds at most {MAX_LOGPROBS} log-probabilities"
                raise RequestError(message, "top_logprobs")
            yield token_entry(token, self.pieces)

    def _finish(self) -> Json:
        """Store the response and give it whole, so that the client's next turn cannot miss it."""
        usage, whole = self.generation.usage(), self._status == "completed"
        ending = {
            "status": self._status,
            "completed_at": int(time.time()) if whole else None,
            "incomplete_details": None if whole else {"reason": "max_output_tokens"},
            "output": self.output.items(),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,  # Clients price these higher, and writing is free.
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            },
        }
        if self.save:
            self.save(self.output.history(), ending)
        return self._response | ending

    def _write(self, events: Iterable[Json]) -> bytes:
        return b"".join([named_event(e | {"sequence_number": next(self._numbers)}) for e in events])


def _lifecycle(kind: str, response: Json) -> Json:
    return {"type": f"response.{kind}", "response": response}
