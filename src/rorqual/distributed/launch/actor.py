"""A worker's process, as Ray runs it."""

import asyncio
import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import ray
import uvloop

from rorqual.core.errors import RorqualError
from rorqual.distributed.launch.orders import WorkerSpec
from rorqual.distributed.launch.ranks import PlacedGroup
from rorqual.distributed.worker import Worker, exit_on_failure
from rorqual.loading import ModelFrontend
from rorqual.util import logs

log = logging.getLogger(__name__)

_DISMISSAL_SECONDS = 3  # For a manager that retired it to have it stopped for good.


def read_spec(data: bytes) -> WorkerSpec:
    return msgspec.json.decode(data, type=WorkerSpec, dec_hook=lambda kind, text: Path(text))


class RorqualWorker:
    """The constructor returns at once, so that Ray can answer for it while the model loads.

    SIGTERM retires it. When it has retired, or lost its back end, the process ends, and Ray starts
    another.
    """

    def __init__(self, spec: bytes, needs: Mapping[str, Any]) -> None:
        logs.start()
        self._pid: int | None = os.getpid()
        self._address: str | None = None
        self._fault: str | None = None
        # Python would run a handler only when Ray's loop let it, but it writes to this at once.
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        signal.signal(signal.SIGTERM, lambda *_: None)
        host = ray.util.get_node_ip_address()
        threading.Thread(target=self._run, args=(spec, needs, host), daemon=True).start()

    def seat(self) -> tuple[int | None, str | None, str | None]:
        return self._pid, self._address, self._fault

    def _listen(self, address: str | None, placed: bool = True) -> None:
        self._pid, self._address = os.getpid() if placed else None, address

    def _run(self, data: bytes, needs: Mapping[str, Any], host: str) -> None:
        try:
            spec = read_spec(data)
            serve = _serve if spec.engine.expert_parallel == 1 else partial(_lead, needs)
            uvloop.run(serve(spec, host, self._signals, self._listen))
        except RorqualError as error:
            self._fault = str(error)
        except Exception as error:
            log.exception("a worker met a bug")
            self._fault = f"{type(error).__name__}: {error}"
        else:
            time.sleep(_DISMISSAL_SECONDS)
            log.info("this worker has retired; Ray will report that it died, and start another")
            os._exit(0)


async def _serve(spec: WorkerSpec, host: str, signals: int, listening: Callable[..., None]) -> None:
    """No method: Ray would take the class off the main thread, which alone can ask for signals."""
    secret = spec.open_secret(host)
    template = Path(spec.chat_template) if spec.chat_template else None
    front = ModelFrontend.open(spec.model, template)
    engine, _ = front.open_engine(spec.engine, spec.store)
    worker = Worker(engine, spec.role, front.identity(), secret, host)
    gc.freeze()  # Full collections pause every stream; spare them what start-up made.
    exit_on_failure(engine)
    _on_sigterm(signals, partial(worker.retire, spec.drain_seconds))
    listening(worker.rpc_server.address)
    await worker.retired.wait()
    await asyncio.to_thread(engine.close)  # First, since falling silent says that it is done.
    await worker.close()


async def _lead(
    needs: Mapping[str, Any],
    spec: WorkerSpec,
    host: str,
    signals: int,
    listening: Callable[..., None],
) -> None:
    """The same for a group of ranks. If it breaks, it starts again on those that are healthy."""
    listening(None, placed=False)
    group = PlacedGroup(spec, needs, host)
    await group.placed()
    listening(None)
    while True:
        async with group.start() as relay:
            _on_sigterm(signals, partial(relay.retire, spec.drain_seconds))
            listening(relay.rpc_server.address)
            await group.until_it_ends(relay)
            asyncio.get_running_loop().remove_reader(signals)
            if not relay.broken.is_set():
                return
            listening(None)


def _on_sigterm(signals: int, retire: Callable[[], None]) -> None:
    def take_signals() -> None:
        if signal.SIGTERM in os.read(signals, 64):
            retire()

    asyncio.get_running_loop().add_reader(signals, take_signals)
