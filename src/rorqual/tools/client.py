"""A client for an OpenAI-compatible server, on the standard library alone."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from rorqual.core.errors import RorqualError
from rorqual.server.auth.key import checked


class RefusedError(RorqualError):
    def __init__(self, url: str, error: HTTPError) -> None:
        super().__init__(f"{url} answered {error.code}: {_printable(_reason(error))}")
        self.status = error.code


@dataclass(frozen=True, slots=True)
class Client:
    url: str  # With or without /v1.
    secret: str | None = None
    patience: float | None = None  # Seconds of silence.

    def get(self, path: str) -> Any:
        with self._call(path, None) as response:
            return json.load(response)

    def stream(self, path: str, body: dict[str, Any]) -> Generator[Any, None, None]:
        """The reply's chunks."""
        with self._call(path, json.dumps(body | {"stream": True}).encode()) as response:
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                    return
                match json.loads(data):
                    case {"error": {"message": message}}:
                        raise RorqualError(_printable(str(message)))
                    case chunk:
                        yield chunk
        raise RorqualError(f"{self.url} ended its reply early")

    @contextmanager
    def _call(self, path: str, body: bytes | None) -> Iterator[HTTPResponse]:
        endpoint = f"{self.url.rstrip('/').removesuffix('/v1')}/v1/{path}"
        try:
            request = Request(endpoint, body, {"content-type": "application/json"})
            if self.secret is not None:  # A redirection might lead to another host.
                request.add_unredirected_header("authorization", f"Bearer {checked(self.secret)}")
            with urlopen(request, timeout=self.patience) as response:
                yield response
        except HTTPError as error:
            raise RefusedError(self.url, error) from None
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            raise RorqualError(f"cannot talk to {self.url}: {cause}") from None


def _reason(error: HTTPError) -> str:
    with error:
        try:
            return str(json.load(error)["error"]["message"])
        except (ValueError, LookupError, TypeError, OSError, HTTPException):
            return error.reason


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)
