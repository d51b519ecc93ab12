"""Opens a fleet: its index, and for each model a gateway, a launcher and a manager."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, cast

from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions, FleetLayout
from rorqual.distributed.gateway.gateway import Gateway, GatewayOptions
from rorqual.distributed.index.index import Index
from rorqual.distributed.launch.local import LocalLauncher, visible_gpus
from rorqual.distributed.launch.manager import Deployment, Manager
from rorqual.distributed.launch.ray_launcher import RayLauncher
from rorqual.distributed.launch.reconciler import Launcher, Reconciler
from rorqual.distributed.messages import Role
from rorqual.distributed.rpc.local import LocalTransport
from rorqual.distributed.rpc.protocol import Transport
from rorqual.distributed.secret import Secret, users_secret
from rorqual.distributed.spec import WorkerSpec
from rorqual.engine.grammar import GrammarVocabulary
from rorqual.store.erasure import Selection
from rorqual.store.store import Store
from rorqual.util import host

_SETTLING_SECONDS = 1.0  # For the store to take a reply's metadata.


class OtherGateways:
    """What this gateway shares with the others of its fleet."""

    def __init__(self, index: Index, store: Store) -> None:
        self._index, self._store = index, store

    async def count(self, name: str, running: int, limit: int = 0) -> bool:
        """Say how many of a key's requests run here, and tell whether all are within its limit."""
        return not self._index.shared or await self._index.shared.count(name, running, limit)

    async def settle(self) -> None:
        """Wait, briefly, until they can find what this gateway has noted."""
        writes = [asyncio.wrap_future(each) for each in self._store.flush()]
        await self._index.settle()
        if writes:
            await asyncio.wait(writes, timeout=_SETTLING_SECONDS)


class Portion(NamedTuple):
    """A model's part of one machine, whose workers serve several."""

    all_ranks: int  # Of all the models.
    gpus: slice


@dataclass(frozen=True)
class Fleet:
    """What all models of a fleet share in a gateway."""

    index: Index
    store: Store  # For metadata, and to hear of purges.
    secret: Secret

    @property
    def others(self) -> OtherGateways | None:
        return OtherGateways(self.index, self.store) if self.index.shared else None

    @contextlib.asynccontextmanager
    async def pools(
        self,
        layout: FleetLayout,
        spec: WorkerSpec,
        model: str,
        vocabulary: GrammarVocabulary,
        portion: Portion | None = None,
    ) -> AsyncIterator[Gateway]:
        """Run workers like `spec`, and give a gateway to those whose identity is `model`."""
        secret, erasures = self.secret, self.store.erasures
        spec = replace(spec, secret_file=str(secret.path), secret_check=secret.check)
        async with contextlib.AsyncExitStack() as stack:
            transport, launcher = await _open_launcher(layout, spec, secret, portion)
            stack.callback(transport.close)
            options = GatewayOptions(
                max_queue=spec.engine.max_queue,
                max_wait=layout.max_wait,
                retention=spec.store.retention,
            )
            gateway = Gateway(
                model, transport, self.index, secret.key("index"), options, vocabulary
            )
            stack.callback(gateway.close)
            erasures.subscribe(gateway.erase)
            stack.callback(erasures.unsubscribe, gateway.erase)
            stack.push_async_callback(launcher.close)
            manager = Manager(gateway, deployments_of(layout, _portable(spec), portion))
            reconciler = Reconciler(gateway.registry, manager, launcher)
            stack.push_async_callback(reconciler.stop, dismiss=not layout.keep_workers)
            await reconciler.start()
            yield gateway


@contextlib.asynccontextmanager
async def open_fleet(layout: FleetLayout, store: Store) -> AsyncIterator[Fleet]:
    secret, index = Secret(layout.secret_file or users_secret()), Index(layout.index, layout.name)
    loop = asyncio.get_running_loop()

    def erase_index(selection: Selection) -> None:
        asyncio.run_coroutine_threadsafe(index.erase(selection), loop).result()

    async with contextlib.AsyncExitStack() as stack:
        if index.shared:
            stack.push_async_callback(index.shared.close)
            await index.shared.start()
        store.erasures.subscribe(erase_index)
        yield Fleet(index, store, secret)


