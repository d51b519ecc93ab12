"""What the transport needs of a wire format."""

from collections.abc import Sequence
from typing import Protocol

from rorqual.api.failures import Failure
from rorqual.prompt.generation import Generation
from rorqual.prompt.reply import Delta


class Exchange(Protocol):
    """One parsed call, and the bytes of its answer. It touches no socket."""

    generation: Generation
    streamed: bool
    heartbeat: bytes  # Sent while a stream has nothing else to say.

    def whole(self, replies: Sequence[Delta]) -> bytes:
        """The JSON body of an answer that is not streamed."""

    def events(self, deltas: Sequence[Delta]) -> bytes:
        """The server-sent events for what is new."""

    def closing(self, failure: Failure | None) -> bytes:
        """The events that end a stream."""
