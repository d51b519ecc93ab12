"""Writes `--trace-log`: a line for each prompt, with its time, lengths and ids for its blocks."""

import logging
import os
import queue
import secrets
import threading
import time
from array import array
from collections.abc import Sequence
from pathlib import Path

import msgspec
from blake3 import blake3

from rorqual.core.errors import StartupError
from rorqual.core.request import Request
from rorqual.server.context import RequestContext
from rorqual.tools.traces.json_lines import TraceLine

log = logging.getLogger(__name__)

BLOCK_TOKENS = 64
_BACKLOG = 1024  # Prompts that wait for the disk.
_CLOSING_SECONDS = 10

# Its arrival and its model, one reply, and the count of all output.
_Entry = tuple[float, str, Request, Sequence[int], int]


class TraceLog:
    """This observer logs each request.

    The ids' key is never written, so nobody can test a guess at a prompt against them.
    """

    def __init__(self, path: Path) -> None:
        try:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            self._file = os.open(path.expanduser(), flags, 0o600)
        except OSError as error:
            raise StartupError(f"cannot write the trace log {path}: {error.strerror}") from None
        self._key = secrets.token_bytes(32)
        self._entries: queue.SimpleQueue[_Entry | None] = queue.SimpleQueue()
        self._complaints: set[str] = set()
        self._thread = threading.Thread(target=self._run, name="rorqual-trace", daemon=True)
        self._thread.start()

    def begins(self, context: RequestContext) -> None:
        pass

    def ends(self, context: RequestContext) -> None:
        arrived = time.time() - (time.monotonic() - context.arrived_at)
        for replies in context.generation.by_prompt if context.generation else ():
            if self._entries.qsize() >= _BACKLOG:
                self._complain("the disk is too slow")
            elif replies[0].cached_tokens is not None:  # The prompt was computed.
                output = sum(reply.output_tokens for reply in replies)
                first = replies[0]
                self._entries.put((arrived, context.model, first.request, first.token_ids, output))

    def close(self) -> None:
        self._entries.put(None)
        self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        while entry := self._entries.get():
            try:
                self._append(msgspec.json.encode(self._line(*entry)) + b"\n")
            except OSError as error:
                self._complain(str(error.strerror))
        os.close(self._file)

    def _append(self, line: bytes) -> None:
        if (written := os.write(self._file, line)) < len(line):  # Half a line would spoil the file.
            os.ftruncate(self._file, os.fstat(self._file).st_size - written)
            self._complain("the disk is full")

    def _line(
        self, arrived: float, model: str, request: Request, reply: Sequence[int], output: int
    ) -> TraceLine:
        # A reply's last token is sampled, but never computed.
        tokens = array("Q", [*request.prompt, *reply[:-1]])
        for image in request.images:
            for position in image.positions:
                tokens[position] = int.from_bytes(image.digest[:8], "little")
        chain, ids = blake3(msgspec.json.encode((model, request.scope)), key=self._key), []
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            chain.update(tokens[end - BLOCK_TOKENS : end].tobytes())
            ids.append(int.from_bytes(chain.digest(7), "little") >> 3)  # Exact in any JSON reader.
        length = len(request.prompt)
        asked, answered = ids[: length // BLOCK_TOKENS], tuple(ids[length // BLOCK_TOKENS :])
        return TraceLine(round(arrived * 1000), length, output, asked, BLOCK_TOKENS, answered)

    def _complain(self, cause: str) -> None:
        if cause not in self._complaints:
            self._complaints.add(cause)
            log.error("the trace log is losing requests: %s", cause)
