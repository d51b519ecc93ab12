"""A streaming client for a running server, on the standard library alone."""

import json
from collections.abc import Generator, Mapping, Sequence
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from rorqual.access.key import checked
from rorqual.errors import RorqualError
from rorqual.prompt.parts import Part, Reasoning, Text


def stream_chat(
    url: str, secret: str | None, messages: Sequence[Mapping[str, str]], **settings: Any
) -> Generator[Part, None, None]:
    if not url.startswith(("http://", "https://")):
        raise RorqualError(f"--url must begin with http:// or https://, unlike {url!r}")
    endpoint = url.rstrip("/").removesuffix("/v1") + "/v1/chat/completions"
    body = json.dumps({"messages": messages, "stream": True, **settings}).encode()
    try:
        request = Request(endpoint, body, {"content-type": "application/json"})
        if secret is not None:  # A redirection might lead to another host.
            request.add_unredirected_header("authorization", f"Bearer {checked(secret)}")
        with urlopen(request) as response:
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                    return
                match json.loads(data):
                    case {"error": {"message": message}}:
                        raise RorqualError(message)
                    case {"choices": [{"delta": dict(delta)}]}:
                        for kind, field in ((Reasoning, "reasoning_content"), (Text, "content")):
                            if isinstance(text := delta.get(field), str) and text:
                                yield kind(text)
    except HTTPError as error:
        raise RorqualError(f"{url} answered {error.code}: {_reason(error)}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise RorqualError(f"cannot talk to {url}: {getattr(error, 'reason', error)}") from None
    raise RorqualError(f"{url} ended its reply early")


def _reason(error: HTTPError) -> str:
    with error:
        try:
            return str(json.load(error)["error"]["message"])
        except (ValueError, LookupError, TypeError, OSError, HTTPException):
            return error.reason
