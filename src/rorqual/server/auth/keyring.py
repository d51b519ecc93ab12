"""Finds the key that a secret belongs to."""

import hmac
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from rorqual.core.errors import StartupError
from rorqual.server.auth.key import Key, digest
from rorqual.server.auth.keys_file import KeyFile

log = logging.getLogger(__name__)


class Keyring:
    """A keyring holds the keys given as options, and those in a file as it is at each look-up."""

    def __init__(self, secrets: Iterable[str] = (), path: Path | None = None) -> None:
        self._given = [Key.from_secret(secret) for secret in secrets]
        self._file = None if path is None else KeyFile(path)
        if self._file:
            self._file.read()  # At the start, a bad file is an error.
        self._last_seen: Sequence[Key] | str | None = None  # The file's keys, or its fault.

    def describe(self) -> None:
        """Tell the log who may call."""
        for number, key in enumerate(self._given, 1):
            log.info("api-key %d is tenant %s", number, key.tenant)
        self._filed()

    def find(self, secrets: Iterable[str]) -> Key | None:
        """Give the key of the first secret that has one."""
        # The file comes first, so that it can revoke a secret that is given as an option too.
        keys = [*self._filed(), *self._given]
        for sha256 in map(digest, secrets):
            matches = [key for key in keys if hmac.compare_digest(key.sha256, sha256)]
            if matches and matches[0].revoked is None:
                return matches[0]
        return None

    def _filed(self) -> Sequence[Key]:
        if not self._file:
            return ()
        try:
            keys = self._file.read()
        except StartupError as error:
            # The last good keys are not kept: the edit that broke the file may have revoked one.
            if self._last_seen != str(error):
                log.error("%s; its keys are refused until it is repaired", error)
            self._last_seen = str(error)
            return ()
        if self._last_seen is not keys:
            valid = sum(key.revoked is None for key in keys)
            level = logging.INFO if valid else logging.WARNING
            log.log(level, "keys in %s: %d valid of %d", self._file.path, valid, len(keys))
        self._last_seen = keys
        return keys
