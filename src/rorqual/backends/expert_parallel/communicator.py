"""What connects the ranks: shared memory on one host, or torch.distributed anywhere."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Boxes = list[list[Bytes]]  # For each leg (dispatch and combine), one for each rank.


@dataclass(frozen=True)
class ExchangeBuffers:
    """Memory through which ranks swap rows in mid-step. A rank's own outbox is its own inbox."""

    outboxes: Boxes
    inboxes: Boxes
    # Given the leg, the bytes in each outbox and those due in each inbox (none if that is not
    # known), it fills the inboxes. All ranks call it together.
    carry: Callable[[int, list[int], list[int]], None] | None = None
    # Without it, an inbox is another rank's outbox, which is ready when a byte comes over these.
    sockets: Sequence[int] = ()


class Communicator(Protocol):
    """Carries messages and rows between ranks.

    Calls raise `OSError` or `RuntimeError` once a rank is gone.
    """

    def send(self, rank: int, message: bytes) -> None:
        """Send a message to a rank. For each rank, one thread at a time may call it."""

    def receive(self, rank: int) -> bytes:
        """Wait for a rank's next message, however long. One thread may call it for each rank."""

    def buffers(self, sizes: Sequence[int]) -> ExchangeBuffers:
        """Make boxes of so many bytes for each leg. All ranks call it together, once."""

    def sever(self) -> None:
        """End every wait, here and on the other ranks."""

    def close(self) -> None:
        """Free its resources, once nothing uses it."""
