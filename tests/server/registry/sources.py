"""Models that load on demand, over scripted services."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager
from dataclasses import replace

from rorqual.core.errors import StartupError
from rorqual.server.registry.on_demand import Footprint, OnDemandModel, Residents
from rorqual.server.registry.registry import ModelRegistry
from tests.frontend.families import bytewise_processor
from tests.scripted import ScriptedService


class ScriptedSource:
    """It says its own name. Its load waits for `may_load`."""

    def __init__(self, name, shared, room):
        self.service = ScriptedService(name, processor=shared.processor)
        self.kind, self.pipeline, self.fault = "generate", None, None
        self.tries, self.is_loaded, self.may_load = 0, False, threading.Event()
        self._made, self._room = replace(shared, model_name=name, service=self.service), room
        self.may_load.set()

    async def measure(self):
        self.tries += 1
        if self.fault:
            raise StartupError(self.fault)
        return Footprint(1 << 30, "cpu", self._room << 30)

    @asynccontextmanager
    async def load(self, on_loss):
        while not self.may_load.is_set():
            await asyncio.sleep(0.002)
        loop = asyncio.get_running_loop()
        self.lose = lambda: loop.call_soon_threadsafe(on_loss)
        self.pipeline, self.is_loaded = self._made, True
        try:
            yield self._made
        finally:
            self.is_loaded = False


def scripted_models(*names, room=9, default=None, clock=time.monotonic, max_queue=64):
    """Gives a registry with room for so many at once, and their sources by name."""
    shared = ScriptedService(processor=bytewise_processor("smollm2")).pipeline()
    sources, residents = {n: ScriptedSource(n, shared, room) for n in names}, Residents(clock)
    models = [OnDemandModel(name, each, residents, max_queue) for name, each in sources.items()]
    return ModelRegistry(models, ModelRegistry.of(shared).records, default), sources
