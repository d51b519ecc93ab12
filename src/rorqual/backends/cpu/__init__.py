"""The CPU back end: a recorded model, replayed by the kernels in csrc/ on their own threads."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from blake3 import blake3

from rorqual import host
from rorqual.backends.blocks import BLOCK_TYPES
from rorqual.backends.cpu import _native
from rorqual.backends.cpu.recording import Recording
from rorqual.backends.cpu.weights import load_weights
from rorqual.backends.ops import Model
from rorqual.backends.step import Chunk, Limits, Outcome, Read, Step
from rorqual.errors import StartupError
from rorqual.events import Token
from rorqual.options import EngineOptions
from rorqual.request import Sampling
from rorqual.sizes import format_size

log = logging.getLogger(__name__)

# Raise it with any change to the bits of a logit, a KV page or a packed weight.
KERNEL_VERSION = 1

STEP_TOKENS = 512
STEP_READS = 128
_TRIAL_SECONDS = 0.2
_WORKING_MEMORY = 256 << 20  # Python, activations and logits.


class CpuBackend:
    def __init__(self, model: Model, options: EngineOptions) -> None:
        isa = _choose_isa(options.isa)
        threads = options.threads or host.usable_cores()
        recording, weight_format = record(model, options)
        self._operations = recording.operations
        weight_bytes = sum(packing.size for packing in recording.packings)
        kv_bytes = _kv_bytes(weight_bytes, options.memory)
        weights = load_weights(recording.packings, KERNEL_VERSION, isa, threads)
        try:
            program, digest = recording.build(weights, STEP_TOKENS, STEP_READS)
            self.page_bytes = program.page_bytes
            pages = min(kv_bytes // self.page_bytes, 1 << 24)
            if pages == 0:
                raise StartupError(
                    f"too little memory: the KV cache has {format_size(kv_bytes)}, "
                    f"but one page of it takes {format_size(self.page_bytes)}"
                )
            self._runner: _native.Runner | None = _native.Runner(program, isa, threads, pages)
        except (ValueError, RuntimeError, MemoryError) as error:
            raise StartupError(f"the CPU back end cannot run this model: {error}") from error

        _choose_reading(self._runner)
        self._layers = np.split(self._runner.pages, list(accumulate(program.layer_bytes)), 1)[:-1]
        self.limits = Limits(
            pages=pages,
            page_tokens=_native.PAGE_TOKENS,
            step_tokens=STEP_TOKENS,
            step_reads=STEP_READS,
        )
        numerics = blake3(f"cpu {KERNEL_VERSION} {options.kv}".encode() + digest)
        self.numerics_id = numerics.hexdigest(16)
        self.summary = (
            f"{weight_format} weights ({format_size(weight_bytes)}), "
            f"{isa} kernels on {threads} thread{'s' * (threads > 1)}, "
            f"{options.kv} KV cache (up to {format_size(pages * self.page_bytes)})"
        )

    def launch(self, step: Step) -> "_Launched":
        assert self._runner, "the back end is closed"
        return _Launched(self._runner.launch(step))

    def profile(self, step: Step) -> dict[str, float]:
        """Run a step, and give the seconds of each kind of operation."""
        seconds = dict.fromkeys(self._operations, 0.0)
        for name, spent in zip(self._operations, self.launch(step).step.profile(), strict=True):
            seconds[name] += spent
        return seconds

    def export_pages(self, pages: list[int]) -> list[memoryview]:
        return [layer[pages].reshape(-1).data for layer in self._layers]

    def import_pages(self, pages: list[int], sections: Sequence[memoryview]) -> None:
        for layer, section in zip(self._layers, sections, strict=True):
            layer[pages] = np.frombuffer(section, np.uint8).reshape(len(pages), layer.shape[1])

    def prepare_pages(self, count: int) -> None:
        for layer in self._layers:
            layer[:count, ::4096] = 0

    def close(self) -> None:
        self._runner, self._layers = None, []


@dataclass(frozen=True, slots=True)
class _Launched:
    step: _native.Step

    def allow(self, masks: list[bytes]) -> None:
        self.step.allow(masks)

    def wait(self) -> Outcome:
        results, seconds = self.step.wait()
        return Outcome([Token(*result) for result in results], seconds)


def _choose_isa(wanted: str | None) -> str:
    available = _native.available_isas()
    if wanted and wanted not in available:
        raise StartupError(f"this CPU cannot run isa {wanted}; it has {', '.join(available)}")
    if available == ["portable"]:
        log.warning(
            "this CPU has neither AVX2 nor Arm's dot products: the portable kernels are slow"
        )
    return wanted or available[0]


def _choose_reading(runner: _native.Runner) -> None:
    """Time one token with each way of reading the weights, and keep the quicker."""
    step = Step([Chunk([0], 0, [0])], [Read(0, Sampling(temperature=0))])
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for trial in range(12):
        runner.interleaves = trial % 2 == 1
        seconds[runner.interleaves].append(runner.launch(step).wait()[1])
        if trial >= 2 and sum(map(sum, seconds.values())) > _TRIAL_SECONDS:
            break
    runner.interleaves = min(seconds[True]) < min(seconds[False])


def record(model: Model, options: EngineOptions) -> tuple[Recording, str]:
    """The recording, and the name of its weights' format."""
    kv = _native.KvFormat[options.kv.upper()]
    stored = Recording(model, "stored", kv)
    tensors = [part for packing in stored.packings for part in packing.matrix.parts]
    wanted = options.weights or ("stored" if any(each.final for each in tensors) else "q8")
    types = [name for name, _ in Counter(each.dtype for each in tensors).most_common()]
    if wanted == "stored":
        return stored, f"stored {'/'.join(types)}"
    if quantised := [name for name in types if name in BLOCK_TYPES]:
        raise StartupError(
            f"weights is {wanted}, but this checkpoint is already quantised ({quantised[0]}); "
            "leave the option out, or use an unquantised checkpoint"
        )
    return Recording(model, wanted, kv), wanted


def _kv_bytes(weight_bytes: int, wanted: int | None) -> int:
    available = host.available_memory()
    spare = available - weight_bytes - _WORKING_MEMORY
    if spare < (wanted or 0):
        raise StartupError(
            f"too little memory: {format_size(available)} is available, but the weights take "
            f"{format_size(weight_bytes)}, the server {format_size(_WORKING_MEMORY)}"
            + (f" and the KV cache {format_size(wanted)}" if wanted else "")
        )
    return wanted or spare // 2
