"""Every format of trace is read into these types."""

from collections.abc import Sequence
from typing import NamedTuple

from rorqual.core.errors import RorqualError

MOST_TOKENS = 2**27  # In a prompt or a reply. A larger number is a broken line.


class TraceError(RorqualError):
    pass


class LineError(ValueError):
    def __init__(self, line: int, cause: object) -> None:
        super().__init__(f"line {line}: {cause}")


class TracedRequest(NamedTuple):
    seconds: float  # Since the start of its conversation, if it has one, or else of the trace.
    input_tokens: int
    output_tokens: int
    block_tokens: int
    blocks: Sequence[int]  # Whole ones only. Each id stands for the input up to its end.
    conversation: int | None = None  # Where there is one, ids hold only within it.
    reply_blocks: Sequence[int] = ()  # The further ones that the reply completes, where known.
