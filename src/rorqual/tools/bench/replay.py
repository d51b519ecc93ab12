"""Replays a trace against a server, with made-up prompts that share what its blocks share."""

import secrets
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from blake3 import blake3

from rorqual.core.errors import RorqualError
from rorqual.tools.client import Client, RefusedError
from rorqual.tools.plan.measures import Served
from rorqual.tools.traces.timeline import Arrival, Timeline

_ORDINARY = range(100, 30_000)  # Tokens of any real vocabulary.
_BYTES = range(100, 256)
_LONGEST_SLEEP = 3600


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[object] | None = None
    usage: _Usage | None = None


@dataclass(frozen=True, slots=True)
class ServerSupport:
    """This says what a server accepts."""

    model: str
    ids: range
    ignores_eos: bool

    def body(self, prompt: list[int], tokens: int) -> dict[str, Any]:
        # A greedy reply to noise soon repeats itself, which would flatter any drafter.
        body = {"model": self.model, "prompt": prompt, "max_tokens": tokens, "temperature": 1}
        extras = {"ignore_eos": True} if self.ignores_eos else {}
        return body | extras | {"stream_options": {"include_usage": True}}


def probe_server(client: Client, model: str | None) -> ServerSupport:
    match model or client.get("models"):
        case str(name) | {"data": [{"id": str(name)}, *_]}:
            pass
        case _:
            raise RorqualError(f"{client.url} lists no model; give one with --served-model")
    refusals = []
    for ids, ignores_eos in ((_ORDINARY, True), (_BYTES, True), (_ORDINARY, False)):
        support = ServerSupport(name, ids, ignores_eos)
        try:
            list(client.stream("completions", support.body([ids[-1]], 1)))
            return support
        except RefusedError as error:
            if error.status not in (400, 422):
                raise
            refusals.append(error)
    raise refusals[0]


@dataclass(slots=True)
class Replayed:
    served: list[Served] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    most_late: float = 0  # Seconds by which this process fell behind the trace.

    @property
    def causes(self) -> dict[str, int]:
        return dict(Counter(self.failures).most_common(5))


def replay(timeline: Timeline, client: Client, support: ServerSupport) -> Replayed:
    """Send each request at its time.

    Only a conversation's turn waits for a reply. No run shares a prefix with an earlier one.
    """
    result, key, threads = Replayed(), secrets.token_bytes(32), list[threading.Thread]()
    last_turns: dict[int, threading.Thread] = {}
    began = time.monotonic()

    def send(arrival: Arrival, number: int, before: threading.Thread | None) -> None:
        if before:
            before.join()
        prompt = _prompt(arrival, number, timeline.block_tokens, support.ids, key)
        try:
            served = _ask(client, support.body(prompt, arrival.output_tokens), began)
            result.served.append(served)
        except RorqualError as error:
            result.failures.append(str(error))

    for number, arrival in enumerate(timeline.arrivals):
        while (early := began + arrival.seconds - time.monotonic()) > 0:
            time.sleep(min(early, _LONGEST_SLEEP))
        result.most_late = max(result.most_late, -early)
        before = last_turns.get(arrival.space) if timeline.conversational else None
        thread = threading.Thread(target=send, args=(arrival, number, before), daemon=True)
        last_turns[arrival.space] = thread
        thread.start()
        threads = [*filter(threading.Thread.is_alive, threads), thread]
    for thread in threads:
        thread.join()
    return result


def _prompt(arrival: Arrival, number: int, block: int, ids: range, key: bytes) -> list[int]:
    def noise(name: str, tokens: int) -> bytes:
        return blake3(name.encode(), key=key).digest(4 * tokens)

    shared = arrival.blocks[: arrival.input_tokens // block]
    parts = [noise(f"{arrival.space} {each}", block) for each in shared]
    parts.append(noise(str(number), arrival.input_tokens - len(shared) * block))
    tokens: list[int] = (np.frombuffer(b"".join(parts), np.uint32) % len(ids) + ids.start).tolist()
    return tokens


def _ask(client: Client, body: dict[str, Any], began: float) -> Served:
    sent, moments, usage = time.monotonic() - began, [], _Usage()
    for data in client.stream("completions", body):
        try:
            chunk = msgspec.convert(data, _Chunk)
        except msgspec.ValidationError as error:
            raise RorqualError(f"{client.url} sent no completion: {error}") from None
        usage = chunk.usage or usage
        if chunk.choices:
            moments.append(time.monotonic() - began)
    if not moments:
        raise RorqualError(f"{client.url} sent no token")
    cached = (usage.prompt_tokens_details or _Details()).cached_tokens
    output = usage.completion_tokens or len(moments)
    return Served(sent, len(body["prompt"]), output, cached, moments[0], moments[-1])
