"""From a model's name and a layout to a pipeline over a fleet."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import cast

from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions, FleetLayout, StoreOptions
from rorqual.distributed.gateway.gateway import AdmissionLimits, Gateway
from rorqual.distributed.index.index import Index
from rorqual.distributed.index.siblings import Siblings
from rorqual.distributed.launch.launcher import Launcher
from rorqual.distributed.launch.manager import Manager, Staff
from rorqual.distributed.launch.orders import Connect, WorkerSpec
from rorqual.distributed.launch.reconciler import Reconciler
from rorqual.distributed.messages import Role
from rorqual.distributed.secret import Secret, users_secret
from rorqual.frontend.pipeline import Pipeline
from rorqual.loading import ModelFrontend
from rorqual.store.erasure import Selection
from rorqual.store.store import Store
from rorqual.util import host


@contextlib.asynccontextmanager
async def open_fleet(
    front: ModelFrontend, layout: FleetLayout, engine: EngineOptions, storing: StoreOptions
) -> AsyncIterator[tuple[Pipeline, Siblings | None]]:
    if engine.replay == "both":
        raise StartupError("a fleet refuses replay both: a request that moves would change")
    if "encode" in layout.workers and not front.sees:
        raise StartupError(f"encode workers are for images, and {front.name} reads only text")
    secret = Secret(layout.secret_file or users_secret())
    staff = _staff(front, layout, engine, storing, secret)
    async with contextlib.AsyncExitStack() as stack:
        store = stack.enter_context(contextlib.closing(Store.open(storing)))  # For the notes.
        index = Index(layout.index, layout.name)
        if index.shared:
            stack.push_async_callback(index.shared.close)
            await index.shared.start()
        admission = AdmissionLimits(
            max_queue=engine.max_queue, max_wait=layout.max_wait, retention=storing.retention
        )
        identity = await asyncio.to_thread(front.identity)
        gateway = Gateway(identity, secret, index, admission, front.vocabulary)
        stack.callback(gateway.close)
        loop = asyncio.get_running_loop()

        def erase_index(selection: Selection) -> None:
            asyncio.run_coroutine_threadsafe(index.erase(selection), loop).result()

        store.erasures.subscribe(erase_index)
        store.erasures.subscribe(gateway.erase)
        token = secret.key("local ray").hex()
        launcher = Launcher(Connect(address=layout.ray_address, namespace=layout.name, token=token))
        stack.push_async_callback(launcher.close)
        rounds = Reconciler(gateway, Manager(gateway, staff), launcher)
        stack.push_async_callback(rounds.stop, dismiss=not layout.keep_workers)
        await rounds.start()
        siblings = Siblings(index, store) if index.shared else None
        yield front.pipeline(gateway, store, storing.retention), siblings


def _staff(
    front: ModelFrontend,
    layout: FleetLayout,
    engine: EngineOptions,
    storing: StoreOptions,
    secret: Secret,
) -> dict[str, Staff]:
    widths = {role: layout.widths.get(role, engine.expert_parallel) for role in layout.workers}
    widths["encode"] = 1  # It computes no experts.
    if layout.ray_address is None:  # They share this machine.
        count = sum(most * widths[role] for role, (_, most) in layout.workers.items())
        threads = engine.threads or max(host.usable_cores() // count, 1)
        engine = replace(engine, threads=threads)
        if engine.backend == "cpu":  # A GPU has memory of its own.
            engine = replace(engine, memory=engine.memory or host.available_memory() // 3 // count)
    if engine.draft not in (None, "off", "lookup"):
        engine = replace(engine, draft=_absolute(engine.draft))
    places = storing.locations and tuple(
        place if "://" in place else str(Path(place).expanduser().absolute())
        for place in storing.locations
    )
    key_file = storing.key_file and Path(_absolute(storing.key_file))
    spec = WorkerSpec(
        role="all",
        model=_absolute(front.name),
        chat_template=_absolute(front.chat_template) if front.chat_template else None,
        engine=engine,
        store=replace(storing, locations=places, key_file=key_file),
        secret_file=str(secret.path),
        secret_check=secret.check,
        drain_seconds=layout.drain_seconds,
    )
    staff = {}
    for role, (least, most) in layout.workers.items():
        own = replace(engine, expert_parallel=widths[role])
        staff[role] = Staff(replace(spec, role=cast(Role, role), engine=own), least, most)
    return staff


def _absolute(name: object) -> str:
    """Workers run in other folders. What is not on this machine is a name on the hub."""
    path = Path(str(name)).expanduser()
    return str(path.absolute() if path.exists() else name)
