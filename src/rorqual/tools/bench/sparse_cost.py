"""What the operations of `SparseOps` must read and compute. Most are too small to count."""

import math
from typing import Protocol

from rorqual.backends.sparse import Connection, Entries, Ngrams, Pairs, Pool, SparseAttention
from rorqual.backends.weights import Matrix, Tensor


class SparseCost(Protocol):
    tokens: int
    sequences: int
    context: float
    bytes: float
    int8: float
    float32: float
    _selected: float = 0

    def weigh_streams(self, streams: None, connection: Connection) -> None:
        self._multiply(connection.map, self.tokens)

    def select(
        self,
        queries: None,
        weights: None,
        entries: Entries,
        count: int,
        pool: Pool | None = None,
        within: None = None,
    ) -> tuple[None, None]:
        self._selected = min(count, self.context / entries.ratio)
        # A pool may spare later indexers some keys, so this counts no more than it holds.
        keys = min(
            self.context / entries.ratio, pool.blocks * pool.block_size if pool else math.inf
        )
        self.bytes += self.sequences * keys * entries.index_dim * 17 / 32
        return None, None

    def attend_sparse(
        self,
        queries: None,
        kv: None,
        attention: SparseAttention,
        chosen: tuple[Entries, None] | None = None,
    ) -> None:
        window, entries = min(self.context, attention.window), self._selected if chosen else 0
        heads = attention.sinks.shape[0]
        self.float32 += 4 * self.tokens * heads * attention.dim * (window + entries)
        self.bytes += self.sequences * attention.dim * (window * 33 / 32 + entries * 9 / 16)

    def spread_streams(self, x: None, count: int) -> None:
        return None

    def merge_streams(self, streams: None, shares: tuple[float, ...] | None, count: int) -> None:
        return None

    def update_streams(self, streams: None, y: None, weights: None) -> None:
        return None

    def compress(self, x: None, pairs: Pairs) -> None:
        return None

    def cache_entries(self, rows: None, keys: None, entries: Entries) -> None:
        return None

    def cache_window(self, kv: None, attention: SparseAttention) -> None:
        return None

    def look_up(self, ngrams: Ngrams) -> None:
        return None

    def inject(self, streams: None, keys_and_value: None, gain: Tensor, epsilon: float) -> None:
        return None

    def _multiply(self, w: Matrix, rows: int, share_read: float = 1) -> None: ...
