"""An API is two things: a function that parses its requests, and an adapter that writes answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rorqual.frontend.generation import Generation
from rorqual.frontend.pipeline import Pipeline, Prompt
from rorqual.frontend.reply import Delta
from rorqual.frontend.settings import Settings
from rorqual.server.errors import Failure
from rorqual.server.parsing import JsonBody


class ParsedRequest(NamedTuple):
    """This is a request's body in the terms that all APIs share."""

    prompts: Sequence[Prompt]
    settings: Settings
    make_adapter: Callable[[Generation], "ApiAdapter"]


RequestParser = Callable[[Pipeline, str, JsonBody], ParsedRequest]  # Takes an id and the body.


class ApiAdapter(ABC):
    """An adapter writes one generation as the bytes of its API's answer. It touches no socket."""

    generation: Generation
    streamed: bool

    @abstractmethod
    def whole(self, replies: Sequence[Delta]) -> Iterator[bytes]:
        """Give the JSON body of an unstreamed answer, in pieces that end between values."""

    def work(self, delta: Delta) -> int:
        """Estimate how many tokens and log-probabilities must be written for a delta."""
        return len(delta.tokens)

    def opening(self) -> bytes:
        """Give the events that go out with a stream's headers."""
        return b""

    @abstractmethod
    def events(self, deltas: Sequence[Delta]) -> bytes:
        """Give the server-sent events for what is new."""

    @abstractmethod
    def heartbeat(self) -> bytes:
        """Give what is sent while a stream has nothing else to say."""

    @abstractmethod
    def closing(self, failure: Failure | None) -> bytes:
        """Give the events that end a stream."""
