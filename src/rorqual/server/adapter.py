"""What the transport needs of a wire format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from rorqual.frontend.generation import Generation
from rorqual.frontend.reply import Delta
from rorqual.server.errors import Failure


class ApiAdapter(ABC):
    """One parsed call, and the bytes of its answer. It touches no socket."""

    generation: Generation
    streamed: bool

    @abstractmethod
    def whole(self, replies: Sequence[Delta]) -> Iterator[bytes]:
        """The JSON body of an answer that is not streamed, in pieces that end between values."""

    def work(self, delta: Delta) -> int:
        """About how many tokens and log-probabilities must be written for it."""
        return len(delta.tokens)

    def opening(self) -> bytes:
        """The events that go out with a stream's headers."""
        return b""

    @abstractmethod
    def events(self, deltas: Sequence[Delta]) -> bytes:
        """The server-sent events for what is new."""

    @abstractmethod
    def heartbeat(self) -> bytes:
        """Sent while a stream has nothing else to say."""

    @abstractmethod
    def closing(self, failure: Failure | None) -> bytes:
        """The events that end a stream."""
