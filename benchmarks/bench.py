"""What every part is given: the settings of the run, and ways to start the engines."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from benchmarks.peers import LlamaCpp, OpenVino
from benchmarks.server import Server, serve
from rorqual.core.options import Isa
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.workloads import Workload
from rorqual.util.host import cache_folder

MB = 10**6
WARM_UP = Workload(prompt=256, generated=8)
GGUF_KINDS = {"q8": "Q8_0", "q4": "Q4_0"}  # What the peers run, beside each of our formats.


@dataclass(kw_only=True)
class Bench:
    peers: list[LlamaCpp]
    openvino: OpenVino | None
    embedders: Path | None  # A Python that has sentence-transformers and ONNX Runtime.
    weights: list[str]
    workloads: list[str] | None
    pairs: int
    threads: int
    isa: Isa | None
    corpus: Path
    windows: int

    def serve(
        self, checkpoint: Checkpoint, store: Path | str, weights: str = "q8"
    ) -> AbstractContextManager[Server]:
        options = [*self.options(weights), "--store", str(store)]
        return serve(checkpoint.name, options, cache_folder())

    def options(self, weights: str = "q8") -> list[str]:
        isa = ["--isa", self.isa] if self.isa else []
        return ["--weights", weights, "--threads", str(self.threads), "--draft", "off", *isa]

    def gguf(self, checkpoint: Checkpoint, kind: str = "Q8_0") -> Path:
        """All peers run the file that llama.cpp makes."""
        return self.peers[0].convert(checkpoint, kind, cache_folder() / "benchmarks")


@contextmanager
def temporary_cache() -> Iterator[Path]:
    """An empty cache for engines in this process, so that it holds only what they pack."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, RORQUAL_CACHE=folder):
        yield Path(folder)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """On the disk that a store is on by default. The system's temporary folder may be in memory."""
    (parent := cache_folder() / "benchmarks").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


def packed_bytes(cache: Path) -> int:
    return sum(file.stat().st_size for file in (cache / "weights").iterdir())
