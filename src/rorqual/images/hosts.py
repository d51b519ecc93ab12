"""Checks the hosts from which the operator lets images be fetched."""

import re
from collections.abc import Iterable

from rorqual.core.errors import StartupError

_ENTRY = re.compile(r"(?:((?:\*\.)?[\w-]+(?:\.[\w-]+)*)|\[([0-9a-f:.]+)\])(?::(\d{1,5}))?", re.A)
_USUAL_PORTS = (80, 443)


class Hosts:
    """These are names and addresses, perhaps with ports. `*.example.com` is any name under it."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self._allowed: set[tuple[str, int]] = set()
        for entry in entries:
            if not (match := _ENTRY.fullmatch(str(entry).strip().lower())):
                raise StartupError(
                    "image-host takes a host such as example.com, *.example.com or "
                    f"10.0.0.5:8080, not {entry!r:.100}"
                )
            name, address, port = match.groups()
            self._allowed |= {(name or address, p) for p in ([int(port)] if port else _USUAL_PORTS)}

    def allow(self, host: str, port: int) -> bool:
        wildcards = (f"*{host[at:]}" for at, char in enumerate(host) if char == "." and at)
        return any((name, port) in self._allowed for name in (host, *wildcards))
