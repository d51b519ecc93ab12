"""A chat with a running server."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

from rorqual.client import Client
from rorqual.errors import RorqualError
from rorqual.prompt.parts import Part, Reasoning, Text


def stream_chat(
    url: str, secret: str | None, messages: Sequence[Mapping[str, str]], **settings: Any
) -> Generator[Part, None, None]:
    if not url.startswith(("http://", "https://")):
        raise RorqualError(f"--url must begin with http:// or https://, unlike {url!r}")
    body = {"messages": messages, **settings}
    with closing(Client(url, secret).stream("chat/completions", body)) as chunks:
        for chunk in chunks:
            match chunk:
                case {"choices": [{"delta": dict(delta)}]}:
                    for kind, field in ((Reasoning, "reasoning_content"), (Text, "content")):
                        if isinstance(text := delta.get(field), str) and text:
                            yield kind(text)
