"""Reads the secrets that operators keep in files."""

from pathlib import Path

from rorqual.core.errors import StartupError

_SHORTEST = 32
_LONGEST = 4096  # So that a device such as /dev/urandom is not read for ever.


def read_secret(path: Path, name: str) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            secret = file.read(_LONGEST)
    except OSError as error:
        raise StartupError(f"cannot read the {name} {path}: {error.strerror}") from None
    # An editor may add a byte-order mark or a line ending to a secret that is text.
    text = secret.removeprefix(b"\xef\xbb\xbf").strip()
    secret = text if text.isascii() else secret
    if len(secret) < _SHORTEST:
        raise StartupError(
            f"the {name} {path} has {len(secret)} bytes, but needs {_SHORTEST} or "
            "more; make one with: openssl rand -hex 32"
        )
    return secret
