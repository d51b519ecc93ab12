"""Encryption of records with AES-256-GCM."""

from collections.abc import Sequence
from pathlib import Path

from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from rorqual.errors import StartupError

Bytes = bytes | memoryview

_SHORTEST_SECRET = 32
_LONGEST_SECRET = 4096


class Cipher:
    def __init__(self, secret: bytes) -> None:
        self.naming_key = blake3(secret, derive_key_context="rorqual store 1 names").digest()
        self._key = blake3(secret, derive_key_context="rorqual store 1 records").digest()

    @classmethod
    def from_file(cls, path: Path) -> "Cipher":
        try:
            with path.expanduser().open("rb") as file:
                secret = file.read(_LONGEST_SECRET)
        except OSError as error:
            raise StartupError(f"cannot read the store key {path}: {error.strerror}") from None
        # An editor may add a byte-order mark or a line ending to a key that is text.
        text = secret.removeprefix(b"\xef\xbb\xbf").strip()
        secret = text if text.isascii() else secret
        if len(secret) < _SHORTEST_SECRET:
            raise StartupError(
                f"the store key {path} has {len(secret)} bytes, but needs {_SHORTEST_SECRET} or "
                "more; make one with: openssl rand -hex 32"
            )
        return cls(secret)

    def seal(self, salt: bytes, identity: bytes, sections: Sequence[Bytes]) -> list[Bytes]:
        aes = self._for_record(salt)
        return [aes.encrypt(_nonce(i), part, identity) for i, part in enumerate(sections)]

    def open(self, salt: bytes, identity: bytes, sections: Sequence[Bytes]) -> list[Bytes] | None:
        aes = self._for_record(salt)
        try:
            return [aes.decrypt(_nonce(i), part, identity) for i, part in enumerate(sections)]
        except InvalidTag:
            return None

    def _for_record(self, salt: bytes) -> AESGCM:
        """Each record has its own key, so nonces can simply count its sections."""
        return AESGCM(blake3(salt, key=self._key).digest())


def _nonce(section: int) -> bytes:
    return section.to_bytes(12, "little")
