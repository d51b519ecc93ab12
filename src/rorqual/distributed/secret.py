"""The one secret that a fleet's processes share, and the keys that come from it."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from blake3 import blake3

from rorqual.core.errors import StartupError
from rorqual.util.host import state_folder
from rorqual.util.secret_files import read_secret


class Secret:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self._secret = read_secret(self.path, "fleet secret")
        self.check = self.key("check")[:8].hex()

    def key(self, purpose: str) -> bytes:
        return blake3(self._secret, derive_key_context=f"rorqual fleet 1 {purpose}").digest()


def users_secret() -> Path:
    """Give the user's own secret file, which is made on first use."""
    path = state_folder() / "fleet-secret"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:  # Only its owner may read.
            print(secrets.token_hex(32), file=file, flush=True)
            with contextlib.suppress(FileExistsError):
                os.link(file.name, path)
    except OSError as error:
        raise StartupError(f"cannot make {path}: {error.strerror}; give --fleet-secret") from None
    return path
