"""The processes of a group, from one start until the first of them ends."""

import asyncio
import contextlib
import logging
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Awaitable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Self, TypeVar

from rorqual.backends.expert_parallel.affinity import Seat, take_seats
from rorqual.backends.expert_parallel.rank import Rank
from rorqual.core.errors import OverloadedError, RorqualError, StartupError
from rorqual.core.service import ServiceInfo, ServiceStats
from rorqual.distributed.group.data_parallel import DataParallelRouter
from rorqual.distributed.group.messages import AskStats, Line, LostError, Open, Recipe, call
from rorqual.util import host, logs

log = logging.getLogger(__name__)

T = TypeVar("T")

BEAT_SECONDS = 1.0
SILENT_BEATS = 20  # Counted in our own beats, so that our own stall makes no rank seem hung.
_GPUS = "CUDA_VISIBLE_DEVICES"
_CLOSING_SECONDS = 60  # For a rank to flush the store.


class RankProcess:
    def __init__(self, process: asyncio.subprocess.Process, line: Line, order: Open) -> None:
        self.process, self.address, self.index = process, order.address, order.rank.index
        self.stats = ServiceStats()
        self._line, self._order = line, order
        self._asking: asyncio.Task[None] | None = None
        self._stale = False
        self._silence = 0

    @classmethod
    async def start(cls, order: Open, environment: dict[str, str]) -> Self:
        ours, theirs = socket.socketpair()
        with theirs, logs.relay() as stderr:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "rorqual.distributed.group"),
                stdin=theirs.fileno(),
                stdout=asyncio.subprocess.DEVNULL,
                stderr=stderr,
                env=environment,
            )
        return cls(process, Line(*await asyncio.open_unix_connection(sock=ours)), order)

    async def open(self) -> ServiceInfo:
        try:
            await self._line.send(self._order)
            info = await self._line.receive()
        except LostError:
            status = await self.process.wait()
            raise StartupError(f"rank {self.index} {_ending(status)} as it started") from None
        assert isinstance(info, ServiceInfo)
        return info

    def ask(self) -> asyncio.Task[None]:
        """Have `stats` brought up to this moment."""
        self._stale = True
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(self._ask_while_stale())
        return self._asking

    def beat(self) -> None:
        self._silence += 1
        if self._silence == SILENT_BEATS:
            log.warning("rank %d does not answer, so it is killed", self.index)
            self._kill()
        self.ask()

    async def left(self) -> None:
        await self._line.hung_up()

    async def close(self) -> bool:
        """Whether it was healthy."""
        self._line.hang_up()
        try:
            await asyncio.wait_for(self.process.wait(), _CLOSING_SECONDS)
        except TimeoutError:
            self._kill()
        if status := await self.process.wait():
            log.warning("rank %d %s", self.index, _ending(status))
        return not status

    async def _ask_while_stale(self) -> None:
        """One question at a time, so that no count is seen to fall."""
        while self._stale:
            self._stale = False
            await self._ask()

    async def _ask(self) -> None:
        try:
            async for stats in call(self.address, AskStats()):
                assert isinstance(stats, ServiceStats)
                self.stats, self._silence = stats, 0
        except OverloadedError:  # This process has no descriptor left, which is not its fault.
            self._silence = 0
        except RorqualError:
            return
        if self.stats.outage:
            log.error("rank %d is killed: %s", self.index, self.stats.outage)
            self._kill()

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()


class Team:
    """Its coroutines belong to one event loop."""

    info: ServiceInfo

    def __init__(self, recipe: Recipe, places: Sequence[int]) -> None:
        """`places` are the numbers that its ranks had when the group was whole."""
        self.ranks: list[RankProcess] = []
        self.dp_router = DataParallelRouter(len(places))
        self.over: Future[None] = Future()  # Once the group knows of its end.
        self._recipe, self._places = recipe, places
        # No TemporaryDirectory, which the exit of a forked child would remove.
        self._folder = tempfile.mkdtemp(prefix="rorqual-", dir=host.short_temporary_folder())
        self._busy = asyncio.Event()

    async def open(self) -> None:
        """Whether or not it succeeds, call `close`."""
        options, width, environment = self._recipe.options, len(self._places), self._environment()
        seats = take_seats(host.cores_by_node(), width, options.threads or host.usable_cores())
        for index, seat in enumerate(seats):
            self.ranks.append(await RankProcess.start(self._order(index, seat), environment))
        infos = await all_open([rank.open() for rank in self.ranks])
        self.info = min(infos, key=lambda info: info.max_context)
        await self.refresh()

    async def refresh(self) -> None:
        await asyncio.wait([rank.ask() for rank in self.ranks])

    async def stir(self) -> None:
        """Call it when there are requests."""
        self._busy.set()

    async def watch(self) -> None:
        """Until a rank has left."""
        tasks = [asyncio.create_task(rank.left()) for rank in self.ranks]
        tasks.append(asyncio.create_task(self._beat()))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()

    async def close(self) -> list[int]:
        """The places of the ranks that were healthy."""
        try:
            healthy = await asyncio.gather(*(rank.close() for rank in self.ranks))
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
        return [place for place, well in zip(self._places, healthy, strict=False) if well]

    def _environment(self) -> dict[str, str]:
        """Ranks take the GPUs in turn, so those of the ranks that died must be hidden."""
        environment, whole = dict(os.environ), self._recipe.options.expert_parallel
        gpus = environment.get(_GPUS, ",".join(map(str, range(whole)))).split(",")
        if len(self._places) < whole <= len(gpus):
            environment[_GPUS] = ",".join(gpus[place] for place in self._places)
        return environment

    def _order(self, index: int, seat: Seat) -> Open:
        options, width, folder = self._recipe.options, len(self._places), self._folder
        share = replace(
            options,
            expert_parallel=width,
            threads=seat.threads,
            memory=options.memory and -(-options.memory // width),
            max_queue=sys.maxsize,  # The front end keeps the queue.
        )
        rank = Rank(index=index, width=width, meeting=folder)
        return Open(replace(self._recipe, options=share), rank, seat.cpus, f"{folder}/desk{index}")

    async def _beat(self) -> None:
        """Only while there are requests, so that an idle group never wakes."""
        while await self._busy.wait():
            await asyncio.sleep(BEAT_SECONDS)
            if not self.dp_router.busy:
                self._busy.clear()
            for rank in self.ranks:
                rank.beat()


async def all_open(ranks: Sequence[Awaitable[T]]) -> list[T]:
    """One rank's failure breaks the group for the others, whose complaints say less."""
    openings = [asyncio.ensure_future(each) for each in ranks]
    try:
        for opening in asyncio.as_completed(openings):
            try:
                await opening
            except StartupError:
                raise
            except RorqualError:
                continue
        return [opening.result() for opening in openings]
    finally:
        for each in openings:
            each.cancel()
        await asyncio.gather(*openings, return_exceptions=True)


def _ending(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
