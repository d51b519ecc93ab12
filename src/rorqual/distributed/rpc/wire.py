"""Typed messages between processes. Decoding builds only the types that it was told of."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, get_args

import msgspec

from rorqual.core.errors import (
    ContextOverflowError,
    EngineError,
    ErasedError,
    OverloadedError,
    RequestError,
    RorqualError,
    StartupError,
    UnsupportedError,
)

T = TypeVar("T")

_ERRORS = (
    *(ContextOverflowError, UnsupportedError, ErasedError, RequestError),
    *(OverloadedError, StartupError, EngineError),
)


class MalformedError(Exception):
    """The bytes are no message of the expected types."""


@dataclass(frozen=True, slots=True)
class Fault:
    """An error on its way to another process."""

    kind: str
    message: str
    details: dict[str, str | int | None]

    @classmethod
    def of(cls, error: RorqualError) -> Self:
        kind = next((each for each in _ERRORS if isinstance(error, each)), EngineError)
        message = str(error).encode(errors="replace").decode()
        return cls(kind.__name__, message, vars(error) if type(error) is kind else {})

    def error(self) -> RorqualError:
        kind = next((each for each in _ERRORS if each.__name__ == self.kind), EngineError)
        error = kind.__new__(kind, self.message)  # Constructors would word the message again.
        known = ("field", "tokens", "limit", "retry_after")
        vars(error).update({name: self.details.get(name) for name in known})
        return error


class Wire(Generic[T]):
    """MessagePack for a union of dataclasses, such as `Event | Fault`.

    Types and fields go by name, and unknown fields are skipped, so releases can talk to each other.
    """

    def __init__(self, union: object) -> None:
        kinds = get_args(union) or (union,)
        self._decoders = {k.__name__: msgspec.msgpack.Decoder(k, dec_hook=_as_path) for k in kinds}
        self._encoder = msgspec.msgpack.Encoder(enc_hook=_plain)
        self._envelope = msgspec.msgpack.Decoder(tuple[str, msgspec.Raw])

    def encode(self, message: T) -> bytes:
        return self._encoder.encode((type(message).__name__, message))

    def decode(self, data: bytes | memoryview) -> T:
        try:
            name, body = self._envelope.decode(data)
            message: T = self._decoders[name].decode(body)
        except (msgspec.DecodeError, UnicodeError, RecursionError, KeyError, RorqualError) as error:
            raise MalformedError(f"{type(error).__name__}: {error!s:.200}") from None
        return message


def _as_path(kind: type, value: Any) -> Path:
    if kind is not Path:
        raise NotImplementedError
    return Path(value)


def _plain(value: Any) -> str | list[Any]:
    """Paths, and ranges and arrays of token ids."""
    if isinstance(value, Path):
        return str(value)
    if not isinstance(value, Iterable):
        raise NotImplementedError
    return list(value)
