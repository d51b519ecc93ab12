"""Decides who may call, from a request's path and headers, before any of its body is read."""

import ipaddress
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Protocol

from starlette.datastructures import Headers

from rorqual.core.errors import StartupError
from rorqual.server.auth.key import Key
from rorqual.server.auth.keyring import Keyring
from rorqual.server.errors import HttpError

log = logging.getLogger(__name__)

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::[0-9]{1,5})?")


class Auth(Protocol):
    def admit(self, path: str, headers: Headers) -> Key | None:
        """Give the caller's key, if one is needed. A refusal is an `HttpError`."""

    def describe(self) -> None:
        """Tell the log who may call."""


class KeyAuth:
    """This admits callers with a key. A web page has none, so Host and Origin need no check."""

    def __init__(self, keyring: Keyring) -> None:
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
    """This admits any program, but no web page from elsewhere.

    Such a page shows in Origin, or in Host if it has pointed a domain of its own at this server.
    """

    def __init__(self, names: Iterable[str] = (), *, networked: bool = False) -> None:
        self._names = set()
        self._networked = networked
        for name in names:
            if not (host := _host(name)):
                raise StartupError(f"{name!r} is not a plain host name, such as llm.example.com")
            self._names.add(host)

    def admit(self, path: str, headers: Headers) -> None:
        authority = headers.get("host", "localhost").lower()  # Browsers always send one.
        host = _host(authority)
        if not (self._trusts(host) or (self._networked and _is_no_domain(host))):
            message = "without API keys, this Host is refused; the server's --allow-host admits it"
            raise HttpError(403, "foreign_host", message)
        for origin in headers.getlist("origin"):
            scheme, _, page = origin.lower().partition("://")
            if scheme not in ("http", "https") or not (
                page == authority or self._trusts(_host(page))
            ):
                message = "without API keys, requests from other sites' pages are refused"
                raise HttpError(403, "foreign_origin", message)

    def describe(self) -> None:
        if self._networked:
            log.warning("there are no keys: all who reach the port may call, and share one cache")

    def _trusts(self, host: str) -> bool:
        try:
            return host in self._names or ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host.rpartition(".")[2] == "localhost"


def _offered(headers: Headers) -> Iterator[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    return filter(None, (bearer.strip(), headers.get("x-api-key", "").strip()))


def _host(authority: str) -> str:
    """Strip the port and brackets from an authority. A malformed one gives an empty host."""
    match = _AUTHORITY.fullmatch(authority.strip().lower())
    return (match[1] or match[2]) if match else ""


def _is_no_domain(host: str) -> bool:
    """Say whether no stranger can register the host: it is an address, or a bare name."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return bool(host) and "." not in host
    return True
