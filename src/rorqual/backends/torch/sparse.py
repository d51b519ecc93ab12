"""Implements DeepSeek-V4.1's part of `Ops` on tensors."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from rorqual.backends import weights as stored
from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.sparse import (
    CompressedKv,
    CompressorState,
    HyperConnection,
    Ngrams,
    Pool,
    SparseAttention,
)
from rorqual.backends.torch import formats
from rorqual.backends.torch.engram import name_of
from rorqual.backends.torch.formats import ENTRY, INDEX, WINDOW
from rorqual.backends.torch.operands import Balancing, Ending, Norm, Paged
from rorqual.backends.torch.view import View

_MOST_SCORES = 1 << 25  # At once. A long context would take gigabytes for a whole step.
_ALIGNED_ROWS = 16


class SparsePass(View):
    def spread_streams(self, x: Tensor, count: int) -> Tensor:
        return x.float().repeat(1, count)

    def weigh_streams(self, streams: Tensor, connection: HyperConnection) -> Tensor:
        raw = self._kernels.product(streams, self._weights[connection.map], Ending())
        base, scale = map(self._weights.vector, (connection.base, connection.scale))
        balancing = Balancing(base, scale, connection.rounds, connection.floor, connection.epsilon)
        return self._kernels.weigh_streams(streams, raw, balancing)

    def merge_streams(
        self, streams: Tensor, shares: Tensor | tuple[float, ...], count: int
    ) -> Tensor:
        factors = shares if isinstance(shares, tuple) else shares[:, :count].chunk(count, 1)
        first, *rest = (x * factors[i] for i, x in enumerate(streams.chunk(count, 1)))
        return sum(rest, first)  # In order, which a reduction would not promise.

    def update_streams(self, streams: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        count = streams.shape[1] // y.shape[1]
        gains, *mix = weights[:, count:, None].chunk(count + 1, 1)
        terms = (x[:, None] * row for x, row in zip(streams.chunk(count, 1), mix, strict=True))
        return sum(terms, gains * y[:, None]).flatten(1)

    def compress(self, x: Tensor, state: CompressorState) -> Tensor:
        [waiting], (pages, offsets) = self._cache.views[state], self._slots(state.window)
        second = offsets % 2 == 1
        waiting[pages.masked_fill(second, self._cache.window_spare), offsets // 2] = x
        (a, a_gate), (b, b_gate) = waiting[pages, offsets // 2].chunk(2, 1), x.chunk(2, 1)
        pooled = a * (a_gate - b_gate).sigmoid() + b * (b_gate - a_gate).sigmoid()
        paired = second & (self._each("positions") > self._each("horizons"))
        return pooled.masked_fill(~paired[:, None], 0)

    def cache_entries(self, rows: Tensor, keys: Tensor, compressed: CompressedKv) -> None:
        (pages, offsets), ratio = self._slots(None), compressed.ratio
        place = (pages.masked_fill((offsets + 1) % ratio != 0, self._cache.spare), offsets // ratio)
        angles, views = self._turns(compressed.rope, ratio), self._cache.views[compressed]
        for view, x, form in zip(views, (rows, keys), (ENTRY, INDEX), strict=True):
            view[place] = self._kernels.pack(x[:, None], angles, form)[:, 0]

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        compressed: CompressedKv,
        count: int,
        pool: Pool | None,
        within: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        kernels, keys = self._kernels, self._paged(compressed, 1)
        heads = queries.unflatten(1, (-1, compressed.index_dim))
        packed = kernels.pack(heads, self._turns(compressed.rope), INDEX)
        visible = (self._each("positions")[:, None] + 1) // compressed.ratio
        size = pool.block_size if pool else 1
        width = keys.tables.shape[1] * PAGE_TOKENS // compressed.ratio
        numbers = torch.arange(max(width, size), dtype=torch.int32, device=queries.device)

        def search(some: slice) -> Tensor:
            asked = numbers[None, :width]
            if within is not None:  # A block of -1 gives numbers below 0.
                asked = (within[some, : -(-width // size), None] * size + numbers[:size]).flatten(1)
            asked = torch.where((asked >= 0) & (asked < visible[some]), asked, -1)
            own = keys._replace(chunks=keys.chunks[some])
            scores = kernels.score(packed[some], weights[some], own, asked)
            places = kernels.highest(scores, count)
            if within is not None:
                return asked.gather(1, places.clamp(min=0).long()).masked_fill(places < 0, -1)
            if not pool:
                return places
            best = pad(scores, (0, -width % size), value=-math.inf).unflatten(1, (-1, size)).amax(2)
            newest = numbers[: best.shape[1]] == (visible[some] - 1) // size  # It is always in.
            blocks = kernels.highest(best.masked_fill(newest, math.inf), pool.blocks)
            return torch.cat([places, blocks], 1)

        step = max(_MOST_SCORES // width // _ALIGNED_ROWS, 1) * _ALIGNED_ROWS
        found = torch.cat([search(slice(at, at + step)) for at in range(0, len(queries), step)])
        if not pool or within is not None:
            return found, None
        # Copies, since a view of one row would count as contiguous but be misaligned.
        copy = partial(Tensor.clone, memory_format=torch.contiguous_format)
        return copy(found[:, :count]), copy(found[:, count:])

    def attend_sparse(
        self,
        queries: Tensor,
        kv: Tensor,
        attention: SparseAttention,
        compressed: CompressedKv | None,
        selection: Tensor,
    ) -> Tensor:
        self.cache_window(kv, attention)
        return self._kernels.attend_sparse(
            queries,
            self._turns(attention.rope),
            self._cache.views[attention][0],
            self._sight(attention.window),
            (self._paged(compressed, 0), selection) if compressed else None,
            attention.scale,
            self._weights.vector(attention.sinks),
        )

    def cache_window(self, kv: Tensor, attention: SparseAttention) -> None:
        packed = self._kernels.pack(kv[:, None], self._turns(attention.rope), WINDOW)
        self._cache.views[attention][0][tuple(self._slots(attention.window))] = packed[:, 0]

    def look_up(self, ngrams: Ngrams) -> Tensor:
        """The host has fetched the rows."""
        return formats.unpack(self._each(name_of(ngrams)), ngrams.dim, WINDOW).flatten(1)

    def inject(
        self, streams: Tensor, keys_and_value: Tensor, gain: stored.Tensor, epsilon: float
    ) -> Tensor:
        norm = Norm(self._weights.vector(gain), epsilon)
        injected = self._kernels.inject(streams, keys_and_value, norm)
        return torch.where(self._each("given")[:, None] >= 0, streams, injected)

    def _paged(self, compressed: CompressedKv, which: int) -> Paged:
        rows = self._cache.views[compressed][which]
        return Paged(rows, self._inputs["tables"], self._each("chunks"))
