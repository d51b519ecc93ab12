"""Downloading the images that a request names, and nothing else."""

import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import quote, urljoin, urlsplit

from rorqual.core.errors import RequestError
from rorqual.images.decoding import check_file_size
from rorqual.images.hosts import Hosts
from rorqual.util.cancellation import checkpoint
from rorqual.util.units import format_size

SECONDS = 20.0
MAX_TOTAL_BYTES = 64 << 20
MAX_REDIRECTS = 3

_PIECE_BYTES = 1 << 16
_SCHEMES = {"http": (HTTPConnection, 80), "https": (HTTPSConnection, 443)}
_HOST = re.compile(r"[a-z0-9_.:-]{1,253}")
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept": "image/png, image/jpeg, image/gif, image/webp", "User-Agent": "rorqual"}


def check_total_size(size: int) -> None:
    if size > MAX_TOTAL_BYTES:
        raise RequestError(f"the images fetched come to over {format_size(MAX_TOTAL_BYTES)}")


class Downloads:
    """Those of one request, which share its time and bytes. No proxy or credential is used."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._seconds = SECONDS
        self._files: dict[str, bytes] = {}

    def get(self, url: str) -> bytes:
        if url not in self._files:
            self._files[url] = self._follow(url)
            check_total_size(sum(map(len, self._files.values())))
        return self._files[url]

    def _follow(self, url: str) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            checkpoint()
            try:
                with self._open(url) as response:
                    location = response.getheader("location")
                    if response.status not in _REDIRECTS or not location:
                        return _read(response)
                url = urljoin(url, location)
            except (OSError, HTTPException, ValueError) as error:
                # What a server said is not for the caller, who may have no access to it.
                reason = getattr(error, "strerror", None) or "the URL or the answer is malformed"
                raise RequestError(f"cannot fetch the image: {reason}") from None
        raise RequestError(f"cannot fetch the image: over {MAX_REDIRECTS} redirects")

    @contextmanager
    def _open(self, url: str) -> Iterator[HTTPResponse]:
        parts = urlsplit(url)
        host = parts.hostname or ""
        if parts.scheme not in _SCHEMES or not _HOST.fullmatch(host) or "@" in parts.netloc:
            raise RequestError("an image's URL must be data:, or http(s):// without a user name")
        kind, usual_port = _SCHEMES[parts.scheme]
        port = usual_port if parts.port is None else parts.port
        if not self._hosts.allow(host, port):
            raise RequestError(
                f"images are not fetched from {parts.netloc}: send the image as base64, "
                "or allow its host with --image-host"
            )
        target = f"{parts.path or '/'}?{parts.query}".removesuffix("?")
        with closing(kind(host, port)) as connection, self._in_time(connection):
            connection.request("GET", quote(target, "%/?:@!$&'()*+,;=[]"), headers=_HEADERS)
            with connection.getresponse() as response:
                yield response

    @contextmanager
    def _in_time(self, connection: HTTPConnection) -> Iterator[None]:
        """Connect. A socket's timeout alone would never end an answer that trickles in."""
        deadline = time.monotonic() + self._seconds
        connection.timeout = self._seconds
        try:
            connection.connect()
            timer = threading.Timer(deadline - time.monotonic(), _hang_up, [connection.sock])
            timer.start()
            try:
                yield
            finally:
                timer.cancel()
        finally:
            self._seconds = deadline - time.monotonic()
            if self._seconds <= 0:
                raise RequestError(f"cannot fetch the image: it took over {SECONDS:g} seconds")


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _read(response: HTTPResponse) -> bytes:
    if response.status != 200:
        raise RequestError(f"cannot fetch the image: its server answered {response.status}")
    check_file_size(response.length or 0)
    file = bytearray()
    while piece := response.read1(_PIECE_BYTES):
        checkpoint()
        file += piece
        check_file_size(len(file))
    if response.length:
        raise RequestError("cannot fetch the image: its server broke off")
    return bytes(file)
