"""What stages send each other. Decoding builds only these types."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rorqual.backends.step import Anchor, DraftBlock, Part, Step
from rorqual.core.events import Token


class _Tagged(msgspec.Struct, tag=True, array_like=True):
    pass


class Growth(NamedTuple):
    """The tokens by which a request's history has grown since it was last sent."""

    request: int
    history: int  # Its number.
    tokens: list[int]


class MicroBatch(_Tagged):
    """From each stage to the next, with the values that are live between them."""

    step: Step
    growths: list[Growth]


class Forget(_Tagged):
    """From each stage to the next, behind the last micro-batch of a history that is gone."""

    history: int


class Masks(_Tagged):
    """From the first stage to the last, for the next micro-batch that has masked requests."""

    masks: list[bytes]


class Sampled(_Tagged):
    """From the last stage to the first, for each micro-batch in turn."""

    tokens: list[Token]


# The first stage calls the others' back ends with the next five.


class Export(_Tagged):
    pages: list[int]
    part: Part


class Import(_Tagged):
    pages: list[int]
    sections: list[memoryview]
    part: Part


class LackDrafts(_Tagged):
    pages: list[int]


class Prepare(_Tagged):
    first: int
    end: int


class Draft(_Tagged):
    anchors: list[Anchor]


Task = Export | Import | LackDrafts | Prepare | Draft


class Call(_Tagged):
    number: int
    task: Task


class Answer(_Tagged):
    number: int
    sections: list[memoryview] = []
    blocks: list[DraftBlock] = []


Message = MicroBatch | Forget | Masks | Sampled | Call | Answer


def _plain(value: Any) -> memoryview | list[Any]:
    """Floats, which travel as their bytes, and ranges of token ids."""
    if isinstance(value, np.ndarray):
        return np.ascontiguousarray(value, np.float32).data.cast("B")
    if not isinstance(value, Iterable):
        raise NotImplementedError
    return list(value)


encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode
decode = msgspec.msgpack.Decoder(Message, dec_hook=lambda _, data: np.frombuffer(data, "f4")).decode
