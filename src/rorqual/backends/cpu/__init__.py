"""The CPU back end: a traced model, lowered to the kernels in csrc/ and run on their threads."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from blake3 import blake3

from rorqual.backends.cpu import _native, program, startup
from rorqual.backends.cpu.cache import Cache, log_bytes, slice_bytes
from rorqual.backends.cpu.drafting import Drafting
from rorqual.backends.cpu.encoder import CpuEncoderRunner
from rorqual.backends.cpu.lowering import Lowering
from rorqual.backends.cpu.packing import Packing
from rorqual.backends.cpu.penalties import Tallies
from rorqual.backends.cpu.shard import CpuShard
from rorqual.backends.cpu.stage import CpuStage
from rorqual.backends.cpu.threads import Threads, shared_threads
from rorqual.backends.cpu.weights import Weights, load_weights
from rorqual.backends.expert_parallel.member import Member
from rorqual.backends.integrity import MappedFile, check_downloads
from rorqual.backends.layout import Layout
from rorqual.backends.ops import Attention, Drafter, Model, Network
from rorqual.backends.pipeline.cuts import segments_of
from rorqual.backends.pipeline.stage import Stage
from rorqual.backends.step import (
    Anchor,
    Chunk,
    DraftBlock,
    Part,
    PartInfo,
    Step,
    StepOutput,
)
from rorqual.backends.tracer import (
    find,
    prune,
    source_files,
    states_of,
    trace,
    trace_drafter,
)
from rorqual.core.events import Token
from rorqual.core.options import EngineOptions, WeightFormat
from rorqual.util import host
from rorqual.util.units import format_size

# Raise it with any change to the bits of a logit, a KV page or a packed weight, or to a digest.
KERNEL_VERSION = 5

STEP_TOKENS = 512
STEP_READS = 128


class CpuDevice:
    """The kernels' threads, and the weights that are loaded for them. Alone, it runs encoders."""

    step_tokens = 2 * STEP_TOKENS
    # Integers would double the error of a text's vector, to save 3% of the time.
    _encoder_kv = _native.KvFormat.F16

    def __init__(self, options: EngineOptions, shares_threads: bool = True) -> None:
        self._options = options
        self._mapped: list[MappedFile] = []
        self._isa = startup.choose_isa(options.isa)
        self._threads = threads = options.threads or host.usable_cores()
        with startup.refusing_bad_shapes():
            self._pool = (shared_threads if shares_threads else Threads.start)(self._isa, threads)
        self.summary = f"{self._isa} kernels on {threads} {'threads' if threads > 1 else 'thread'}"

    def load_encoder(
        self,
        network: Network,
        rows: int,
        *,
        causal: bool = False,
        weights: WeightFormat | None = None,
    ) -> CpuEncoderRunner:
        graph, outputs = trace(network.forward)
        graph = prune(graph, outputs)
        weights = startup.choose_weights(graph, weights or self._options.weights)
        whole = all(each.head_dim % _native.BLOCK == 0 for each in find(Attention, graph))
        kv = self._encoder_kv if weights == "q8" and whole and not causal else _native.KvFormat.F16
        lowering = Lowering(weights, kv, 0)
        lowering.lower(graph)
        lowering.emit(outputs)
        packed = self._load(lowering.packings)
        with startup.refusing_bad_shapes():
            machine, check = self._pool.machine, self._check_files
            runner = CpuEncoderRunner(
                lowering, packed, machine, rows, causal, KERNEL_VERSION, check
            )
        check_downloads(source_files(graph), runner.numerics_id)
        return runner

    def close(self) -> None:
        vars(self).pop("_pool", None)
        self._mapped = []

    def _load(self, packings: Sequence[Packing], *, fit: bool = True) -> Weights:
        weights = load_weights(packings, KERNEL_VERSION, self._isa, self._threads, fit=fit)
        if weights.file:
            self._mapped.append(weights.file)
        return weights

    def _check_files(self) -> None:
        """Nothing leaves the back end once a file that it reads in place has changed."""
        for file in self._mapped:
            file.check()


