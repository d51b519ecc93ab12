"""Opens the listening socket and its TLS before the model loads, so that mistakes show at once."""

import ipaddress
import os
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

from rorqual.core.errors import StartupError

BACKLOG = 4096


@dataclass(frozen=True, slots=True)
class Listener:
    socket: socket.socket
    tls: ssl.SSLContext | None
    url: str

    @classmethod
    def open(
        cls,
        host: str,
        port: int,
        tls_cert: Path | None = None,
        tls_key: Path | None = None,
        *,
        loopback_only: bool = True,
    ) -> "Listener":
        if not 0 <= port <= 65535:
            raise StartupError(f"port must be between 0 and 65535, not {port}")
        if tls_key and not tls_cert:
            raise StartupError("--tls-key needs --tls-cert")
        tls = _load_tls(tls_cert, tls_key) if tls_cert else None
        listening = _listen(host, port, loopback_only)
        name = f"[{host}]" if ":" in host else host
        scheme = "https" if tls else "http"
        return cls(listening, tls, f"{scheme}://{name}:{listening.getsockname()[1]}")


def _listen(host: str, port: int, loopback_only: bool) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise StartupError(f"cannot listen on {host!r}: no such host") from None
    family, *_, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
    if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
        raise StartupError(
            f"other machines can reach {host}, so give --api-key or --keys; "
            "or --allow-anonymous to let anyone in"
        )
    try:
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise StartupError(f"cannot listen on {host} port {port}: {reason}") from None


def _load_tls(cert: Path, key: Path | None) -> ssl.SSLContext:
    files = f"{cert} and {key}" if key else str(cert)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password="")  # Or OpenSSL would ask at the terminal.
    except ssl.SSLError:
        raise StartupError(
            f"cannot use {files} for TLS: expected a PEM certificate and its unencrypted key"
        ) from None
    except OSError as error:
        raise StartupError(f"cannot use {files} for TLS: {error.strerror}") from None
    return context
