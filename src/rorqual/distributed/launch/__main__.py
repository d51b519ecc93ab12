"""The entry point of a `LocalWorker`. Its standard input brings its spec and takes its statuses."""

import asyncio
import contextlib
import ctypes
import os
import shutil
import signal
import socket
import sys

import uvloop

from rorqual.distributed.launch.local import CONTROL, LocalRanks
from rorqual.distributed.launch.process import WorkerProcess
from rorqual.distributed.policies.restart import RestartPolicy
from rorqual.distributed.rpc.local import LocalTransport, read_message, write_message
from rorqual.distributed.spec import WorkerSpec, WorkerStatus
from rorqual.util import host, logs

_SET_PARENT_DEATH_SIGNAL = 1


async def _serve(spec: WorkerSpec, parent: socket.socket, folder: str) -> None:
    def report(status: WorkerStatus) -> None:
        with contextlib.suppress(OSError):
            write_message(parent, CONTROL.encode(status))

    def dismiss() -> None:
        loop.remove_reader(parent.fileno())
        process.dismissed.set()
        signal.alarm(2 * int(RestartPolicy().flush_seconds))  # Nobody may be left to kill it.

    async def place_ranks() -> LocalRanks:
        return LocalRanks(pins=False, within=folder)  # Other workers share the machine.

    loop, process = asyncio.get_running_loop(), WorkerProcess(spec, report)
    loop.add_reader(parent.fileno(), dismiss)  # Only the end of the input is still to come.
    if not spec.rank:
        loop.add_signal_handler(signal.SIGTERM, process.retire)
    await process.run(lambda: LocalTransport(folder), place_ranks)


def main(parent: socket.socket, folder: str) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Or a child of ours would keep the socket open.
    if not (message := read_message(parent)):
        return
    spec = CONTROL.decode(message)
    assert isinstance(spec, WorkerSpec)
    logs.start(spec.log_level, f"rank {spec.rank.index}: " if spec.rank else "")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if spec.rank:  # Service managers signal every process, but a group stops in good order.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":  # Or a suspended process would not notice its parent's death.
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGCONT, 0, 0, 0)
    if spec.cpus:  # Threads inherit it, and memory comes from the node that first touches it.
        os.sched_setaffinity(0, spec.cpus)
    host.allow_many_connections()
    uvloop.run(_serve(spec, parent, folder))


if __name__ == "__main__":
    try:
        main(socket.socket(fileno=os.dup(0)), sys.argv[1])
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
