"""Opens the several models of one server or fleet, which share its store and its memory."""

import asyncio
import gc
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import (
    ExitStack,
    aclosing,
    asynccontextmanager,
    suppress,
)
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from rorqual.backends.cpu.startup import usual_kv_bytes
from rorqual.backends.encoder_backend import TextEncoder
from rorqual.backends.footprint import memory_for, weight_bytes
from rorqual.backends.integrity import FileVersion
from rorqual.core.errors import EngineError, RorqualError, StartupError
from rorqual.core.events import Event
from rorqual.core.fairness import Owner
from rorqual.core.options import (
    EngineOptions,
    FleetLayout,
    LogLevel,
    ModelKind,
    ModelSpec,
    StoreOptions,
)
from rorqual.core.request import DEFAULT_TENANT, Request
from rorqual.core.service import ServiceInfo, ServiceStats
from rorqual.distributed.fleet import Fleet, Portion, portions_of
from rorqual.engine import Engine
from rorqual.frontend.pipeline import Pipeline
from rorqual.loading import ModelFrontend
from rorqual.models import family_of
from rorqual.models.dspark import load_drafter
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.pooling_config import ENCODER_TYPES, read_pooling
from rorqual.server.errors import LoadError
from rorqual.server.registry.model import ServedModel
from rorqual.server.registry.on_demand import Footprint, OnDemandModel, Residents
from rorqual.server.registry.registry import ModelRegistry, Records
from rorqual.store.erasure import Selection
from rorqual.store.store import SharedStore, Store
from rorqual.util.host import return_free_memory
from rorqual.util.loop_thread import in_daemon_thread

log = logging.getLogger(__name__)

_LEAST_KV = 256 << 20  # Where there is room for it.


class Shared(NamedTuple):
    """What all models of a server have in common."""

    store: Store
    storing: StoreOptions
    log_level: LogLevel
    failure: Future[str]  # It is given the cause, if the process can serve no more.


