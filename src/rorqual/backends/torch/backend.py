"""The PyTorch back end: a traced model, run by Triton kernels or by plain PyTorch."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from blake3 import blake3

from rorqual.backends.expert_parallel.member import Member
from rorqual.backends.integrity import MappedFile, check_downloads
from rorqual.backends.layout import PAGE_TOKENS, Layout
from rorqual.backends.ops import Drafter, Matrix, Model, Network
from rorqual.backends.pipeline.stage import Stage
from rorqual.backends.step import Anchor, Chunk, DraftBlock, LogitsRequest, Part, PartInfo, Step
from rorqual.backends.torch import memory
from rorqual.backends.torch.cache import Cache, log_bytes, slice_bytes
from rorqual.backends.torch.device import Device, open_device
from rorqual.backends.torch.drafting import Drafting
from rorqual.backends.torch.encoder import TorchEncoderRunner
from rorqual.backends.torch.executor import Program
from rorqual.backends.torch.graphs import shapes_for
from rorqual.backends.torch.kv_copier import KvCopier
from rorqual.backends.torch.penalties import Penalties
from rorqual.backends.torch.runner import Runner
from rorqual.backends.torch.shard import TorchShard
from rorqual.backends.torch.stage import TorchStage
from rorqual.backends.torch.steps import Launched
from rorqual.backends.torch.weights import Weights
from rorqual.backends.tracer import find, source_files, states_of, trace, trace_drafter
from rorqual.core.options import EngineOptions, WeightFormat
from rorqual.core.request import Sampling
from rorqual.util import host
from rorqual.util.units import format_size

log = logging.getLogger(__name__)

# Raise it with any change to the bits of a logit or a KV page, or to a digest.
KERNEL_VERSION = 7

_HOST_STEP, _DEVICE_STEP = (512, 128), (2048, 256)  # Tokens and reads.
_HOST_ENCODER_TOKENS, _DEVICE_ENCODER_TOKENS = 1024, 8192


class TorchDevice:
    """A device with its threads, and the facts that name its bits. Alone, it runs encoders."""

    def __init__(self, options: EngineOptions, device: Device | None = None, rank: int = 0) -> None:
        self.device = device = device or open_device(options.device, rank)
        if device.is_host:
            torch.set_num_threads(options.threads or host.usable_cores())
        self._numerics = f"torch {KERNEL_VERSION} {device.identity}"
        self.step_tokens = _HOST_ENCODER_TOKENS if device.is_host else _DEVICE_ENCODER_TOKENS
        self.summary = device.summary

    def load_encoder(
        self,
        network: Network,
        rows: int,
        *,
        causal: bool = False,
        weights: WeightFormat | None = None,
    ) -> TorchEncoderRunner:
        """Load an encoder. Its weights stay as stored, like all others here."""
        with memory.starting(self.device):
            return TorchEncoderRunner(network, self.device, rows, causal, self._numerics)

    def close(self) -> None:
        self.device.release()


class TorchBackend(TorchDevice):
    def __init__(
        self,
        model: Model,
        options: EngineOptions,
        drafter: Drafter | None = None,
        member: Member | None = None,
        device: Device | None = None,
        stage: Stage | None = None,
    ) -> None:
        super().__init__(options, device, group.rank.index if (group := member or stage) else 0)
        device, self._member, self._vocab_size = self.device, member, model.vocab_size
        tokens, reads = _HOST_STEP if device.is_host else _DEVICE_STEP

        graph, outputs = trace(model.forward)
        drafting = None
        if drafter:
            drafting = Drafting(drafter, trace_drafter(drafter, graph, outputs.layers))
        context, drafter_states = (drafting.context, drafting.states) if drafting else ([], [])
        kv = options.kv_format()
        sizes = partial(slice_bytes, kv=kv)
        layout = Layout(states_of(graph), drafter_states, sizes, options.replay, log_bytes)
        used, block = (graph, drafting and drafting.used), drafting.block if drafting else 0
        nodes, results, held, share = graph, [outputs.logits], layout, None

        with memory.starting(device):
            if stage:
                share = TorchStage(stage, device, layout, kv, model.vocab_size)
                nodes = share.choose_nodes(graph, outputs, drafting)
                if not stage.is_last:
                    results, drafting, context = [], None, []
                held = layout.only(states_of(nodes + context))
            program = Program(nodes + context, results, bool(layout.replayed))
            weights, own = Weights(device), (nodes, drafting and drafting.used)
            shard = TorchShard(member, program, device, weights) if member else None
            spread = shard.matrices if shard else set()
            weight_bytes = sum(weights.size(m) for m in find(Matrix, own) if m not in spread)
            weight_bytes += shard.held_bytes if shard else 0
            memory.check_room(device, weight_bytes, options.memory)
            weights.load(own, without=spread)
            if drafting:
                drafting.copy_rows(device, weights)
            numerics = f"{self._numerics} {kv} {weights.digest(graph)}"
            exact = blake3(numerics.encode()).hexdigest(16)
            self.numerics_id = layout.numerics_id(exact)
            drafter_id = weights.digest(used) if drafter else None
            check_downloads(source_files(used), f"{exact} {drafter_id}")
            self._mapped = find(MappedFile, graph)
            if shard:
                shard.start(self.numerics_id, tokens)

            penalties = Penalties(device, reads if results else 0, model.vocab_size)
            outbox = share.outbox(tokens) if share else []

            def open_with(counts: Mapping[Part, int], pages: int) -> _Open:
                cache = Cache.of(held, counts, device, kv)
                shapes = shapes_for(program.graph, tokens, reads, pages)
                runner = Runner(program, device, weights, cache, shapes, shard, outbox)
                return _Open(cache, KvCopier(device, cache, held), runner, penalties, drafting)

            pages = -(-(options.max_context or model.max_context) // PAGE_TOKENS)
            if not device.is_host and not member:
                # PyTorch keeps the memory that this step needs, so what is then free is to spare.
                self._open: _Open | None = open_with(dict.fromkeys(layout.block_bytes, 1), pages)
                self._open.runner.compile()
                self._try(tokens, reads, masked=False)
                self._open = None
            if share:
                size = share.cache_bytes(held, options.memory)
                weight_bytes = sum(map(weights.size, find(Matrix, used)))
            else:
                size = options.memory or memory.cache_bytes(
                    device,
                    member.ranks_on_host if member else 1,
                    shard.moving_bytes if shard else 0,
                )
            device.release()  # Or the trial's memory would be of no use to the graphs.
            counts = layout.count_blocks(size)
            pages = min(pages, counts["kv"])
            self._open = opened = open_with(counts, pages)
            runners = [opened.runner]
            if drafting:
                runners.append(
                    drafting.start(device, weights, opened.cache, opened.copier, penalties, pages)
                )
            if not device.is_host:
                for runner in runners:
                    runner.compile()
                    runner.capture()
            if not member:  # A group has its first step once all its ranks are ready.
                self._try(1, 1, masked=True)

        self.block_bytes: Mapping[Part, int] = layout.block_bytes
        self.parts: Mapping[Part, PartInfo] = layout.name_parts(exact, drafter_id)
        self.limits = layout.limits(size, tokens, reads, block)
        types = Counter(part.dtype for each in find(Matrix, graph) for part in each.parts)
        self.summary = (
            f"stored {'/'.join(name for name, _ in types.most_common())} weights "
            f"({format_size(weight_bytes)}), {device.summary}, {layout.summary(size, kv)}"
        )
        if not device.same_bits:
            log.warning(
                "%s runs plain PyTorch, which cannot promise the same bits: a reply may vary with "
                "its batch, with drafts and with what is cached",
                device.name,
            )

    def launch(self, step: Step) -> Launched:
        opened = self._opened
        with self._guard(), self.device.active():
            parts = (self.device, opened.runner, opened.cache, opened.penalties)
            pending = opened.copier.pending_loads(step)
            opened.last = Launched(step, *parts, pending, opened.last, self._guard)
            return opened.last

    def draft(self, anchors: Sequence[Anchor]) -> list[DraftBlock]:
        assert self._opened.drafting, "there is no drafter"
        with self.device.active():
            return self._opened.drafting.run(anchors)

    def export_pages(self, pages: list[int], part: Part = "kv") -> list[memoryview]:
        self._check_files()
        return self._opened.copier.read(pages, part)

    def import_pages(
        self, pages: list[int], sections: Sequence[memoryview], part: Part = "kv"
    ) -> None:
        self._opened.copier.write(pages, sections, part)

    def lack_drafts(self, pages: list[int]) -> None:
        self._opened.copier.clear_drafts(pages)

    def prepare_pages(self, first: int, end: int) -> None:
        if self.device.is_host:
            self._opened.cache.pools["kv"][first:end, ::4096] = 0

    def close(self) -> None:
        if self._member:
            self._member.close()
        if self._open:
            self._open.copier.finish()
            self.device.record_event().synchronize()
        self._open = None
        super().close()

    def _try(self, tokens: int, reads: int, *, masked: bool) -> None:
        """Run a trial step, which needs only the first block of each kind."""
        pages, sampling = [0] * -(-tokens // PAGE_TOKENS), Sampling(repetition_penalty=2)
        rows = range(tokens - reads, tokens)
        wanted = [LogitsRequest(row, sampling, logprobs=1, masked=masked) for row in rows]
        launched = self.launch(Step([Chunk([0] * tokens, 0, pages, pages)], wanted))
        launched.allow([b"\xff" * -(-self._vocab_size // 8)] * reads)
        launched.wait()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Guard the launch of a step, or the wait for it."""
        with self._member.peers.failing_together(MemoryError) if self._member else nullcontext():
            self._check_files()
            try:
                yield
            except torch.OutOfMemoryError as error:  # Unlike a device's faults, this may pass.
                raise MemoryError(str(error)) from None
            self._check_files()

    def _check_files(self) -> None:
        """Raise if an n-gram table has changed. Unlike weights, those are read from their files."""
        for file in self._mapped:
            file.check()

    @property
    def _opened(self) -> "_Open":
        assert self._open, "the back end is closed"
        return self._open


@dataclass(slots=True)
class _Open:
    """All that holds the device's memory."""

    cache: Cache
    copier: KvCopier
    runner: Runner
    penalties: Penalties
    drafting: Drafting | None
    last: Launched | None = None
