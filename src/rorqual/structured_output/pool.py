"""The processes of all grammars: compiled in fair turns, shared by replies, and kept for reuse."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from rorqual.core.errors import ErasedError, RequestError
from rorqual.core.fair_semaphore import FairSemaphore
from rorqual.core.fairness import Holdings, Owner
from rorqual.core.request import Request, Scope
from rorqual.structured_output import protocol
from rorqual.structured_output.client import ForkServerClient, Sandbox
from rorqual.util.units import format_size

MOST_IDLE = 16
SHARED_BYTES = 256 << 20  # For what all processes have gained beyond `_OWN_BYTES` each.
_OWN_BYTES = 4 << 20  # An ordinary schema needs less.
# A grammar that runs out of time in one lane starts again in the next. Nearly all compile in the
# first, which a runaway therefore holds only briefly. Each has its seconds, and its places.
_LANES = ((0.06, 2), (0.4, 2), (protocol.COMPILE_SECONDS, 1))
_GRACE_SECONDS = 0.1  # For masks that were under way when their last reply ended.

_Key = tuple[Scope, str | None]  # By scope, or timing would tell one tenant of another's schemas.


@dataclass(eq=False, slots=True)
class _Entry:
    owner: Owner
    compiling: asyncio.Task[Sandbox]
    users: int = 0

    @property
    def sandbox(self) -> Sandbox | None:
        task = self.compiling
        return task.result() if task.done() and not (task.cancelled() or task.exception()) else None

    @property
    def excess(self) -> int:
        return max(self.sandbox.memory - _OWN_BYTES, 0) if self.sandbox else 0


class SandboxPool:
    """Keeps a process for each scope's grammar, within limits. It belongs to one event loop."""

    def __init__(self, load: Callable[[], protocol.LoadVocabulary]) -> None:
        self.compilations = 0
        self._fork_server = ForkServerClient(load)
        self._lanes = [(seconds, FairSemaphore(places)) for seconds, places in _LANES]
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()  # The least recently used first.

    @contextlib.asynccontextmanager
    async def compiled(self, request: Request) -> AsyncIterator[Sandbox]:
        """Hold the process of the request's grammar. Its work ends with its last holder."""
        key = request.scope, request.grammar
        entry = self._entries.get(key)
        if not entry or (entry.sandbox and entry.sandbox.failure):
            compiling = asyncio.create_task(self._compile(request))
            entry = self._entries[key] = _Entry(Owner(request.tenant, request.call), compiling)
        self._entries.move_to_end(key)
        entry.users += 1
        try:
            await asyncio.wait([entry.compiling])  # Unlike awaiting it, this never cancels it.
            if entry.compiling.cancelled():
                raise ErasedError
            self._trim()
            yield entry.compiling.result()
        finally:
            entry.users -= 1
            if not (entry.users or entry.sandbox):
                self._drop(key, entry)
            elif not entry.users:
                asyncio.get_running_loop().call_later(
                    _GRACE_SECONDS, self._drop_if_busy, key, entry
                )
            self._trim()

    async def erase(self, selects: Callable[[str], bool]) -> None:
        for key, entry in list(self._entries.items()):
            if selects(entry.owner.tenant):
                self._drop(key, entry)

    def close(self) -> None:
        """End the fork server, once the loop has ended."""
        self._fork_server.close()

    async def _compile(self, request: Request) -> Sandbox:
        self.compilations += 1
        for seconds, lane in self._lanes:
            async with lane.place(request):
                sandbox = await self._fork_server.fork(self._trim)
                try:
                    order = protocol.Compile(request.grammar or "", seconds)
                    reply = await sandbox.ask(order)
                except BaseException:
                    sandbox.kill()
                    raise
            if not reply.error:
                sandbox.unenforced = tuple(reply.unenforced)
                return sandbox
            sandbox.kill()
            if not sandbox.timed_out:
                break
        raise RequestError(str(reply.error), reply.field)

    def _trim(self) -> None:
        """Keep within the limits, at the cost of idle processes first."""
        entries = self._entries
        idle = [key for key, entry in entries.items() if not entry.users]
        for key in idle[:-MOST_IDLE]:
            self._drop(key, entries[key])
        while sum(entry.excess for entry in entries.values()) > SHARED_BYTES:
            large = {key: entry for key, entry in entries.items() if entry.excess}
            holdings = Holdings((entry.owner, entry.excess) for entry in large.values())
            key, entry = max(
                large.items(),
                key=lambda item: (
                    not item[1].users,
                    holdings.weight(item[1].owner),
                    item[1].excess,
                ),
            )
            limit = format_size(SHARED_BYTES)
            self._drop(key, entry, f"it is the largest, and all together pass the limit of {limit}")

    def _drop_if_busy(self, key: _Key, entry: _Entry) -> None:
        if not entry.users and entry.sandbox and entry.sandbox.busy:
            self._drop(key, entry)

    def _drop(self, key: _Key, entry: _Entry, cause: str = "it was stopped") -> None:
        if self._entries.get(key) is entry:
            del self._entries[key]
        entry.compiling.cancel()
        if entry.sandbox:
            entry.sandbox.kill(cause)
