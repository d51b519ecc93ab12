"""What gateways share through Valkey. While it is away, each goes on with what it knows."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Sequence
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

from valkey.asyncio import BlockingConnectionPool, Valkey
from valkey.exceptions import AuthenticationError, NoPermissionError, ResponseError, ValkeyError

from rorqual.core.errors import StartupError
from rorqual.distributed.index.local import MOST_HOLDERS, LocalIndex, Sighting, Sightings
from rorqual.distributed.index.prefix import Key
from rorqual.store.erasure import Selection

log = logging.getLogger(__name__)

_COUNT_SECONDS = 10  # How long a dead gateway's requests still count.
_KEY_SECONDS = 7 * 24 * 3600
_BATCH = 1000

# Times are Valkey's own, so gateways' clocks need not agree.
_NOW = "local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6\n"
_NOTE = f"""{_NOW}
for i, key in ipairs(KEYS) do
  redis.call('ZADD', key, 'GT', now - ARGV[2 * i], ARGV[2 * i - 1])
  redis.call('ZREMRANGEBYRANK', key, 0, -{MOST_HOLDERS + 1})
  redis.call('EXPIRE', key, {_KEY_SECONDS})
end
return 1"""
_FIND = f"""{_NOW}
local found, seen = {{}}, {{}}
for i, key in ipairs(KEYS) do
  local holders = redis.call('ZRANGE', key, 0, -1, 'WITHSCORES')
  for j = 1, #holders, 2 do
    if not seen[holders[j]] then
      seen[holders[j]] = true
      found[#found + 1] = {{holders[j], i - 1, math.floor(1000 * (now - holders[j + 1]))}}
    end
  end
end
return found"""
# Each gateway states its own count whole, so a lost update is mended by the next.
_COUNT = f"""{_NOW}
local gateway, count, limit = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local fields, others = redis.call('HGETALL', KEYS[1]), 0
for i = 1, #fields, 2 do
  local running, ends = string.match(fields[i + 1], '(%d+) (%d+)')
  if tonumber(ends) < now then redis.call('HDEL', KEYS[1], fields[i])
  elseif fields[i] ~= gateway then others = others + running end
end
if limit > 0 and others + count > limit then return 0 end
redis.call('HSET', KEYS[1], gateway, string.format('%d %d', count, now + {_COUNT_SECONDS}))
redis.call('EXPIRE', KEYS[1], {_COUNT_SECONDS})
return 1"""


class SharedIndex:
    """The prefixes and the counts of running requests in Valkey. It belongs to the running loop."""

    def __init__(
        self, url: str, fleet: str, local: LocalIndex, timeout: float = 0.5, period: float = 1.0
    ) -> None:
        """Valkey has `timeout` seconds for each answer, and is checked every `period` seconds."""
        self._timeout, self._period = timeout, period
        try:
            pool = BlockingConnectionPool.from_url(url, max_connections=16)
            self._place = urlsplit(url).netloc.rpartition("@")[2] or urlsplit(url).path
        except ValueError:  # Its message may quote a password.
            raise StartupError("index must be a URL such as valkey://HOST:6379") from None
        self._valkey = Valkey.from_pool(pool)
        self._prefix = f"rorqual:{fleet}:".encode()
        self._local = local
        self._name = secrets.token_hex(8)
        self._counts: dict[str, int] = {}
        self._counting = asyncio.Lock()  # Or an older count might overtake a newer one.
        self._epoch: bytes | None = None  # None while Valkey is away.
        self._tasks: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        try:
            async with asyncio.timeout(10 * self._timeout):
                await self._check_server()
                self._epoch = await self._read_epoch()
        except AuthenticationError:
            raise StartupError(f"the index at {self._place} refuses its URL's password") from None
        except ResponseError as error:
            raise StartupError(f"the index at {self._place} cannot be used: {error}") from None
        except (ValkeyError, OSError) as error:
            self._complain(error)
        self._in_background(self._keep())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._valkey.aclose()

    async def note(self, keys: Sequence[Key], worker: str) -> None:
        await self._note([(key, worker, 0) for _, key in keys])

    async def find(self, keys: Sequence[Key]) -> Sightings:
        found = await self._run(_FIND, [self._name_of(key) for _, key in keys]) or ()
        return {worker.decode(): Sighting(keys[at][0], age / 1000) for worker, at, age in found}

    async def count(self, name: str, running: int, limit: int = 0) -> bool:
        """Say how many of a key's requests run here. False if all gateways' pass the limit."""
        self._counts[name] = running
        async with self._counting:
            key = self._prefix + b"running:" + name.encode()
            return bool(await self._run(_COUNT, [key], self._name, running, limit) != 0)

    async def erase(self, selection: Selection) -> None:
        try:
            for tenant in [b""] if selection.ids is None else selection.ids:
                await self._delete(self._name_of(tenant) + b"*")
        except (ValkeyError, OSError) as error:
            raise OSError(f"the index at {self._place} does not answer: {error}") from None

    async def _delete(self, pattern: bytes) -> None:
        cursor = None
        while cursor != 0:
            async with asyncio.timeout(10 * self._timeout):
                cursor, names = await self._valkey.scan(cursor or 0, pattern, 10 * _BATCH)
                if names:
                    await self._valkey.unlink(*names)

    def _name_of(self, key: bytes) -> bytes:
        return self._prefix + b"prefix:" + key.hex().encode()

    async def _check_server(self) -> None:
        """Raise `ResponseError` for a server that answers, but would refuse the index's work."""
        with contextlib.suppress(NoPermissionError):
            if (await self._valkey.info("cluster")).get("cluster_enabled"):
                raise ResponseError("it is in cluster mode, but the index needs a single server")
        names = [self._prefix + b"check:one", self._prefix + b"check:other"]
        await self._command("EVAL", _NOTE, len(names), *names, "", 0, "", 0)

    async def _note(self, entries: Sequence[tuple[bytes, str, float]]) -> None:
        holders = [each for _, worker, age in entries for each in (worker, age)]
        await self._run(_NOTE, [self._name_of(key) for key, _, _ in entries], *holders)

    async def _run(self, script: str, keys: list[bytes], *arguments: object) -> Any:
        if self._epoch is None or not keys:
            return None
        try:
            async with asyncio.timeout(self._timeout):
                return await self._command("EVAL", script, len(keys), *keys, *arguments)
        except (ValkeyError, OSError) as error:
            if self._epoch is not None:
                self._complain(error)
            self._epoch = None
            return None

    async def _command(self, *words: object) -> Any:
        return await self._valkey.execute_command(*words)  # type: ignore[no-untyped-call]

    async def _read_epoch(self) -> bytes:
        """Read a value that changes when Valkey has lost its data."""
        await self._command("SET", key := self._prefix + b"epoch", secrets.token_hex(8), "NX")
        return bytes(await self._command("GET", key) or b"")

    async def _keep(self) -> None:
        refusal: type | None = None  # Each kind is logged once.
        while True:
            await asyncio.sleep(self._period)
            try:
                async with asyncio.timeout(self._timeout):
                    if (epoch := await self._read_epoch()) != self._epoch:
                        await self._check_server()
            except ResponseError as error:
                if refusal != (refusal := type(error)):
                    log.error("the index at %s cannot be used: %s", self._place, error)
                continue
            except (ValkeyError, OSError):
                continue
            if epoch != self._epoch:
                self._epoch = epoch
                log.info("the index at %s is being rebuilt", self._place)
                self._in_background(self._rebuild())
            for name in [name for name, running in self._counts.items() if running]:
                await self.count(name, self._counts[name])

    async def _rebuild(self) -> None:
        entries = self._local.entries()
        while self._epoch and (batch := list(islice(entries, _BATCH))):
            now = time.monotonic()
            await self._note([(key, worker, now - then) for key, worker, then in batch])

    def _in_background(self, work: Any) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _complain(self, error: Exception) -> None:
        reason = str(error) or "it does not answer"
        log.warning("going on without the index at %s: %s", self._place, reason)