def portions_of(models: Sequence[tuple[FleetLayout, EngineOptions]]) -> list[Portion]:
    """Divide one machine among several models, by the most ranks that each may have."""
    ranks = [_most_ranks(*each) for each in models]
    gpus = [count * options.takes_gpu for count, (_, options) in zip(ranks, models, strict=True)]
    return [Portion(sum(ranks), slice(*ends)) for ends in pairwise(accumulate(gpus, initial=0))]


def deployments_of(
    layout: FleetLayout, spec: WorkerSpec, portion: Portion | None = None
) -> dict[str, Deployment]:
    """Give each role its spec. On one machine, a worker's default share follows its ranks."""
    ranks = portion.all_ranks if portion else _most_ranks(layout, spec.engine)
    deployments, memory = {}, host.available_memory() // 3
    for role, (least, most) in layout.workers.items():
        engine = _options_of(role, layout, spec.engine)
        size = engine.world_size
        if layout.ray_address is None:
            threads = max(host.usable_cores() // ranks, 1) * size
            engine = replace(engine, threads=engine.threads or threads)
            if engine.backend == "cpu":  # A GPU has memory of its own.
                engine = replace(engine, memory=engine.memory or memory // ranks * size)
        own = replace(
            spec, role=cast(Role, role), engine=engine, drain_seconds=layout.drain_seconds
        )
        deployments[role] = Deployment(own, least, most)
    return deployments


def _options_of(role: str, layout: FleetLayout, options: EngineOptions) -> EngineOptions:
    if role == "encode":  # It computes no experts. It loads the layers, so it keeps any stages.
        return replace(options, expert_parallel=1)
    return replace(options, expert_parallel=layout.world_sizes.get(role, options.expert_parallel))


def _most_ranks(layout: FleetLayout, options: EngineOptions) -> int:
    sizes = {role: _options_of(role, layout, options).world_size for role in layout.workers}
    return sum(most * sizes[role] for role, (_, most) in layout.workers.items())


async def _open_launcher(
    layout: FleetLayout, spec: WorkerSpec, secret: Secret, portion: Portion | None
) -> tuple[Transport, Launcher]:
    if layout.ray_address is None:
        gpus = await asyncio.to_thread(visible_gpus) if spec.takes_gpu else []
        if gpus and portion and not (gpus := gpus[portion.gpus]):
            raise StartupError("the workers of the models before it may take all the GPUs")
        return LocalTransport(), LocalLauncher(gpus)
    from rorqual.distributed.rpc.curve import CurveTransport  # It needs the extra `fleet`.

    return CurveTransport(secret), RayLauncher(layout.ray_address, layout.name)


def _portable(spec: WorkerSpec) -> WorkerSpec:
    """Make the spec's paths absolute, since workers on a cluster run in other folders."""
    engine, store = spec.engine, spec.store
    if engine.draft not in (None, "off", "lookup"):
        engine = replace(engine, draft=_absolute(engine.draft))
    engine = replace(engine, lora=engine.lora and _absolute(engine.lora))
    places = store.locations and tuple(
        place if "://" in place else str(Path(place).expanduser().absolute())
        for place in store.locations
    )
    key_file = store.key_file and Path(_absolute(store.key_file))
    return replace(
        spec,
        model=_absolute(spec.model),
        chat_template=spec.chat_template and Path(_absolute(spec.chat_template)),
        engine=engine,
        store=replace(store, locations=places, key_file=key_file),
    )


def _absolute(name: object) -> str:
    """Give a file's whole path. What is not on this machine is a name on the hub."""
    path = Path(str(name)).expanduser()
    return str(path.absolute() if path.exists() else name)
