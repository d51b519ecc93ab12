"""`rorqual chat`"""

import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from rorqual.cli.options import ChatOptions, ConfigFile, ModelOptions, StoreFlags
from rorqual.core.errors import RorqualError, StartupError
from rorqual.prompt.parts import Part, Reasoning, Text

Messages = list[dict[str, str]]
Parts = Generator[Part, None, None]


def chat(
    model: str | None = None,
    /,
    *,
    session: ChatOptions = ChatOptions(),  # noqa: B008 (it is frozen)
    options: ModelOptions = ModelOptions(),  # noqa: B008
    storing: StoreFlags = StoreFlags(),  # noqa: B008
    config: ConfigFile = None,
) -> None:
    """Chat in the terminal, with a model or a running server. Each line of input is a turn.

    Parameters
    ----------
    model
        A name on the Hugging Face hub, a folder or a GGUF file.
    """
    settings = {name: getattr(session, name) for name in ("temperature", "max_tokens", "seed")}
    with ExitStack() as stack:
        if session.url and not model:
            secret = session.api_key[0] if session.api_key else None
            answer = partial(
                stream_chat, session.url, secret, model=session.served_model, **settings
            )
        elif model and not session.url:
            from rorqual.llm import LLM

            llm = stack.enter_context(LLM(model, **asdict(options), **asdict(storing)))
            answer = partial(llm.stream_parts, **settings)
        else:
            raise StartupError("chat takes either a MODEL or the --url of a server")
        _converse(answer, [{"role": "system", "content": session.system}] if session.system else [])


def _converse(answer: Callable[[Messages], Parts], opening: Messages) -> None:
    interactive = sys.stdin.isatty()
    history = opening
    for line in _typed_lines() if interactive else _piped_lines():
        if line.strip() == "/new":
            history = opening
        elif line.strip():
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply = _show(answer(asked), interactive)
            except RorqualError as error:
                if not interactive:
                    raise
                print(f"rorqual: {error}", file=sys.stderr)
            else:
                history = [*asked, {"role": "assistant", "content": reply}]


def _show(parts: Parts, interactive: bool) -> str:
    """Print a reply and give its text. Reasoning is shown only at a terminal, and faintly."""
    reply = gap = ""
    # At a terminal, Ctrl-C ends the reply but not the chat.
    with closing(parts), suppress(*([KeyboardInterrupt] if interactive else [])):
        for part in parts:
            if isinstance(part, Text):
                reply += part.text
                print(gap + part.text, end="", flush=True)
                gap = ""
            elif isinstance(part, Reasoning) and interactive:
                print(f"\x1b[2m{part.text}\x1b[0m", end="", flush=True)
                gap = "\n\n"
    print("\n" if interactive else "", flush=True)
    return reply


def _piped_lines() -> Iterator[str]:
    return (line.decode(errors="replace").rstrip("\r\n") for line in sys.stdin.buffer)


def _typed_lines() -> Iterator[str]:
    from rich.console import Console

    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` editing and history)

    Console().print("/new starts over, Ctrl-C stops a reply, Ctrl-D leaves.", style="dim")
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()


def stream_chat(
    url: str, secret: str | None, messages: Sequence[Mapping[str, str]], **settings: Any
) -> Parts:
    from rorqual.tools.client import Client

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
