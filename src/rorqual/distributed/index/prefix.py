"""The keys under which a request's prefixes are indexed."""

from array import array
from collections.abc import Sequence

import msgspec
from blake3 import blake3

from rorqual.core.request import Request
from rorqual.store.keys import KEY_BYTES, tenant_id

BLOCK = 32
_LANDMARK = 8 * BLOCK  # Prefixes are noted at these multiples, and where a request ends.
_TAIL = 128 * BLOCK  # An earlier request's end is sought this far back.

Key = tuple[int, bytes]  # A length in tokens, and the tenant's id followed by a digest.


def tenant_of(key: bytes) -> bytes:
    return key[:KEY_BYTES]


class Prefixes:
    """One request's keys. With the fleet's secret in them, they confirm no guess at a prompt."""

    def __init__(self, request: Request, numerics_id: str, secret: bytes) -> None:
        self._start = blake3(msgspec.msgpack.encode((numerics_id, request.scope)), key=secret)
        self._tenant = tenant_id(request.scope.tenant)
        self._tokens = array("I", request.prompt)
        for image in request.images:
            words = array("I", blake3(image.digest).digest())
            for number, position in enumerate(image.positions):
                self._tokens[position] = words[number % len(words)]
        self._prompt = len(self._tokens)

    def continue_with(self, output: Sequence[int]) -> None:
        self._tokens.extend(output[len(self._tokens) - self._prompt :])

    def sought(self) -> list[Key]:
        """Give the keys to look up, longest first. They omit the last token, which is computed."""
        end = (len(self._tokens) - 1) // BLOCK * BLOCK
        tail = range(end, max(end - _TAIL, 0), -BLOCK)
        return self._keys({*_landmarks(0, end), *tail})[::-1]

    def noted(self, start: int, end: int) -> list[Key]:
        """Give the keys to note for a worker that has gone from `start` tokens to `end`."""
        end = min(end, len(self._tokens)) // BLOCK * BLOCK
        return self._keys({*_landmarks(start, end), end} - {0})

    def _keys(self, lengths: set[int]) -> list[Key]:
        hasher, done, keys = self._start.copy(), 0, []
        for length in sorted(lengths):
            hasher.update(self._tokens[done:length].tobytes())
            keys.append((done := length, self._tenant + hasher.digest(16)))
        return keys


def _landmarks(start: int, end: int) -> list[int]:
    early = range(BLOCK, min(_LANDMARK, end), BLOCK)
    return [at for at in (*early, *range(_LANDMARK, end + 1, _LANDMARK)) if at >= start]
