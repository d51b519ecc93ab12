"""The first token of a conversation's next turn, after the server has been restarted."""

import mmap
import os
import random
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks.server import TOKEN_IDS, Server, llama_server
from benchmarks.tools import BenchmarkError, progress

HISTORY, TURN = 4096, 32

Start = Callable[[], AbstractContextManager[Server]]


class Restart:
    """Seconds for each step, by name, over several runs."""

    def __init__(self) -> None:
        self.history = random.choices(TOKEN_IDS, k=HISTORY)
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def run_rorqual(self, start: Start, store: Path) -> None:
        """`store` starts empty."""
        with start() as server:
            self._time("cold", lambda: self._ours(server, cached=0))
        files = list(store.glob("records/*/*/*"))
        self.seconds["read"].append(read_time(files))
        with start() as server:
            leave_page_cache(files)
            self._time("restart", lambda: self._ours(server, cached=HISTORY))
            time.sleep(0.5)  # For its write.
            self._time("turn", lambda: self._ours(server, cached=HISTORY))

    def run_llama_cpp(self, command: list[object], folder: Path) -> None:
        """It forgets everything unless the client saves its slot and restores it, as here."""
        slot = {"filename": "slot"}
        command = [*command, "--parallel", 1, "--ctx-size", 2 * HISTORY, "--slot-save-path", folder]

        def restore_and_answer() -> None:
            server.post("/slots/0?action=restore", slot)
            self._theirs(server, cached=HISTORY)

        with llama_server(command) as server:
            self._time("peer cold", lambda: self._theirs(server, cached=0))
            server.post("/slots/0?action=save", slot)
        with llama_server(command) as server:
            leave_page_cache([folder / "slot"])
            self._time("peer restart", restore_and_answer)

    def _time(self, step: str, action: Callable[[], None]) -> None:
        began = time.perf_counter()
        action()
        self.seconds[step].append(time.perf_counter() - began)
        progress(f"{step}: {self.seconds[step][-1]:.3f} s")

    def _next_prompt(self) -> list[int]:
        return self.history + random.choices(TOKEN_IDS, k=TURN)

    def _ours(self, server: Server, cached: int) -> None:
        reply = server.post("/v1/completions", {"prompt": self._next_prompt(), "max_tokens": 1})
        expect_hit(reply["usage"]["prompt_tokens_details"]["cached_tokens"], cached)

    def _theirs(self, server: Server, cached: int) -> None:
        reply = server.post("/completion", {"prompt": self._next_prompt(), "n_predict": 1})
        expect_hit(HISTORY + TURN - reply["timings"]["prompt_n"], cached)


def expect_hit(cached: int, wanted: int) -> None:
    if cached != wanted:
        raise BenchmarkError(f"{cached} tokens were hits, not {wanted}")


def leave_page_cache(files: list[Path]) -> None:
    os.sync()
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_time(files: list[Path]) -> float:
    """Reading the files from the disk on four threads, and doing nothing with them."""
    return min(_read_time(files, flags) for flags in (0, os.O_DIRECT))


def _read_time(files: list[Path], flags: int) -> float:
    def read(paths: list[Path], buffer: mmap.mmap) -> None:
        for path in paths:
            with os.fdopen(os.open(path, os.O_RDONLY | flags), "rb", buffering=0) as file:
                while file.readinto(buffer) == len(buffer):
                    pass

    buffers = [mmap.mmap(-1, 4 << 20, mmap.MAP_PRIVATE) for _ in range(4)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer[:] = bytes(len(buffer))
    leave_page_cache(files)
    with ThreadPoolExecutor(len(buffers)) as readers:
        began = time.perf_counter()
        list(readers.map(read, [files[i :: len(buffers)] for i in range(len(buffers))], buffers))
        return time.perf_counter() - began
