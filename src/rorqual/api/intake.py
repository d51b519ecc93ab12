"""Taking in a request's body without letting its size hurt other requests."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from rorqual.api.failures import HttpError
from rorqual.errors import RequestError
from rorqual.sizes import format_size

T = TypeVar("T")

MAX_BODY_BYTES = 16 * 2**20
MAX_BRACKETS = 2**18
MAX_COMMAS = 2**21
STALL_SECONDS = 60.0
_SMALL_BYTES = 2**14  # Tokenising this much takes a few milliseconds.

# Even a small request may wait for the store, but it need not wait behind large ones.
_SMALL_BODIES = ThreadPoolExecutor(16, "rorqual-intake")
# One that may wait for a download holds up only its like.
_WITH_URLS = ThreadPoolExecutor(16, "rorqual-downloads")
_URL = re.compile(rb'url" ?: ?"http')


async def take_in(request: Request, work: Callable[[bytes], T]) -> T:
    """Read the body and do `work` on it, on another thread."""
    body = await _read(request)
    _check_values(body)
    try:
        return await asyncio.get_running_loop().run_in_executor(_threads(body), work, body)
    except RecursionError:
        raise RequestError("the request body is nested too deeply") from None


def _threads(body: bytes) -> ThreadPoolExecutor | None:
    if _URL.search(body):
        return _WITH_URLS
    return _SMALL_BODIES if len(body) <= _SMALL_BYTES else None


async def _read(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        # A client that stops in mid-body would otherwise hold up a shutdown for ever.
        async with asyncio.timeout(STALL_SECONDS) as deadline:
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body))
                deadline.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
    except TimeoutError:
        message = f"no more of the request body came for {STALL_SECONDS:g} seconds"
        raise HttpError(408, "request_timeout", message) from None
    return bytes(body)


def _check_values(body: bytes) -> None:
    """Parsing holds the GIL, and millions of tiny values would hold it for seconds."""
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS or body.count(b",") > MAX_COMMAS:
        message = (
            "the request body holds too many values: "
            f"the limits are {MAX_BRACKETS} opening brackets and {MAX_COMMAS} commas"
        )
        raise HttpError(413, "request_too_large", message)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"the request body is larger than the limit of {format_size(MAX_BODY_BYTES)}"
        raise HttpError(413, "request_too_large", message)
