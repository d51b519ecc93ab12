"""The stack of tiers, nearest first. All its calls return at once and work on other threads."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple, Self

from rorqual.core.errors import StartupError
from rorqual.core.metadata import MetadataStore
from rorqual.core.options import StoreOptions
from rorqual.core.request import Scope
from rorqual.core.service import TierStats
from rorqual.store.catalog import Catalog
from rorqual.store.daemon_executor import DaemonExecutor
from rorqual.store.erasure import Erasures
from rorqual.store.faults import Faults
from rorqual.store.keys import Chain
from rorqual.store.metadata import PATIENCE, StoredMetadata
from rorqual.store.purging.registry import Server
from rorqual.store.purging.watcher import PurgeWatcher
from rorqual.store.record import MAX_BLOCKS
from rorqual.store.tier_executor import TierExecutor
from rorqual.store.tier_io import Extent, Source, TierIo
from rorqual.store.tiers import default_location, direct, open_tier

RECORD_BYTES = 8 << 20  # Large enough to read at a disk's full rate, small enough to read whole.
STRIPE_BYTES = 5 << 18  # Of a record that is read a few layers at a time. Each read has its cost.

Write = Future[list[Extent]]  # It gives the records that one tier then has of what was saved.


@dataclass(frozen=True, slots=True)
class Geometry:
    """What a model's KV looks like to the store."""

    numerics_id: str
    block_tokens: int
    block_bytes: int
    sparse: bool = False  # Only some blocks are stored, so each is a record of its own.

    @property
    def segment(self) -> int:
        """The most blocks in a record."""
        return 1 if self.sparse else max(1, min(RECORD_BYTES // self.block_bytes, MAX_BLOCKS))


@dataclass(eq=False)
class Lookup:
    written_before: int
    done: Future[None] = field(init=False)
    extents: list[Extent] = field(default_factory=list)  # Grows as each tier answers.


class _Workers(NamedTuple):
    """A store's threads, with what they keep. Several engines may share them."""

    erasures: Erasures
    metadata: MetadataStore
    executors: dict[TierIo, TierExecutor]
    finders: DaemonExecutor

    @classmethod
    def start(cls, tier_ios: Sequence[TierIo], naming_key: bytes) -> Self:
        erasures, server = Erasures(), Server.new()
        executors = {each: TierExecutor(each, naming_key, erasures, server) for each in tier_ios}
        metadata = StoredMetadata(list(executors.values()), erasures)
        watchers = [executor.watcher for executor in executors.values()]
        erasures.sources += watchers
        PurgeWatcher.start(watchers)
        return cls(erasures, metadata, executors, DaemonExecutor(16))


class Store:
    """The KV store. With no tiers it keeps no KV, and keeps metadata only in memory."""

    def __init__(
        self,
        tier_ios: Sequence[TierIo] = (),
        retention: float = StoreOptions().retention,
        naming_key: bytes = b"",
        workers: _Workers | None = None,
    ) -> None:
        self.tier_ios, self._retention, self._naming_key = tier_ios, retention, naming_key
        self._workers = workers or _Workers.start(tier_ios, naming_key)
        self.erasures, self.metadata, self._executors, self._finders = self._workers

    @classmethod
    def open(cls, options: StoreOptions) -> Self:
        locations = (default_location(),) if options.locations is None else options.locations
        if locations and len(options.sizes) not in (0, 1, len(locations)):
            raise StartupError(
                f"give one store-size, or one for each store: not {len(options.sizes)} "
                f"for {len(locations)}"
            )
        tiers = [open_tier(location) for location in locations]
        if len({tier.location for tier in tiers}) < len(tiers):
            raise StartupError("the same store is given twice")
        cipher = None
        if options.key_file:
            from rorqual.store.cipher import Cipher  # Slow to import.

            cipher = Cipher(options.key_file)
        tier_ios = []
        for index, tier in enumerate(tiers):
            size = options.sizes[index % len(options.sizes)] if options.sizes else None
            faults = Faults(tier.location)
            catalog = Catalog(tier, faults, size=size, daily_writes=options.daily_writes)
            probers = DaemonExecutor(16) if tier.kind == "s3" else None
            tier_ios.append(TierIo(tier, catalog, faults, cipher, probers))
        return cls(tier_ios, options.retention, cipher.naming_key if cipher else b"")

    def __len__(self) -> int:
        return len(self._executors)

    @property
    def summary(self) -> str:
        places = " then ".join(tier_io.tier.location for tier_io in self.tier_ios)
        kind = "encrypted store" if self._naming_key else "store"
        return f"{kind} in {places}" if self else "no store"

    def prepare_to_load(self) -> int:
        """Get ready for a quick first load. Give the most bytes that it could bring."""
        self._finders.start(min(len(self), 1))
        for executor in self._executors.values():
            executor.readers.start(executor.reader_count)
        stored = [(each.tier.kind, each.catalog.stored_bytes) for each in self.tier_ios]
        if any(kind == "directory" and size > RECORD_BYTES for kind, size in stored):
            direct.prepare_buffers()
        return max((size for _, size in stored), default=0)

    def look_up(
        self, geometry: Geometry, scope: Scope, tokens: Sequence[int], patience: float
    ) -> Lookup:
        """Find a prefix by record headers, in the tiers that answer within `patience` seconds."""

        def find() -> None:
            chain_in = _chains(geometry, scope, tokens)
            for tier_io, executor in self._answering(patience / 2):
                covered = lookup.extents[-1].end if lookup.extents else 0
                if covered < len(tokens) // geometry.block_tokens and (chain := chain_in(executor)):
                    found = tier_io.find(chain, geometry.segment, covered)
                    lookup.extents = lookup.extents + [e for e in found if e.end > covered]

        lookup = Lookup(self._written_bytes())
        lookup.done = self._finders.submit(find)
        return lookup

    def look_up_last(
        self,
        geometry: Geometry,
        scope: Scope,
        tokens: Sequence[int],
        patience: float,
        needs: Callable[[int], int],
        after: int,
    ) -> Lookup:
        """Find sparse blocks [needs(end), end) in one tier, for the last `end` beyond `after`."""

        def find() -> None:
            chain_in, best = _chains(geometry, scope, tokens), after
            for tier_io, executor in self._answering(patience / 2):
                if not (chain := chain_in(executor)):
                    continue
                end = len(chain.keys)
                while end > best:
                    first = needs(end)
                    found = tier_io.find(chain.cut(first, end), 1)
                    if first + len(found) == end:
                        lookup.extents = [replace(e, first=first + e.first) for e in found]
                        best = end
                    end = first + len(found)  # No run can span the block that is missing.

        lookup = Lookup(self._written_bytes())
        lookup.done = self._finders.submit(find)
        return lookup

    def wrote_since(self, lookup: Lookup) -> bool:
        return self._written_bytes() > lookup.written_before

    def seconds_to_load(self, extents: Sequence[Extent]) -> float:
        readers = min(self._executors[extents[0].tier_io].reader_count, len(extents))
        return sum(each.tier_io.latency.seconds_to_read(each.size) for each in extents) / readers

    def load(
        self, extent: Extent, first: int, sink: Callable[[list[memoryview]], bool]
    ) -> Future[bool]:
        """Load the extent's blocks from `first` on, and give True once `sink` has taken them."""

        def read() -> bool:
            sections = extent.tier_io.read(extent, first)
            return sections is not None and sink(sections)

        return self._executors[extent.tier_io].readers.submit(read)

    def stripes(self, extents: Sequence[Extent], layers: int) -> list[range]:
        """Divide the layers into runs, each of which is worth a read of its own from these records.

        The first is short, since nothing is computed until it has come, and each next is longer.
        A bucket's records are read whole, since it takes long to answer, and charges for each call.
        """
        near = all(each.tier_io.tier.kind == "directory" for each in extents)
        reads = max(each.size for each in extents) // STRIPE_BYTES if near else 0
        count = max(min(reads, layers), 1)
        cuts = [i + (layers - count) * i**2 // count**2 for i in range(count + 1)]
        return [range(*each) for each in pairwise(cuts)]

    def layer_loader(
        self, extent: Extent, first: int, sink: Callable[[int, list[memoryview]], bool]
    ) -> Callable[[range], Future[bool]]:
        """Give a function that is like `load` for a run of layers. `sink` is told the first."""
        reader = extent.tier_io.layer_reader(extent, first)

        def read(layers: range) -> bool:
            sections = reader(layers)
            return sections is not None and sink(layers.start, sections)

        return lambda layers: self._executors[extent.tier_io].readers.submit(read, layers)

    def count_hit(self, extent: Extent, tokens: int) -> None:
        self._executors[extent.tier_io].hit_tokens += tokens

    def save(
        self,
        geometry: Geometry,
        scope: Scope,
        tokens: Sequence[int],
        source: Source,
        retention: float | None,
        reused: int | None,
        first: int = 0,
    ) -> list[Write]:
        """Give every tier what it lacks, so a hit in a far tier also fills the near ones.

        Sparse blocks may start at `first`, from which `source` and `reused` then count.
        """
        chain_in, permit = _chains(geometry, scope, tokens), self.erasures.permit(scope.tenant)
        keep_for = self._retention if retention is None else retention

        def write(executor: TierExecutor) -> list[Extent]:
            if not (permit.valid and (chain := chain_in(executor))):
                return []
            chain, allowed = chain.cut(first), partial(executor.may_write, permit)
            return executor.tier_io.save(chain, geometry.segment, source, keep_for, reused, allowed)

        executors = self._executors.values() if keep_for > 0 else ()
        writes = (each.write(partial(write, each), 8 * len(tokens)) for each in executors)
        return list(filter(None, writes))

    def delete(self, writes: Sequence[Write], block: int) -> None:
        """Delete the records that these writes gave one sparse block, once they have ended."""

        def delete_from(write: Write) -> None:
            records = [] if write.cancelled() or write.exception() else write.result()
            for each in (record for record in records if record.first == block):
                self._executors[each.tier_io].write(partial(each.tier_io.delete, each.name), 0)

        for write in writes:
            write.add_done_callback(delete_from)

    def flush(self) -> list[Future[None]]:
        """Give futures that end with the writes so far. A tier that has become slow is left out."""
        writes = (executor.write(lambda: None, 0) for _, executor in self._answering(PATIENCE))
        return list(filter(None, writes))

    def stats(self) -> list[TierStats]:
        seen = Counter({"memory": 1})  # The engine's own pages are the first of that kind.
        stats = []
        for tier_io, executor in self._executors.items():
            seen[kind := tier_io.tier.kind] += 1
            stats.append(
                TierStats(
                    name=kind if seen[kind] == 1 else f"{kind}{seen[kind]}",
                    hit_tokens=executor.hit_tokens,
                    read_bytes=tier_io.latency.read_bytes,
                    read_seconds=tier_io.latency.read_seconds,
                    written_bytes=tier_io.written_bytes,
                    stored_bytes=tier_io.catalog.stored_bytes,
                    faults=tier_io.faults.counts(),
                )
            )
        return stats

    def close(self) -> None:
        """Finish the writes, for as long as they make progress."""
        for executor in self._executors.values():
            executor.close()
        self._finders.shutdown()
        self.erasures.close()

    def _answering(self, seconds: float) -> Iterator[tuple[TierIo, TierExecutor]]:
        """Yield the tiers that have lately answered within this time, nearest first."""
        return (pair for pair in self._executors.items() if pair[0].latency.seconds() <= seconds)

    def _written_bytes(self) -> int:
        return sum(tier_io.written_bytes for tier_io in self.tier_ios)


class SharedStore(Store):
    """A store as one of several engines uses it. Its owner closes it and reports its figures."""

    def __init__(self, owned: Store) -> None:
        super().__init__(owned.tier_ios, owned._retention, owned._naming_key, owned._workers)

    def stats(self) -> list[TierStats]:
        return []

    def close(self) -> None:
        for executor in self._executors.values():
            executor.finish_writes()


def _chains(
    geometry: Geometry, scope: Scope, tokens: Sequence[int]
) -> Callable[[TierExecutor], Chain | None]:
    """Give a function for the tokens' keys in a tier, which has none while it is out of reach."""
    chain = cache(partial(Chain.of, geometry.numerics_id, scope, tokens, geometry.block_tokens))
    return lambda executor: (
        None if (secret := executor.secret(scope.tenant)) is None else chain(secret)
    )
