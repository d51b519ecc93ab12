"""Encryption of records with AES-256-GCM."""

from collections.abc import Sequence
from pathlib import Path

from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from rorqual.store.tiers.tier import Bytes
from rorqual.util.secret_files import read_secret


class Cipher:
    def __init__(self, key_file: Path) -> None:
        secret = read_secret(key_file, "store key")
        self.naming_key = blake3(secret, derive_key_context="rorqual store 1 names").digest()
        self._key = blake3(secret, derive_key_context="rorqual store 1 records").digest()

    def seal(self, salt: bytes, identity: bytes, sections: Sequence[Bytes]) -> list[Bytes]:
        aes = self._for_record(salt)
        return [aes.encrypt(_nonce(i), part, identity) for i, part in enumerate(sections)]

    def open(
        self, salt: bytes, identity: bytes, sections: Sequence[Bytes], first: int = 0
    ) -> list[Bytes] | None:
        """Decrypt a record's sections from `first` on, or give None if they are not authentic."""
        aes = self._for_record(salt)
        try:
            return [aes.decrypt(_nonce(i), s, identity) for i, s in enumerate(sections, first)]
        except InvalidTag:
            return None

    def _for_record(self, salt: bytes) -> AESGCM:
        """Derive a record's own key, so that nonces can simply count its sections."""
        return AESGCM(blake3(salt, key=self._key).digest())


def _nonce(section: int) -> bytes:
    return section.to_bytes(12, "little")
