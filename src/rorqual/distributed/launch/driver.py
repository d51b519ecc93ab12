"""The launcher's process: Ray's driver, which lives until its gateway hangs up.

Ray ends a driver that has lost the head, and a gateway must outlive that.
"""

import contextlib
import ctypes
import os
import socket
import sys
from collections.abc import Iterator
from typing import BinaryIO

from rorqual.core.errors import RorqualError
from rorqual.distributed.launch.orders import ANSWERED, ASKED, Connect, Orders
from rorqual.distributed.launch.rays import joined
from rorqual.distributed.rpc.wire import Fault

_SET_CHILD_SUBREAPER = 36


def drive(channel: BinaryIO) -> None:
    def answer(data: bytes) -> None:
        channel.write(len(data).to_bytes(4) + data)
        channel.flush()

    asked = _messages(channel)
    connect = next(asked)
    assert isinstance(connect, Connect)
    try:
        with joined(connect):
            from rorqual.distributed.launch.actors import Actors

            actors = Actors(local=connect.address is None)
            answer(ANSWERED.encode(actors.carry_out(Orders())))
            for orders in asked:
                assert isinstance(orders, Orders)
                answer(ANSWERED.encode(actors.carry_out(orders)))
    except RorqualError as error:
        answer(ANSWERED.encode(Fault.of(error)))


def _messages(channel: BinaryIO) -> Iterator[Connect | Orders]:
    while size := int.from_bytes(channel.read(4)):
        yield ASKED.decode(channel.read(size))


@contextlib.contextmanager
def _leaving_no_process() -> Iterator[None]:
    """A worker that is frozen would not notice that its Ray has gone."""
    if sys.platform == "linux":  # Orphans become children of this process.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        import psutil

        for child in (children := psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                child.kill()
        psutil.wait_procs(children, timeout=5)


if __name__ == "__main__":
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    with _leaving_no_process(), contextlib.suppress(ConnectionError, StopIteration):
        drive(socket.socket(fileno=descriptor).makefile("rwb"))  # type: ignore[arg-type]
