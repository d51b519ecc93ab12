"""Implements `SparseOps` by noting calls to the functions of csrc/ops/sparse.h."""

from rorqual.backends.cpu.calls import Call, Recorder, Value
from rorqual.backends.cpu.packing import Packing
from rorqual.backends.sparse import Connection, Entries, Ngrams, Pairs, Pool, SparseAttention
from rorqual.backends.weights import Tensor


class SparseRecording(Recorder):
    def spread_streams(self, x: Value, count: int) -> Value:
        return self._note("spread_streams", Value(count * x.width), x.as_floats())

    def weigh_streams(self, streams: Value, connection: Connection) -> Value:
        raw = self._product(streams.as_floats(), Packing(connection.map, None)).as_floats()
        settings = (connection.rounds, connection.floor, connection.epsilon)
        arguments = (streams, raw, connection.base, connection.scale, *settings)
        return self._note("weigh_streams", Value(raw.width), *arguments)

    def merge_streams(self, streams: Value, shares: Value | tuple[float, ...], count: int) -> Value:
        by = (shares.as_floats(), ()) if isinstance(shares, Value) else (None, shares)
        return self._note("merge_streams", Value(streams.width // count), streams.as_floats(), *by)

    def update_streams(self, streams: Value, y: Value, weights: Value) -> Value:
        rows = (each.as_floats() for each in (streams, y, weights))
        return self._note("update_streams", Value(streams.width), *rows)

    def compress(self, x: Value, pairs: Pairs) -> Value:
        return self._note("compress", Value(pairs.dim), x.as_floats(), pairs)

    def cache_entries(self, rows: Value, keys: Value, entries: Entries) -> None:
        angles = self._turns(entries.rope, entries.ratio)
        self.calls.append(
            Call("cache_entries", (rows.as_floats(), keys.as_floats(), angles, entries), None)
        )

    def select(
        self,
        queries: Value,
        weights: Value,
        entries: Entries,
        count: int,
        pool: Pool | None = None,
        within: Value | None = None,
    ) -> tuple[Value, Value | None]:
        made = Value(pool.blocks, floats=True) if pool and not within else None
        rows = (queries.as_floats(), weights.as_floats(), self._turns(entries.rope))
        pooling = (made, within, pool.block_size if pool else 1)
        return self._note("select", Value(count, floats=True), *rows, entries, *pooling), made

    def attend_sparse(
        self,
        queries: Value,
        kv: Value,
        attention: SparseAttention,
        chosen: tuple[Entries, Value] | None = None,
    ) -> Value:
        rows = (queries.as_floats(), kv.as_floats(), self._turns(attention.rope))
        entries, selection = chosen or (None, None)
        settings = (attention, attention.scale, attention.sinks, entries, selection)
        return self._note("attend_sparse", Value(queries.width), *rows, *settings)

    def cache_window(self, kv: Value, attention: SparseAttention) -> None:
        rows = (None, None, kv.as_floats(), self._turns(attention.rope))
        self.calls.append(Call("attend_sparse", (*rows, attention, 0.0, (), None, None), None))

    def look_up(self, ngrams: Ngrams) -> Value:
        # Rows depend on the tokens alone, so the disk can fetch them while earlier layers run.
        self.calls.insert(0, Call("prefetch", (ngrams,), None))
        return self._note("look_up", Value(len(ngrams.moduli) * ngrams.dim), ngrams)

    def inject(self, streams: Value, keys_and_value: Value, gain: Tensor, epsilon: float) -> Value:
        rows = (streams.as_floats(), keys_and_value.as_floats())
        return self._note("inject", Value(streams.width), *rows, gain, epsilon)
