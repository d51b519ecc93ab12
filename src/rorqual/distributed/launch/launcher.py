"""A gateway's end of the process that talks to Ray."""

import asyncio
import contextlib
import socket
import subprocess
import sys

from rorqual.core.errors import StartupError
from rorqual.distributed.launch.orders import ANSWERED, ASKED, Connect, Listing, Orders
from rorqual.distributed.rpc.wire import Fault
from rorqual.util import logs

_JOINING_SECONDS = 180
_CLOSING_SECONDS = 30


class Launcher:
    """One question at a time. After a `StartupError`, the next begins with a new process."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._process: subprocess.Popen[bytes] | None = None

    async def ask(self, orders: Orders) -> Listing:
        """It waits for as long as Ray does."""
        try:
            if not self._process:
                async with asyncio.timeout(_JOINING_SECONDS):
                    await self._begin()
            return await self._exchange(orders)
        except (OSError, EOFError, StartupError) as error:
            await self.close()
            if isinstance(error, StartupError):
                raise
            ray = f"Ray at {self._connect.address}" if self._connect.address else "the local Ray"
            raise StartupError(f"{ray} does not answer") from None

    async def close(self) -> None:
        """A local Ray ends with it, and so do that Ray's workers."""
        if process := self._process:
            self._process = None
            self._writer.close()
            if self._connect.address:  # It has nothing to clean up, and may be waiting for Ray.
                process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(process.wait, _CLOSING_SECONDS)
            process.kill()

    async def _begin(self) -> None:
        ours, theirs = socket.socketpair()
        self._reader, self._writer = await asyncio.open_unix_connection(sock=ours)
        with theirs, logs.relay() as log:  # Ray prints the workers' logs there too.
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "rorqual.distributed.launch.driver",
                    str(theirs.fileno()),
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C must let the workers finish their requests.
            )
        await self._exchange(self._connect)

    async def _exchange(self, message: Connect | Orders) -> Listing:
        data = ASKED.encode(message)
        self._writer.write(len(data).to_bytes(4) + data)
        size = int.from_bytes(await self._reader.readexactly(4))
        if isinstance(answer := ANSWERED.decode(await self._reader.readexactly(size)), Fault):
            raise answer.error()
        return answer
