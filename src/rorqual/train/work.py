"""The folder of results so far, from which an interrupted run carries on."""

import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from rorqual.core.errors import StartupError

CONFIG, WEIGHTS, WORK = "config.json", "model.safetensors", "work"  # In the folder of a result.

_OURS = re.compile(r"[a-z]+-[0-9a-f]{32}(\.partial)?")


@dataclass(frozen=True, slots=True)
class WorkFolder:
    """Holds results, each named by a digest of its inputs. A file is whole or absent.

    So a run with other prompts or options reuses what still holds, and overwrites nothing.
    """

    folder: Path
    target: str  # What tells the model from any other.

    def path(self, kind: str, *inputs: object) -> Path:
        return self.folder / f"{kind}-{digest(self.target, *inputs)}"

    def remove(self) -> None:
        """Remove only our own files, since the folder may have been there before."""
        for path in self.folder.iterdir():
            if _OURS.fullmatch(path.name):
                path.unlink()
        with suppress(OSError):
            self.folder.rmdir()


def digest(*values: object) -> str:
    return blake3(repr(values).encode()).hexdigest(16)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # It will hold what the prompts say.
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise StartupError(f"cannot make the folder {folder}: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another run is training in {folder.parent}") from None
        yield
    finally:
        os.close(descriptor)


def refuse_to_overwrite(out: Path, option: str = "--out", others: Iterable[str] = ()) -> None:
    # The config is written last, so weights without one may be those of an interrupted run.
    taken = [CONFIG] if (out / WORK).is_dir() else [CONFIG, WEIGHTS]
    if found := [name for name in (*taken, *others) if (out / name).exists()]:
        raise StartupError(f"{out} already holds {found[0]}; remove it, or give another {option}")


def write_whole(path: Path, data: bytes, *, private: bool = False) -> None:
    with writing_whole(path, private=private) as file:
        file.write(data)


@contextmanager
def writing_whole(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Give a file that takes its name only once it is whole."""
    partial, mode = path.with_name(f"{path.name}.partial"), 0o600 if private else 0o666
    try:
        partial.unlink(missing_ok=True)  # Or it would keep its mode.
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # PyTorch's writer raises an error of its own while it handles the system's.
        if not isinstance(
            cause := error if isinstance(error, OSError) else error.__context__, OSError
        ):
            raise
        raise StartupError(
            f"cannot write {path}: {cause.strerror}; the same command carries on from here"
        ) from None
