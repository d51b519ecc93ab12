"""Downloads the images that a request names, from the hosts that the operator allows."""

import re
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from rorqual.core.errors import RequestError, StartupError
from rorqual.images.decoding import check_file_size
from rorqual.util.cancellation import checkpoint
from rorqual.util.units import format_size

if TYPE_CHECKING:  # It is imported late, since most servers fetch nothing.
    import httpx2

SECONDS = 20.0
MAX_TOTAL_BYTES = 64 << 20
MAX_REDIRECTS = 3

_USUAL_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"[a-z0-9_.:-]{1,253}")
_ENTRY = re.compile(r"(?:((?:\*\.)?[\w-]+(?:\.[\w-]+)*)|\[([0-9a-f:.]+)\])(?::(\d{1,5}))?", re.A)
_HEADERS = {
    "Accept": "image/png, image/jpeg, image/gif, image/webp",
    "Accept-Encoding": "identity",
    "User-Agent": "rorqual",
}


def check_total_size(size: int) -> None:
    if size > MAX_TOTAL_BYTES:
        raise RequestError(f"the images fetched come to over {format_size(MAX_TOTAL_BYTES)}")


class Hosts:
    """These are the allowed hosts, perhaps with ports. `*.example.com` is any name under it."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self._allowed: set[tuple[str, int]] = set()
        for entry in entries:
            if not (match := _ENTRY.fullmatch(str(entry).strip().lower())):
                raise StartupError(
                    "image-host takes a host such as example.com, *.example.com or "
                    f"10.0.0.5:8080, not {entry!r:.100}"
                )
            name, address, port = match.groups()
            ports = [int(port)] if port else _USUAL_PORTS.values()
            self._allowed |= {(name or address, each) for each in ports}

    def allow(self, host: str, port: int) -> bool:
        wildcards = (f"*{host[at:]}" for at, char in enumerate(host) if char == "." and at)
        return any((name, port) in self._allowed for name in (host, *wildcards))


class Downloads:
    """These are one request's downloads, which share its limits of time and bytes."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._seconds = SECONDS
        self._files: dict[str, bytes] = {}

    def get(self, url: str) -> bytes:
        if url not in self._files:
            self._files[url] = self._follow(url)
            check_total_size(sum(map(len, self._files.values())))
        return self._files[url]

    def _follow(self, location: str) -> bytes:
        import httpx2

        url = httpx2.URL()
        try:
            for _ in range(MAX_REDIRECTS + 1):
                checkpoint()
                with self._open(url := url.join(location)) as response:
                    if not response.has_redirect_location:
                        return _read(response)
                    location = response.headers["location"]
        except httpx2.NetworkError as error:
            raise RequestError(f"cannot fetch the image: {error}") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError):
            # These quote the server, whose words are not for a caller that may have no access.
            message = "cannot fetch the image: the URL or the answer is malformed"
            raise RequestError(message) from None
        raise RequestError(f"cannot fetch the image: over {MAX_REDIRECTS} redirects")

    @contextmanager
    def _open(self, url: "httpx2.URL") -> Iterator["httpx2.Response"]:
        """Send a GET through a bare transport, which has no proxy, cookie or credential."""
        import httpx2

        host = url.raw_host.decode()
        if url.scheme not in _USUAL_PORTS or not _HOST.fullmatch(host) or url.userinfo:
            raise RequestError("an image's URL must be data:, or http(s):// without a user name")
        if not self._hosts.allow(host, _USUAL_PORTS[url.scheme] if url.port is None else url.port):
            raise RequestError(
                f"images are not fetched from {url.netloc.decode()}: send the image as base64, "
                "or allow its host with --image-host"
            )
        # Loading the system's certificates takes time, and plain HTTP has no use for them.
        transport = httpx2.HTTPTransport(verify=url.scheme == "https")
        with transport, self._in_time() as extensions:
            request = httpx2.Request("GET", url, headers=_HEADERS, extensions=extensions)
            with closing(transport.handle_request(request)) as response:
                yield response

    @contextmanager
    def _in_time(self) -> Iterator[dict[str, Any]]:
        """Give the request extensions that end a download when the time is used up.

        The library's timeouts are for each read, and would never end an answer that trickles in.
        """

        def trace(event: str, info: dict[str, Any]) -> None:
            if event == "connection.connect_tcp.complete":
                # A copy, since TLS takes the socket over.
                own = timers.enter_context(info["return_value"].get_extra_info("socket").dup())
                timer = threading.Timer(deadline - time.monotonic(), _hang_up, [own])
                timer.start()
                timers.callback(timer.cancel)

        deadline = time.monotonic() + self._seconds
        try:
            with ExitStack() as timers:
                yield {"timeout": {"connect": self._seconds}, "trace": trace}
        finally:
            self._seconds = deadline - time.monotonic()
            if self._seconds <= 0:
                raise RequestError(f"cannot fetch the image: it took over {SECONDS:g} seconds")


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _read(response: "httpx2.Response") -> bytes:
    import httpx2

    if response.status_code != 200:
        raise RequestError(f"cannot fetch the image: its server answered {response.status_code}")
    check_file_size(int(response.headers.get("content-length", 0)))
    file = bytearray()
    try:
        for piece in response.iter_raw():  # Never unpacked, so a small answer stays small.
            checkpoint()
            file += piece
            check_file_size(len(file))
    except httpx2.RemoteProtocolError:
        raise RequestError("cannot fetch the image: its server broke off") from None
    return bytes(file)
