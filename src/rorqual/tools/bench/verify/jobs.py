"""Runs checks so that one that fails, crashes or hangs takes no other with it."""

import math
import multiprocessing
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

_ENDING_SECONDS = 10


@dataclass(frozen=True)
class Finding:
    name: str
    passed: bool | None  # None for a measurement, or for what is not promised.
    detail: str = ""
    figures: dict[str, Any] = field(default_factory=dict)

    @property
    def line(self) -> str:
        verdict = {True: "ok", False: "FAILED", None: ""}[self.passed]
        return f"{verdict:7}{self.name}{self.detail and ': '}{self.detail}"


@dataclass(frozen=True)
class Job:
    name: str
    checks: Callable[[], Iterable[Finding]]  # It can be pickled.
    only_measures: bool = False

    def unfinished(self) -> Finding:
        """Say that the time ran out. A check that was not made has not passed."""
        detail = "the time ran out; a second run finds the kernels compiled, and gets further"
        return Finding(self.name, None if self.only_measures else False, detail)

    def findings(self) -> Iterator[Finding]:
        try:
            yield from self.checks()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
            yield Finding(self.name, False, cause, {"traceback": traceback.format_exc()})


@dataclass(frozen=True)
class TimeLimits:
    patience: float = math.inf  # The seconds for which a job may give no result.
    deadline: float = math.inf  # For all jobs, by `time.monotonic`.

    @property
    def left(self) -> float:
        return self.deadline - time.monotonic()

    def awaits(self, pipe: Connection) -> bool:
        """Wait for a job's next result, and say whether it came in time."""
        seconds = min(self.patience, self.left)
        return seconds > 0 and pipe.poll(seconds if seconds < math.inf else None)


def run_apart(
    jobs: Sequence[Job], processes: int, report: Callable[[Finding], object], limits: TimeLimits
) -> None:
    """Run jobs in other processes. After an error one is replaced, as its GPU may be lost."""
    context, waiting = multiprocessing.get_context("forkserver"), deque(jobs)
    context.set_forkserver_preload([f"{__package__}.verdict"])

    def supervise() -> None:
        while waiting and limits.left > 0:
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            try:
                while _relay(waiting.popleft(), ours, report, limits):
                    pass
            except IndexError:
                pass
            finally:
                process.terminate()  # It then ends any server that it has started.
                process.join(_ENDING_SECONDS)
                process.kill()
                process.join()

    with ThreadPoolExecutor(processes) as threads:
        try:
            for supervisor in [threads.submit(supervise) for _ in range(processes)]:
                supervisor.result()
            for job in waiting:
                report(job.unfinished())
        finally:  # After Ctrl-C, no further job starts.
            waiting.clear()


def _relay(
    job: Job, pipe: Connection, report: Callable[[Finding], object], limits: TimeLimits
) -> bool:
    """Have a process run a job, and say whether it raised nothing."""
    is_sound = True
    try:
        pipe.send(job)
        while limits.awaits(pipe):
            if (finding := pipe.recv()) is None:
                return is_sound
            is_sound &= "traceback" not in finding.figures
            report(finding)
        silent = Finding(job.name, False, f"it gave no result for {limits.patience} s")
        report(silent if limits.left > 0 else job.unfinished())
    except (EOFError, ConnectionError):
        report(Finding(job.name, False, "its process crashed"))
    return False


def _work(pipe: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(1))
    while True:
        for finding in pipe.recv().findings():
            pipe.send(finding)
        pipe.send(None)
