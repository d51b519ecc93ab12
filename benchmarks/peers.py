"""llama.cpp, its fork and OpenVINO GenAI, measured by their own tools."""

import hashlib
import json
import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from benchmarks.quality import WINDOW, Sample
from benchmarks.tools import BenchmarkError, progress, run, run_fully
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.workloads import Workload

_CONVERT = """
import os, runpy, sys
del sys.argv[0]
source = os.path.dirname(sys.argv[0])
sys.path[:0] = [source, source + "/gguf-py"]
{}
runpy.run_path(sys.argv[0], run_name="__main__")
"""


TURN = 512
TRIAL = 2048  # Tokens of context at which a peer's caches are compared.


class Conversation(NamedTuple):
    """Tokens a second: of a cold prompt, of a turn that follows it, and of a reply there."""

    prefill: float
    turn: float
    decode: float


class LlamaCpp:
    """`folder` holds the programs in build/bin, and the converter in source."""

    name = "llama.cpp"
    bench_options = ("-fa", "1")
    common_options = ("-fa", "1")
    no_warm_up: tuple[str, ...] = ("--no-warmup",)

    def __init__(self, folder: Path, threads: int) -> None:
        self.folder = folder.absolute()
        self.threads = threads
        if not self._tool("bench").exists():
            raise BenchmarkError(f"{self._tool('bench')} is missing: build {self.name} first")

    def version(self) -> str:
        # The copy inside llama-cpp-python knows no commit of its own.
        if archive := next(self.folder.glob("llama_cpp_python-*.tar.gz"), None):
            return "of " + archive.name.removesuffix(".tar.gz")
        output = run_fully(self._tool("batched-bench"), "--version")
        found = re.search(r"version: (.*)", output.stdout + output.stderr)
        return found[1] if found else "of unknown version"

    def convert(
        self,
        checkpoint: Checkpoint,
        kind: str,
        cache: Path,
        options: Sequence[str] = (),
        patch: str = "",
    ) -> Path:
        """The model as a GGUF file, such as Q8_0, made once for each state of its files.

        `patch` is Python that changes the converter's package before it runs.
        """
        files = sorted(checkpoint.folder.iterdir())
        state = repr([(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
        digest = hashlib.sha256((state + patch).encode()).hexdigest()[:12]
        gguf = cache.absolute() / f"{Path(checkpoint.name).name}-{digest}-{kind}.gguf"
        if not gguf.exists():
            progress(f"Converting {checkpoint.name} to {gguf}")
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=gguf.parent) as scratch:
                whole = Path(scratch, "whole.gguf")
                converter = self.folder / "source/convert_hf_to_gguf.py"
                command = (sys.executable, "-c", _CONVERT.format(patch), converter)
                run(*command, checkpoint.folder, "--outfile", whole, *options)
                self.quantise(whole, gguf, kind)
        return gguf

    def quantise(self, whole: Path, out: Path, mix: str, *options: object) -> None:
        draft = out.with_suffix(".draft")
        run(self._tool("quantize"), *options, whole, draft, mix, self.threads)
        draft.rename(out)

    def mixes(self) -> list[str]:
        """All that the quantiser offers, without aliases."""
        usage = subprocess.run([self._tool("quantize"), "--help"], capture_output=True, text=True)
        return re.findall(r"^ +\d+ +or +(\w+) *:(?! alias)", usage.stdout, re.MULTILINE)

    def types_of(self, whole: Path, mix: str) -> dict[str, str]:
        """The type that a mix gives each matrix."""
        output = run_fully(self._tool("quantize"), "--dry-run", whole, mix)
        found = re.findall(r"\] (\S+) .* -> .*\((\w+)\)", output.stdout + output.stderr)
        return {name: kind.upper() for name, kind in found}

    def measure_importance(
        self, gguf: Path, corpus: Path, out: Path, skipped: int, windows: int
    ) -> None:
        options = ("-t", self.threads, "-c", WINDOW, "--chunk", skipped, "--chunks", windows)
        run(self._tool("imatrix"), "-m", gguf, "-f", corpus.absolute(), "-o", out, *options)

    def speed(self, gguf: Path, workload: Workload, kv: str = "f16") -> float:
        """Tokens a second in one run, which the tool warms up itself unless it is long."""
        if workload.streams > 1:
            return self._batched_speed(gguf, workload)
        test = self._decode(workload) if workload.generated else ("-p", workload.prompt, "-n", 0)
        cold = self.no_warm_up if workload.prompt > WINDOW and not workload.generated else ()
        (speed,) = self._bench(gguf, kv, *cold, *test)
        return speed

    def try_caches(self, gguf: Path, workload: Workload) -> tuple[float, str]:
        """The faster of its 16- and 8-bit caches on a shorter context, with its speed there."""
        trial = Workload(TRIAL, min(workload.generated, 32))
        speeds = {"f16": self.speed(gguf, trial)}
        with suppress(BenchmarkError):  # llama.cpp aborts with it on some models.
            speeds["q8_0"] = self.speed(gguf, trial, "q8_0")
        progress(f"{self.name} on {trial}: {speeds}")
        return max((speed, kv) for kv, speed in speeds.items())

    def conversation(self, gguf: Path, context: int, generated: int, kv: str) -> Conversation:
        turn, decode = self._bench(gguf, kv, "-d", context, "-p", TURN, "-n", generated)
        return Conversation(self.speed(gguf, Workload(context), kv), turn, decode)

    def embedding_speed(self, gguf: Path, flash: int, tokens: int, inputs: int) -> float:
        """Tokens a second, for so many inputs one after another."""
        options = ("-m", gguf, "-t", self.threads, "-fa", flash, "-embd", 1, "-o", "json")
        output = run(self._tool("bench"), *options, "-p", tokens, "-n", 0, "-r", inputs)
        (speed,) = re.findall(r'"avg_ts": *([^,\s]+)', output)
        return float(speed)

    def server_command(self, gguf: Path) -> list[object]:
        return [self._tool("server"), "-m", gguf, "-t", self.threads, *self.common_options]

    def mean_kl(self, gguf: Path, sample: Sample) -> float:
        """On the sample's own token ids, and from its reference."""
        with tempfile.NamedTemporaryFile(dir=gguf.parent) as base:
            _write_reference(base, sample)
            output = run(
                self._tool("perplexity"),
                *("-m", gguf, "-t", self.threads, "-c", WINDOW, "-b", WINDOW, *self.common_options),
                *("--override-kv", "tokenizer.ggml.add_bos_token=bool:false"),
                *("--kl-divergence-base", base.name, "--kl-divergence"),
            )
        if not (found := re.search(r"Mean +KLD: +(\S+)", output)):
            raise BenchmarkError(f"llama-perplexity gave no mean KL:\n{output[-2000:]}")
        return float(found[1])

    def perplexity(self, gguf: Path, corpus: Path, windows: int) -> float:
        """With its own tokenizer."""
        output = run_fully(
            self._tool("perplexity"),
            *("-m", gguf, "-t", self.threads, "-c", WINDOW, "-b", WINDOW, *self.common_options),
            *("--override-kv", "tokenizer.ggml.add_bos_token=bool:false"),
            *("-f", corpus.absolute(), "--chunks", windows),
        )
        return float(re.search(r"Final estimate: PPL = (\S+)", output.stdout + output.stderr)[1])

    def _decode(self, workload: Workload) -> tuple[object, ...]:
        return ("-p", 0, "-d", workload.prompt, "-n", workload.generated)

    def _bench(self, gguf: Path, kv: str, *tests: object) -> list[float]:
        """The tokens a second of each of llama-bench's tests, in one run."""
        options = ("-m", gguf, "-t", self.threads, "-r", 1, "-o", "json", *self.bench_options)
        output = run(self._tool("bench"), *options, "-ctk", kv, "-ctv", kv, *tests)
        return [float(speed) for speed in re.findall(r'"avg_ts": *([^,\s]+)', output)]

    def _batched_speed(self, gguf: Path, workload: Workload) -> float:
        # This tool warms up only prompts, so the batch runs twice and the faster run counts.
        output = run_fully(
            self._tool("batched-bench"),
            *("-m", gguf, "-t", self.threads, "-tb", self.threads, *self.common_options),
            *("-npp", workload.prompt, "-ntg", workload.generated),
            *("-npl", f"{workload.streams},{workload.streams}", "-c", 256 * workload.streams),
        )
        lines = (output.stdout + output.stderr).splitlines()
        header, _, *rows = (line.split("|") for line in lines if line.startswith("|"))
        column = [cell.strip() for cell in header].index("S_TG t/s")
        return max(float(row[column]) for row in rows)

    def _tool(self, name: str) -> Path:
        return self.folder / "build/bin" / f"llama-{name}"


class IkLlamaCpp(LlamaCpp):
    name = "ik_llama.cpp"
    bench_options = ("-fa", "1", "-rtr", "1")
    common_options = ("-fa", "1", "-rtr")
    no_warm_up = ("-w", "0")

    def conversation(self, gguf: Path, context: int, generated: int, kv: str) -> Conversation:
        """Its sweep times each stretch of a prompt, and a reply before each."""
        output = run_fully(
            self._tool("sweep-bench"),
            *("-m", gguf, "-t", self.threads, "-tb", self.threads, *self.common_options),
            *("-ctk", kv, "-ctv", kv, "-c", context + TURN, "-ub", TURN, "-n", generated, "-wb"),
            *("--output-format", "jsonl"),
        )
        found = re.findall(r'^\{"n_kv_max".*', output.stdout + output.stderr, re.MULTILINE)
        rows = {row["n_kv"]: row for row in map(json.loads, found)}
        seconds = sum(rows[start]["t_pp"] for start in range(0, context, TURN))
        return Conversation(context / seconds, rows[context]["speed_pp"], rows[context]["speed_tg"])

    def _decode(self, workload: Workload) -> tuple[object, ...]:
        return ("-p", 0, "-n", 0, "-gp", f"{workload.prompt},{workload.generated}")


class OpenVino:
    """`python` belongs to an environment with openvino-genai, and without its telemetry package."""

    name = "OpenVINO"

    def __init__(self, python: Path, threads: int) -> None:
        self.python, self.threads = python.absolute(), threads

    def version(self) -> str:
        return run(self.python, "-c", "import openvino_genai as o; print(o.__version__)").strip()

    @contextmanager
    def running(self, gguf: Path) -> Iterator[Callable[[Workload], float]]:
        """Each of its two attention back ends is the faster on some rows, so both run."""

        def ask(process: subprocess.Popen[str], w: Workload) -> float:
            print(w.prompt, w.generated, w.streams, file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith("speed "):
                    return float(line.split()[1])
            raise BenchmarkError(f"OpenVINO failed on {gguf}")

        command = [self.python, Path(__file__).with_name("openvino_driver.py"), gguf]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with ExitStack() as stack:
            processes = [
                stack.enter_context(subprocess.Popen([*command, str(self.threads), kind], **pipes))
                for kind in ("PA", "SDPA")
            ]
            for process in processes:
                ask(process, Workload(512, 8))  # It compiles kernels at their first use.
            yield lambda workload: max(ask(process, workload) for process in processes)


def _write_reference(file: BinaryIO, sample: Sample) -> None:
    """In llama-perplexity's format: each row is a step, a floor, and 16-bit counts of steps."""
    vocab_size = sample.reference[0].shape[1]
    file.write(struct.pack("=8s3i", b"_logits_", WINDOW, vocab_size, len(sample.windows)))
    file.write(np.array(sample.windows, np.int32).tobytes())
    for window in sample.reference:
        for row in window:
            floor = row.max() - 16  # The tool skips whatever is less likely than exp(-16).
            step = np.float32(16 / 65535)
            counts = np.rint((row - floor) / step).clip(0, 65535).astype(np.uint16)
            file.write(struct.pack("=2f", step, floor) + counts.tobytes())
            file.write(bytes(2 * (vocab_size % 2)))
    file.flush()
