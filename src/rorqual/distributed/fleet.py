"""Opens a fleet: a gateway, its index, and the launcher and manager of its workers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import cast

from rorqual.core.options import FleetLayout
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


@contextlib.asynccontextmanager
async def open_fleet(
    layout: FleetLayout, spec: WorkerSpec, model: str, vocabulary: GrammarVocabulary, store: Store
) -> AsyncIterator[tuple[Gateway, OtherGateways | None]]:
    """Run workers like `spec`, and give a gateway to those whose identity is `model`."""
    secret = Secret(layout.secret_file or users_secret())
    spec = replace(spec, secret_file=str(secret.path), secret_check=secret.check)
    async with contextlib.AsyncExitStack() as stack:
        index = Index(layout.index, layout.name)
        if index.shared:
            stack.push_async_callback(index.shared.close)
            await index.shared.start()
        transport, launcher = await _open_launcher(layout, spec, secret)
        stack.callback(transport.close)
        options = GatewayOptions(
            max_queue=spec.engine.max_queue,
            max_wait=layout.max_wait,
            retention=spec.store.retention,
        )
        gateway = Gateway(model, transport, index, secret.key("index"), options, vocabulary)
        stack.callback(gateway.close)
        loop = asyncio.get_running_loop()

        def erase_index(selection: Selection) -> None:
            asyncio.run_coroutine_threadsafe(index.erase(selection), loop).result()

        store.erasures.subscribe(erase_index)
        store.erasures.subscribe(gateway.erase)
        stack.push_async_callback(launcher.close)
        manager = Manager(gateway, deployments_of(layout, _portable(spec)))
        reconciler = Reconciler(gateway.registry, manager, launcher)
        stack.push_async_callback(reconciler.stop, dismiss=not layout.keep_workers)
        await reconciler.start()
        yield gateway, OtherGateways(index, store) if index.shared else None


def deployments_of(layout: FleetLayout, spec: WorkerSpec) -> dict[str, Deployment]:
    """Give each role its spec. On one machine, a worker's default share follows its ranks."""
    usual = spec.engine.expert_parallel
    sizes = {role: layout.world_sizes.get(role, usual) for role in layout.workers}
    sizes["encode"] = 1  # It computes no experts.
    ranks = sum(most * sizes[role] for role, (_, most) in layout.workers.items())
    deployments, memory = {}, host.available_memory() // 3
    for role, (least, most) in layout.workers.items():
        engine = replace(spec.engine, expert_parallel=(size := sizes[role]))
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


async def _open_launcher(
    layout: FleetLayout, spec: WorkerSpec, secret: Secret
) -> tuple[Transport, Launcher]:
    if layout.ray_address is None:
        gpus = await asyncio.to_thread(visible_gpus) if spec.takes_gpu else []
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