class MemoryBudget:
    """The memory that all models share. It sizes their KV caches, whatever their order."""

    def __init__(self, total: int | None, kv: int | None, sharers: int) -> None:
        """`total` is for weights and KV on each device, and `kv` for so many `sharers` in all."""
        self._total, self._kv, self._sharers = total, kv, max(sharers, 1)
        self._free_at_first: dict[str, int] = {}  # By device.

    def share(
        self, options: EngineOptions, weights: int, has_kv: bool
    ) -> tuple[EngineOptions, Footprint]:
        memory = memory_for(options)
        free = self._free_at_first.setdefault(memory.device, memory.free)
        budget = self._total or free
        spare = budget - weights - memory.working
        least = min(max(weights // 4, _LEAST_KV), max(spare, budget // 8))
        most, _ = usual_kv_bytes(weights, free)  # With more than it gets alone, it may not load.
        usual = min(max(spare // 2 // self._sharers, least), most)
        kv = options.memory or max(self._kv // self._sharers if self._kv else usual, 1)
        footprint = Footprint(weights + memory.working + kv * has_kv, memory.device, budget)
        return replace(options, memory=kv), footprint


@dataclass(frozen=True)
class _Unloaded:
    """This stands for a service that has gone, in a pipeline that still counts tokens."""

    info: ServiceInfo

    def stats(self) -> ServiceStats:
        return ServiceStats()

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        raise EngineError("the model is not loaded")


class _Survey(NamedTuple):
    """What a model's config says of it, or why that cannot be read."""

    kind: ModelKind | None = None
    has_kv: bool = True
    fault: str | None = None


class _Opened(NamedTuple):
    """A checkpoint that is ready to be loaded."""

    front: ModelFrontend
    files: Mapping[Path, FileVersion]
    options: EngineOptions  # With its share of the memory.
    footprint: Footprint


@dataclass(eq=False)
class _LocalSource:
    """The `ModelSource` of a model that runs here.

    Its front end outlasts an unload, unless the checkpoint's files change.
    """

    spec: ModelSpec
    kind: ModelKind | None
    shared: Shared
    budget: MemoryBudget
    pipeline: Pipeline | None = None
    _opened: _Opened | None = None
    _erase: Callable[[Selection], object] | None = None  # The pipeline's, as it is subscribed.

    async def measure(self) -> Footprint:
        return (await in_daemon_thread(self._open)).footprint

    @asynccontextmanager
    async def load(self, on_loss: Callable[[], None]) -> AsyncIterator[Pipeline]:
        def report(failure: Future[str]) -> None:
            if opened.footprint.device == "cpu":
                loop.call_soon_threadsafe(on_loss)
            elif not self.shared.failure.done():  # An accelerator's fault outlasts the model.
                self.shared.failure.set_result(failure.result())

        def start() -> Pipeline:
            store, storing, log_level, _ = self.shared
            running = opened.front.running(opened.options, SharedStore(store), storing, log_level)
            if isinstance(service := held.enter_context(running), Engine):
                service.failure.add_done_callback(report)
            return replace(self._pipeline(opened.front, service.info), service=service)

        loop, held = asyncio.get_running_loop(), ExitStack()
        opened = await in_daemon_thread(self._open)  # It may have waited long for its room.
        held.callback(_free_memory)
        try:
            yield await in_daemon_thread(start)
        finally:
            await in_daemon_thread(held.close)

    def _open(self) -> _Opened:
        if (opened := self._opened) and opened.files == _files_of(opened.front.checkpoint):
            return opened
        if self._erase:
            self.shared.store.erasures.unsubscribe(self._erase)
        self._opened = self.pipeline = self._erase = None
        front, options = ModelFrontend.of(self.spec), self.spec.engine
        self.kind = front.kind
        network = front.network(options)
        weights = weight_bytes(network, options, load_drafter(options.draft))
        options, footprint = self.budget.share(
            options, weights, not isinstance(network, TextEncoder)
        )
        self._opened = _Opened(front, _files_of(front.checkpoint), options, footprint)
        return self._opened

    def _pipeline(self, front: ModelFrontend, info: ServiceInfo) -> Pipeline:
        if not self.pipeline:
            made = front.pipeline(_Unloaded(info), self.shared.store, self.shared.storing.retention)
            self.pipeline = made.served_as(self.spec.name, self.spec.sampling)
            self._erase = made.erase
        elif self.pipeline.service.info != info:  # Its adapter has changed.
            self.pipeline = replace(self.pipeline, service=_Unloaded(info))
        return self.pipeline


@dataclass(eq=False)
class _FleetSource:
    """The `ModelSource` of a model that has workers. It takes none of the gateway's memory."""

    spec: ModelSpec
    kind: ModelKind | None
    shared: Shared
    fleet: Fleet
    layout: FleetLayout
    portion: Portion | None
    pipeline: Pipeline | None = None

    async def measure(self) -> Footprint:
        return Footprint()

    @asynccontextmanager
    async def load(self, on_loss: Callable[[], None]) -> AsyncIterator[Pipeline]:
        front = await in_daemon_thread(partial(ModelFrontend.of, self.spec))
        self.kind = front.kind
        spec = front.worker_spec(self.spec.engine, self.shared.storing, self.shared.log_level)
        async with front.in_fleet(self.fleet, self.layout, spec, self.portion) as pipeline:
            self.pipeline = pipeline.served_as(self.spec.name, self.spec.sampling)
            yield self.pipeline


@asynccontextmanager
async def open_models(
    specs: Sequence[ModelSpec],
    default: str | None,
    shared: Shared,
    budget: int | None,
    kv: int | None,
) -> AsyncIterator[ModelRegistry]:
    """Offer models that load on demand. `kv` is shared by those with no memory of their own."""
    found = list(zip(specs, await _survey(specs), strict=True))
    sharers = sum(survey.has_kv and not spec.engine.memory for spec, survey in found)
    memory = MemoryBudget(budget, kv, sharers)
    sources = [_LocalSource(spec, survey.kind, shared, memory) for spec, survey in found]
    async with _registry(sources, default, shared) as registry:
        summary = f"models that load on demand, {shared.store.summary}"
        yield replace(registry, summary=summary, shared_tiers=shared.store.stats)


@asynccontextmanager
async def open_fleet_models(
    specs: Sequence[ModelSpec], default: str | None, shared: Shared, fleet: Fleet
) -> AsyncIterator[ModelRegistry]:
    """Start each model's workers. One whose workers cannot start is tried again on demand."""
    if len(specs) == 1:  # Its workers go by the fleet's own name, and its failure is the command's.
        [spec] = specs
        assert spec.layout
        source = _FleetSource(spec, None, shared, fleet, spec.layout, None)
        async with source.load(lambda: None) as pipeline:
            yield ModelRegistry.of(pipeline)
        return
    kinds = [each.kind for each in await _survey(specs)]
    layouts = [_own_layout(spec) for spec in specs]
    portions = portions_of([(layout, s.engine) for layout, s in zip(layouts, specs, strict=True)])
    sources = [
        _FleetSource(spec, kind, shared, fleet, layout, portion)
        for spec, kind, layout, portion in zip(specs, kinds, layouts, portions, strict=True)
    ]

    async def start(model: ServedModel) -> None:
        with ExitStack() as lease, suppress(LoadError):
            await model.acquire(Owner(DEFAULT_TENANT, None), lease)

    async with _registry(sources, default, shared) as registry:
        await asyncio.gather(*map(start, registry.models))
        if all(faults := [model.status().fault for model in registry.models]):
            raise StartupError(f"no model could start; {specs[0].name}: {faults[0]}")
        yield replace(registry, summary="workers for each model")


@asynccontextmanager
async def _registry(
    sources: Sequence[_LocalSource | _FleetSource], default: str | None, shared: Shared
) -> AsyncIterator[ModelRegistry]:
    residents, store = Residents(), shared.store
    models = [OnDemandModel(s.spec.name, s, residents, s.spec.engine.max_queue) for s in sources]
    async with aclosing(residents):
        records = Records(store.metadata, store.erasures, shared.storing.retention)
        yield ModelRegistry(models, records, default)


async def _survey(specs: Sequence[ModelSpec]) -> list[_Survey]:
    """Open each model's config, so that a wrong name shows at once. It fetches no weights."""

    def read(spec: ModelSpec) -> _Survey:
        try:
            family_of(checkpoint := Checkpoint.open(spec.model))
            pooling = read_pooling(checkpoint)
        except RorqualError as error:
            return _Survey(fault=str(error))
        if not pooling:
            return _Survey("generate")
        return _Survey(pooling.kind, has_kv=pooling.model_type not in ENCODER_TYPES)

    found = await asyncio.gather(*(in_daemon_thread(partial(read, spec)) for spec in specs))
    if all(each.fault for each in found):
        raise StartupError(f"no model can be opened; {specs[0].name}: {found[0].fault}")
    for spec, each in zip(specs, found, strict=True):
        if each.fault:
            log.error("%s cannot be opened, and its requests will fail: %s", spec.name, each.fault)
    return found


def _own_layout(spec: ModelSpec) -> FleetLayout:
    """Name a model's workers apart from the others' on a cluster."""
    assert spec.layout
    digest = blake3(spec.name.encode()).hexdigest(4)
    return replace(spec.layout, name=f"{spec.layout.name[:55]}.{digest}")


def _files_of(checkpoint: Checkpoint) -> dict[Path, FileVersion]:
    """Give the versions of the files in a checkpoint's folder. Of a GGUF file's, only its like."""
    assert checkpoint.source
    folder, gguf, versions = checkpoint.source.folder, checkpoint.source.gguf, {}
    for path in [folder / gguf, *folder.glob("*.gguf")] if gguf else folder.glob("*"):
        with suppress(OSError):
            if path.is_file():
                versions[path] = FileVersion.of(path)
    return versions


def _free_memory() -> None:
    gc.collect()  # An engine's parts refer to each other.
    return_free_memory()
