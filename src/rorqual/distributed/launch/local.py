"""Starts workers and ranks as child processes on this machine."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace

from rorqual.backends.expert_parallel.affinity import assign_cores
from rorqual.backends.expert_parallel.rank import Rank
from rorqual.core.errors import StartupError
from rorqual.distributed.rpc.local import UnixConnection
from rorqual.distributed.rpc.wire import Wire
from rorqual.distributed.spec import Orders, WorkerSpec, WorkerStatus
from rorqual.util import host, logs

CONTROL: Wire[WorkerSpec | WorkerStatus] = Wire(WorkerSpec | WorkerStatus)

_GPUS = "CUDA_VISIBLE_DEVICES"


class ChildProcess:
    """A Python module in a process of its own, whose standard input is a socket to this one."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        on_message: Callable[[memoryview | None], None],
    ) -> None:
        """`on_message` is given None once the socket has closed."""
        self._socket, theirs = socket.socketpair()
        with theirs, logs.relay() as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", *command],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                env={**os.environ, **environment},
                start_new_session=True,  # Ctrl-C must let the workers finish their requests.
            )
        self.pid, self.kill = self._process.pid, self._process.kill
        connection = UnixConnection(lambda _, data: on_message(data), lambda *_: on_message(None))
        self.send = connection.open(sock=self._socket).send

    def dismiss(self) -> None:
        """End its standard input, even if a forked child of ours holds the socket too."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    async def ended(self) -> str | None:
        """Wait for its end, and say what was wrong with that, if anything."""
        while (status := self._process.poll()) is None:
            await asyncio.sleep(0.01)
        if status < 0:
            return f"was killed by signal {-status}"
        return f"ended with status {status}" if status else None


class LocalWorker(ChildProcess):
    """The process of a worker or a rank. It flushes its store and ends if this process dies."""

    def __init__(
        self, spec: WorkerSpec, gpus: Sequence[str] = (), within: str | None = None
    ) -> None:
        """With `gpus`, it sees only those. Its folder lies `within` one that goes with it."""
        self.spec, self.gpus = spec, gpus
        self.has_ended = False
        self._opened, self._stopped = asyncio.Event(), asyncio.Event()
        self._folder = private_folder(within)  # For its sockets.
        environment = {_GPUS: ",".join(gpus)} if gpus else {}
        super().__init__(["rorqual.distributed.launch", self._folder], environment, self._hear)
        self.status = WorkerStatus(self.pid)
        self.send(CONTROL.encode(spec))

    async def opened(self) -> WorkerStatus:
        await self._opened.wait()
        if self.status.address or self.status.fault:
            return self.status
        fault, index = await self.ended(), self.spec.rank and self.spec.rank.index
        return WorkerStatus(
            fault=f"rank {index} {fault or 'ended'} as it started", blameless=not fault
        )

    async def stopped(self) -> None:
        await self._stopped.wait()

    async def ended(self) -> str | None:
        fault = await super().ended()
        shutil.rmtree(self._folder, ignore_errors=True)
        return fault

    def _hear(self, message: memoryview | None) -> None:
        if message is None:
            self.has_ended = True
        elif isinstance(status := CONTROL.decode(message), WorkerStatus):
            self.status = status
        self._opened.set()
        if self.has_ended or not self.status.address:
            self._stopped.set()


class LocalRanks:
    """The `RankLauncher` of a group on this machine."""

    def __init__(self, pins: bool, within: str | None = None) -> None:
        """If the group has the machine to itself, it `pins` each rank to its own cores.

        A worker's ranks meet `within` its folder, which its launcher removes even if it is killed.
        """
        self._pins, self._within = pins, within

    @contextlib.asynccontextmanager
    async def start(
        self, spec: WorkerSpec, slots: Sequence[int]
    ) -> AsyncIterator[Mapping[int, LocalWorker]]:
        size, whole = len(slots), spec.engine.world_size
        # Ranks take the GPUs in turn, so those of the ranks that died must be hidden.
        gpus = os.environ.get(_GPUS, ",".join(map(str, range(whole)))).split(",")
        gpus = [gpus[slot] for slot in slots] if size < whole <= len(gpus) else []
        nodes = host.cores_by_node() if self._pins else []
        shares = assign_cores(nodes, size, spec.engine.threads or host.usable_cores())
        ranks, folder = {}, private_folder(self._within)
        try:
            for index, (slot, (cpus, threads)) in enumerate(zip(slots, shares, strict=True)):
                options = replace(spec.in_group_of(size).share(size), threads=threads)
                rank = Rank(index=index, world_size=size, init_method=folder)
                own = replace(spec, engine=options, rank=rank, cpus=cpus)
                ranks[slot] = LocalWorker(own, gpus, folder)
            yield ranks
        finally:
            for each in ranks.values():
                each.kill()
            shutil.rmtree(folder, ignore_errors=True)


class LocalLauncher:
    """The `Launcher` of a fleet on this machine.

    A worker that ends is no longer listed, so that its manager starts another if it wants one.
    """

    def __init__(self, gpus: Sequence[str] = ()) -> None:
        """Each rank that needs one gets one of the `gpus`. With none, they are not counted."""
        self._gpus, self._has_started = gpus, False
        self._specs: dict[str, WorkerSpec] = {}
        self._workers: dict[str, LocalWorker] = {}  # Those that have got their GPUs.

    async def apply(self, orders: Orders) -> dict[str, WorkerStatus]:
        if orders.start and not self._has_started:  # Later workers wait for room.
            needed = sum(map(self._gpus_for, orders.start.values()))
            if needed > (count := len(self._gpus)):
                raise StartupError(f"the workers need {needed} GPUs, but there are {count}")
            self._has_started = True
        gone = [n for n, each in self._workers.items() if each.has_ended and not each.status.fault]
        for name in (*gone, *orders.stop, *orders.restart):
            await self._kill(name)
            if name not in orders.restart:
                self._specs.pop(name, None)
        self._specs |= orders.start
        for name, spec in self._specs.items():
            taken = {gpu for worker in self._workers.values() for gpu in worker.gpus}
            free, needed = [gpu for gpu in self._gpus if gpu not in taken], self._gpus_for(spec)
            if name not in self._workers and needed <= len(free):
                self._workers[name] = LocalWorker(spec, free[:needed])
        statuses = {name: worker.status for name, worker in self._workers.items()}
        return dict.fromkeys(self._specs, WorkerStatus()) | statuses

    async def close(self) -> None:
        for name in list(self._workers):
            await self._kill(name)

    def _gpus_for(self, spec: WorkerSpec) -> int:
        return spec.engine.world_size if self._gpus and spec.takes_gpu else 0

    async def _kill(self, name: str) -> None:
        if worker := self._workers.pop(name, None):
            worker.kill()
            await worker.ended()


def visible_gpus() -> list[str]:
    """List the GPUs that workers would see. A child counts them, to keep PyTorch out of here."""
    program = "import torch; print(torch.cuda.device_count())"
    counted = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    count = 0 if counted.returncode else int(counted.stdout.split()[-1])
    return os.environ.get(_GPUS, ",".join(map(str, range(count)))).split(",")[:count]


def private_folder(within: str | None = None) -> str:
    """Make a folder for sockets. A `TemporaryDirectory` would go at the exit of a forked child."""
    return tempfile.mkdtemp(prefix="rorqual-", dir=within or host.short_temporary_folder())
