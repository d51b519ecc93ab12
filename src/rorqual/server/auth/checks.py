"""Decides who may call, from a request's path and headers, before any of its body is read."""

import ipaddress
import logging
from collections.abc import Iterable, Iterator
from typing import Protocol

from starlette.datastructures import Headers

from rorqual.core.errors import StartupError
from rorqual.server.auth.key import Key
from rorqual.server.auth.keyring import Keyring
from rorqual.server.auth.origins import Origins, host_of, is_loopback
from rorqual.server.errors import HttpError

log = logging.getLogger(__name__)


class Auth(Protocol):
    origins: Origins  # Of the pages that may read its answers.

    def admit(self, path: str, headers: Headers) -> Key | None:
        """Give the caller's key, if one is needed. A refusal is an `HttpError`."""

    def describe(self) -> None:
        """Tell the log who may call."""


class KeyAuth:
    """This admits callers with a key. A stray page has none, so Host and Origin go unchecked."""

    def __init__(self, keyring: Keyring, origins: Origins | None = None) -> None:
        self.origins = origins or Origins()
        self._keyring = keyring

    def admit(self, path: str, headers: Headers) -> Key | None:
        if path == "/health":
            return None
        if not (secrets := list(_offered(headers))):
            message = "an API key is required: send Authorization: Bearer KEY, or x-api-key: KEY"
            raise HttpError(401, "invalid_api_key", message)
        if not (key := self._keyring.find(secrets)):
            raise HttpError(401, "invalid_api_key", "the API key is not valid")
        return key

    def describe(self) -> None:
        self._keyring.describe()


class KeylessAuth:
    """This admits any program, but no web page from elsewhere unless its origin is allowed.

    Such a page shows in Origin, or in Host if it has pointed a domain of its own at this server.
    """

    def __init__(
        self, names: Iterable[str] = (), *, networked: bool = False, origins: Origins | None = None
    ) -> None:
        self.origins = origins or Origins()
        if self.origins.has_wildcard:
            raise StartupError("allow-origin * needs keys, or any site could use this server")
        self._names = set()
        self._networked = networked
        for name in names:
            if not (host := host_of(name)):
                raise StartupError(f"{name!r} is not a plain host name, such as llm.example.com")
            self._names.add(host)

    def admit(self, path: str, headers: Headers) -> None:
        authority = headers.get("host", "localhost").lower()  # Browsers always send one.
        host = host_of(authority)
        if not (self._trusts(host) or (self._networked and _is_no_domain(host))):
            message = "without API keys, this Host is refused; the server's --allow-host admits it"
            raise HttpError(403, "foreign_host", message)
        for origin in headers.getlist("origin"):
            scheme, _, page = origin.lower().partition("://")
            is_own = scheme in ("http", "https") and (
                page == authority or self._trusts(host_of(page))
            )
            if not (is_own or origin in self.origins):
                message = "this page's origin is refused; the server's --allow-origin admits one"
                raise HttpError(403, "foreign_origin", message)

    def describe(self) -> None:
        if self._networked:
            log.warning("there are no keys: all who reach the port may call, and share one cache")

    def _trusts(self, host: str) -> bool:
        return host in self._names or is_loopback(host)


def _offered(headers: Headers) -> Iterator[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    return filter(None, (bearer.strip(), headers.get("x-api-key", "").strip()))


def _is_no_domain(host: str) -> bool:
    """Say whether no stranger can register the host: it is an address, or a bare name."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return bool(host) and "." not in host
    return True
