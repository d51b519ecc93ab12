"""A client for any OpenAI-compatible server, which `rorqual chat` and `rorqual bench` use."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2

from rorqual.core.errors import RorqualError
from rorqual.server.auth.key import checked


class RefusedError(RorqualError):
    """The server answered with an error status."""

    def __init__(self, url: str, response: httpx2.Response) -> None:
        super().__init__(f"{url} answered {response.status_code}: {_printable(_reason(response))}")
        self.status = response.status_code


@dataclass(frozen=True)
class Client:
    """A client talks to one server. Threads may share it."""

    url: str  # With or without /v1.
    secret: str | None = field(default=None, repr=False)
    timeout: float | None = None  # Seconds of silence.

    def get(self, path: str) -> Any:
        with self._request("GET", path) as response:
            response.read()
            return response.json()

    def stream(self, path: str, body: dict[str, Any]) -> Generator[Any, None, None]:
        """Post a body, and yield the chunks of the streamed answer."""
        with self._request("POST", path, json.dumps(body | {"stream": True})) as response:
            response.headers["content-type"] = "text/event-stream"  # Not every server says so.
            for event in filter(lambda each: each.data, httpx2.EventSource(response)):
                if event.data.strip() == "[DONE]":
                    return
                match event.json():
                    case {"error": {"message": message}}:
                        raise RorqualError(_printable(str(message)))
                    case chunk:
                        yield chunk
        raise RorqualError(f"{self.url} ended its reply early")

    @cached_property
    def _http(self) -> httpx2.Client:
        url = urlsplit(self.url)
        # Left to itself, the library would obey ALL_PROXY too, and fail if that names SOCKS.
        proxy = None if proxy_bypass(url.netloc) else getproxies().get(url.scheme)
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        key = {} if self.secret is None else {"authorization": f"Bearer {checked(self.secret)}"}
        return httpx2.Client(
            transport=httpx2.HTTPTransport(proxy=proxy, limits=limits),
            headers={"content-type": "application/json", **key},
            timeout=self.timeout,
            follow_redirects=True,  # The library drops the key if one leads to another host.
        )

    @contextmanager
    def _request(self, method: str, path: str, body: str = "") -> Iterator[httpx2.Response]:
        endpoint = f"{self.url.rstrip('/').removesuffix('/v1')}/v1/{path}"
        try:
            with self._http.stream(method, endpoint, content=body) as response:
                if not response.is_success:
                    raise RefusedError(self.url, response)
                yield response
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            raise RorqualError(f"cannot talk to {self.url}: {error}") from None


def _reason(response: httpx2.Response) -> str:
    try:
        response.read()
        return str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError, httpx2.HTTPError):
        return response.reason_phrase


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)
