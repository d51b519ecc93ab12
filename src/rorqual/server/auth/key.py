"""Describes an API key. The secret itself is never kept."""

import hashlib
import re
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from rorqual.core.errors import StartupError
from rorqual.util.units import parse_duration

# Shorter than our secrets, so that one pasted in a name's place is refused, not stored and logged.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,39}")
_SECRET = re.compile(r"[!-~]+")


@dataclass(frozen=True, slots=True, kw_only=True)
class Key:
    name: str
    tenant: str  # Keys of one tenant share a cache.
    sha256: str  # A quick hash will do: only random 256-bit secrets are written down.
    retention: str | None = None  # Such as 12h. None: the server's.
    concurrency: int | None = None  # Most requests at once. None: the server's.
    created: str | None = None
    revoked: str | None = None
    models: tuple[str, ...] | None = None  # The only ones that it may use. None: all.

    def __post_init__(self) -> None:
        for field in ("name", "tenant"):
            if not _NAME.fullmatch(getattr(self, field)):
                raise StartupError(
                    f"a key's {field} must be 1 to 40 ASCII letters, digits and . _ @ -, "
                    "and begin with a letter or digit"
                )
        if not re.fullmatch(r"[0-9a-f]{64}", self.sha256):
            raise StartupError(f"the sha256 of {self.name} must be 64 lower-case hex digits")
        if self.concurrency is not None and self.concurrency < 1:
            raise StartupError(f"a key's concurrency must be 1 or more, not {self.concurrency}")
        if self.models is not None and not (self.models and all(map(is_model_name, self.models))):
            raise StartupError(f"the models of {self.name} must be one or more names")
        self.retention_seconds()

    @classmethod
    def generate(cls, name: str, tenant: str, **limits: Any) -> tuple[Self, str]:
        """Make a new key, and give its secret too."""
        secret = f"rq_{secrets.token_hex(32)}"
        return cls(name=name, tenant=tenant, sha256=digest(secret), created=now(), **limits), secret

    @classmethod
    def from_secret(cls, secret: str) -> Self:
        """Describe a key given as an option. It is a tenant, of the same name everywhere."""
        # People choose weak secrets, and the name is logged: so each guess is made costly.
        tag = hashlib.scrypt(
            checked(secret).encode(), salt=b"rorqual tenant 1", n=2**14, r=8, p=1, dklen=12
        )
        name = f"key-{tag.hex()}"
        return cls(name=name, tenant=name, sha256=digest(secret))

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models

    def retention_seconds(self) -> float | None:
        return None if self.retention is None else parse_duration("retention", self.retention)


def is_model_name(name: str) -> bool:
    return bool(name) and name == name.strip() and name.isprintable()


def checked(secret: str) -> str:
    """Refuse a secret that no header could carry."""
    if not _SECRET.fullmatch(secret):
        raise StartupError("an api-key must be printable ASCII without spaces, and not empty")
    return secret


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
