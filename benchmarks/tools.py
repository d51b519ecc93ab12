"""Runs other programs."""

import shlex
import subprocess
import sys
import tempfile


class BenchmarkError(Exception):
    """A figure could not be measured, or would not mean what its label says."""


def run(*command: object) -> str:
    """The program's standard output."""
    return run_fully(*command).stdout


def run_fully(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    try:
        with tempfile.TemporaryDirectory() as scratch:  # Some leave logs where they run.
            result = subprocess.run(words, cwd=scratch, capture_output=True, errors="replace")
    except OSError as error:
        raise BenchmarkError(f"cannot run {words[0]}: {error.strerror}") from None
    if result.returncode:
        raise BenchmarkError(f"{shlex.join(words)} failed:\n{result.stderr[-2000:]}")
    return result


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