class CpuBackend(CpuDevice):
    _encoder_kv = _native.KvFormat.K16V8  # Its encoders are image towers, with thousands of rows.

    def __init__(
        self,
        model: Model,
        options: EngineOptions,
        drafter: Drafter | None = None,
        member: Member | None = None,
        stage: Stage | None = None,
    ) -> None:
        # Ranks wait for each other within a step, so none may queue behind another.
        super().__init__(options, shares_threads=not (member or stage))
        graph, outputs = trace(model.forward)
        target, states = startup.lower(graph, model.vocab_size, options), states_of(graph)
        target.sample(outputs.logits)
        graphs = drafter and trace_drafter(drafter, graph, outputs.layers)
        drafting = Drafting(drafter, graphs, target) if drafter and graphs else None
        with startup.refusing_bad_shapes():
            context = drafting.states if drafting else []
            sizes = partial(slice_bytes, kv=target.kv)
            layout = Layout(states, context, sizes, options.replay, log_bytes)
        packings = target.packings + (drafting.packings if drafting else [])
        weight_bytes = sum(packing.size for packing in packings)
        self._member, shard = member, member and CpuShard(member, target.nodes)
        if shard:
            kv_bytes, fit = shard.share_memory(weight_bytes, options.memory, startup.WORKING_MEMORY)
        elif stage:
            fit = False  # It reads its own weights when it knows which those are.
        else:
            kv_bytes, fit = startup.share_memory(weight_bytes, options.memory)
        weights = self._load(target.packings, fit=fit)
        kv = target.kv.name.lower()
        numerics = f"cpu {KERNEL_VERSION} {kv}".encode()
        exact = _name(numerics + program.digest(target.nodes, weights.digest))
        self.numerics_id = layout.numerics_id(exact)
        check_downloads(source_files(graph), exact)
        self._mapped += find(MappedFile, graph)

        nodes, arrays, drafter_id = target.nodes, weights.arrays, None
        if shard:
            nodes = shard.spread(nodes, weights, self.numerics_id, STEP_TOKENS)
        with startup.refusing_bad_shapes():
            machine, held, block = self._pool.machine, layout, drafting.block if drafting else 0
            if drafting:
                own = self._load(drafting.packings, fit=fit)
                arrays, drafter_id = arrays | own.arrays, _name(drafting.digest(own))
                check_downloads(source_files(drafting.packings), drafter_id)
            if stage:
                share = CpuStage(stage, target, outputs.logits, layout)
                reads, replay = graphs.context if graphs else [], bool(layout.replayed)
                segments = segments_of(graph, outputs, reads, replay)
                span = share.choose_span(segments, arrays, machine, drafting)
                lowered, drafting = share.lower(span), None
                if drafter and graphs and span.is_last:
                    drafting = Drafting(drafter, graphs, lowered)
                nodes = lowered.nodes
                for packing in set(weights.arrays).difference(lowered.packings):
                    weights.let_go_of(packing)  # It may have been timed.
                held = layout.only(states_of(span.nodes) + (context if drafting else []))
                kv_bytes, fit = share.share_memory(held, options.memory)
            cache = Cache(held, layout.count_blocks(kv_bytes))
            if drafting:
                nodes = nodes + drafting.context
                drafting.start(arrays, cache, machine)
            shape = (STEP_TOKENS, STEP_READS, model.vocab_size)
            built = program.build(nodes, arrays, cache.slices, *shape, bool(layout.replayed))
            runner = _native.Runner(
                built, machine, cache.pages, cache.window_pages, cache.recurrent
            )
        self._open: _Open | None = _Open(machine, cache, runner, drafting)
        self._operations = [program.label(node) for node in nodes]
        self._reaches = program.reaches(nodes, held.parts["kv"])
        if shard:
            shard.start(runner)
        if fit and weight_bytes > self._pool.tuned_for:  # It must not time the disk.
            self._pool.tuned_for = weight_bytes
            # Ranks step together, so none may wait for another's answer.
            setting = None if member else (exact, self._isa, self._threads)
            startup.choose_reading(machine, self.launch, setting)

        self.block_bytes: Mapping[Part, int] = layout.block_bytes
        self.parts: Mapping[Part, PartInfo] = layout.name_parts(exact, drafter_id)
        self.limits = layout.limits(kv_bytes, STEP_TOKENS, STEP_READS, block)
        if not (member or stage):  # Those step together with other processes.
            self.limits = replace(self.limits, swept_layers=len(layout.parts["kv"]))
        self.summary = (
            f"{startup.name_weights(target)} weights ({format_size(weight_bytes)}), "
            f"{self.summary}, " + layout.summary(kv_bytes, kv)
        )

    def launch(self, step: Step) -> "_Launched":
        start = partial(self._opened.tallies.launch, self._opened.runner, step)
        guard = self._member.peers.failing_together if self._member else nullcontext
        with guard():
            self._check_files()  # One that has shrunk would crash the kernels.
        launched = self._member.lockstep.launch(start) if self._member else start()
        return _Launched(launched, guard, self._check_files)

    def profile(self, step: Step) -> dict[str, float]:
        """Run a step, and give the seconds of each kind of operation."""
        seconds = dict.fromkeys(self._operations, 0.0)
        for name, spent in zip(self._operations, self.launch(step).step.profile(), strict=True):
            seconds[name] += spent
        return seconds

    def draft(self, anchors: Sequence[Anchor]) -> list[DraftBlock]:
        assert self._opened.drafting, "there is no drafter"
        return self._opened.drafting.run(anchors)

    def export_pages(self, pages: list[int], part: Part = "kv") -> list[memoryview]:
        self._check_files()
        return self._opened.cache.read(pages, part)

    def import_pages(
        self, pages: list[int], sections: Sequence[memoryview], part: Part = "kv"
    ) -> None:
        self._opened.cache.write(pages, sections, part)

    def import_layers(self, pages: list[int], first: int, sections: Sequence[memoryview]) -> None:
        self._opened.cache.write_layers(pages, first, sections)

    def begin_sweep(self, chunk: Chunk) -> None:
        self._opened.runner.begin_sweep(Step([chunk]))

    def sweep(self, layers: int | None = None) -> None:
        self._check_files()
        end = len(self._operations) if layers is None else self._reaches[layers]
        self._opened.runner.sweep(end)
        self._check_files()

    def lack_drafts(self, pages: list[int]) -> None:
        self._opened.cache.clear_drafts(pages)

    def prepare_pages(self, first: int, end: int) -> None:
        self._opened.cache.prepare(first, end, self._threads)

    def close(self) -> None:
        if self._member:
            self._member.close()
        self._open = None
        super().close()

    @property
    def _opened(self) -> "_Open":
        assert self._open, "the back end is closed"
        return self._open


@dataclass(frozen=True, slots=True)
class _Open:
    """The threads and memory, which go together."""

    machine: _native.Machine
    cache: Cache
    runner: _native.Runner
    drafting: Drafting | None
    tallies: Tallies = field(default_factory=Tallies)


@dataclass(frozen=True, slots=True)
class _Launched:
    step: _native.Step
    guard: Callable[[], AbstractContextManager[None]]
    check_files: Callable[[], None]

    def allow(self, masks: list[bytes]) -> None:
        self.step.allow(masks)

    def wait(self) -> StepOutput:
        with self.guard():
            results, seconds = self.step.wait()
            self.check_files()
        if sent := [np.frombuffer(each, np.float32) for each in self.step.emitted()]:
            return StepOutput([], seconds, sent)
        return StepOutput([Token(*result) for result in results], seconds)


def _name(content: bytes) -> str:
    return blake3(content).hexdigest(16)
