"""Says which web pages may call, by the origin that a browser sends for them."""

import ipaddress
import re
from collections.abc import Iterable

from rorqual.core.errors import StartupError

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::[0-9]{1,5})?")
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class Origins:
    """These are the allowed origins: those on loopback, and those that are named.

    `null` is never one, since any site can send it from a sandboxed frame.
    """

    def __init__(self, named: Iterable[str] = ()) -> None:
        self._named = {origin if origin == "*" else _as_sent(origin) for origin in named}
        self.has_wildcard = "*" in self._named

    def __contains__(self, origin: str) -> bool:
        scheme, _, authority = origin.lower().partition("://")
        if not (host := host_of(authority)):
            return False
        is_local = scheme in _DEFAULT_PORTS and is_loopback(host)
        return is_local or self.has_wildcard or origin.lower() in self._named


def host_of(authority: str) -> str:
    """Strip the port and brackets from an authority. A malformed one gives an empty host."""
    match = _AUTHORITY.fullmatch(authority.strip().lower())
    return (match[1] or match[2]) if match else ""


def is_loopback(host: str) -> bool:
    """Say whether a host is this machine by its spelling, whatever DNS says of it."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rpartition(".")[2] == "localhost"


def _as_sent(origin: str) -> str:
    """Spell an origin as a browser does."""
    scheme, _, authority = origin.strip().lower().removesuffix("/").partition("://")
    if not (_SCHEME.fullmatch(scheme) and host_of(authority)):
        raise StartupError(
            "allow-origin takes a scheme, a host and perhaps a port, such as "
            f"https://app.example.com, not {origin!r}"
        )
    return f"{scheme}://{authority.removesuffix(_DEFAULT_PORTS.get(scheme, ''))}"
