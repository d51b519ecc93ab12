"""Implements `Ops` on tensors. Each method takes a traced node's arguments."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rorqual.backends import weights as stored
from rorqual.backends.blocks import Array
from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.ops import (
    Activation,
    Attention,
    Experts,
    Function,
    LastRows,
    Matrix,
    RmsNorm,
    Rope,
)
from rorqual.backends.recurrent import Convolution, DeltaNet, Mamba
from rorqual.backends.sparse import (
    BlockIndex,
    CompressedKv,
    CompressorState,
    HyperConnection,
    Ngrams,
    Pool,
    SparseAttention,
)
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.contract import Kernels
from rorqual.backends.torch.engram import name_of
from rorqual.backends.torch.formats import ENTRY, INDEX, WINDOW
from rorqual.backends.torch.indexing import PlanKey, range_names
from rorqual.backends.torch.operands import (
    Epilogue,
    Filter,
    HeadNorms,
    Heads,
    KeyRanges,
    Norm,
    Paged,
    Plan,
    Router,
    Rule,
    Sinkhorn,
    Slots,
    Spans,
    Weight,
)
from rorqual.backends.torch.plain.heads import with_rope
from rorqual.backends.torch.weights import Weights

_MOST_SCORES = 1 << 25  # At once. A long context would take gigabytes for a whole step.
_ALIGNED_ROWS = 16


class Pass:
    """Runs operations on the first `rows` rows of a step, which are one `RowSet`."""

    def __init__(
        self,
        kernels: Kernels,
        weights: Weights,
        cache: Cache,
        inputs: Mapping[str, Tensor],
        rows: int,
        late: bool,
    ) -> None:
        self._kernels, self._weights, self._cache = kernels, weights, cache
        self._inputs, self._rows, self._late = inputs, rows, late
        self._angles: dict[tuple[Rope, int], Tensor] = {}

    def embed(self, table: Matrix, scale: float) -> Tensor:
        rows = self._weights[table].look_up(self._each("tokens"))
        return rows if scale == 1 else rows * scale

    def input_embeddings(self, width: int, otherwise: Tensor | None) -> Tensor:
        numbers = self._each("image rows")
        if otherwise is None:
            otherwise = numbers.new_zeros(self._rows, width, dtype=torch.float32)
        if (rows := self._inputs.get("embeddings")) is None:
            return otherwise
        return torch.where(numbers[:, None] >= 0, rows[numbers], otherwise)

    def receive(self, index: int, width: int) -> Tensor:
        return self._each(f"received {index}")

    def send(self, x: Tensor, index: int) -> None:
        """Leave a value for the next stage, with its rows in the step's order."""
        if x.dtype != torch.float32:  # Widened, it could be added up differently there.
            raise TypeError("only float32 values can pass between stages")
        self._inputs[f"outbox {index}"][self._each("step rows")] = x

    def rms_norm(
        self, x: Tensor, gain: stored.Tensor, epsilon: float, residual: Tensor | None
    ) -> Tensor:
        return self._kernels.normalise(x, self._norm(RmsNorm(gain, epsilon)), residual)

    def layer_norm(
        self, x: Tensor, gain: stored.Tensor, bias: stored.Tensor, epsilon: float
    ) -> Tensor:
        norm = Norm(self._weights.vector(gain), epsilon, self._weights.vector(bias))
        return self._kernels.normalise(x, norm, None)

    def group_norm(self, x: Tensor, size: int, gain: stored.Tensor, epsilon: float) -> Tensor:
        norm = Norm(self._weights.vector(gain).view(-1, size), epsilon)
        return self._kernels.normalise(x.unflatten(1, (-1, size)), norm, None).flatten(1)

    def gate(self, x: Tensor, gates: Tensor, function: Function, residual: Tensor | None) -> Tensor:
        return self._kernels.gate(x, gates, function, residual)

    def add(self, x: Tensor, y: Tensor | None, scale: float) -> Tensor:
        total = x.float() if y is None else x.float() + y
        return total if scale == 1 else total * scale

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (x.float() / cap).tanh_().mul_(cap)

    def clamp(self, x: Tensor, least: float, most: float) -> Tensor:
        return x.clamp(least, most)

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return _copied(x[:, first : first + count])

    def gather(self, x: Tensor, order: stored.Tensor) -> Tensor:
        return x.index_select(1, self._weights.constant(order, order.read))

    def concatenate(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([x, y], 1)

    def linear(self, x: Tensor, w: Matrix, scale: float, residual: Tensor | None) -> Tensor:
        return self._kernels.product(x, self._weights[w], Epilogue(scale=scale, residual=residual))

    def activate(self, x: Tensor, w: Matrix, activation: Activation) -> Tensor:
        return self._kernels.product(x, self._weights[w], Epilogue(activation))

    def exact_gelu(self, x: Tensor) -> Tensor:
        return torch.nn.functional.gelu(x)

    def swiglu(self, x: Tensor, gate_up: Matrix, activation: Activation) -> Tensor:
        return self._kernels.product(x, self._weights[gate_up], Epilogue(activation, gated=True))

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        queries = self._cache_heads(qkv, attention.heads, attention, attention.query_norm)
        return self._attend(queries, attention)

    def attend_cached(self, queries: Tensor, attention: Attention, norm: RmsNorm | None) -> Tensor:
        queries = self._cache_heads(queries, attention.heads, attention, norm)
        return self._attend(queries, attention)

    def attend_mla(
        self, queries: Tensor, rope_queries: Tensor, kv: Tensor, attention: Attention
    ) -> Tensor:
        return self._attend(self._cache_mla((queries, rope_queries, kv), attention), attention)

    def cache(self, kv: Tensor, attention: Attention) -> None:
        if attention.mla:  # The kernel wants a query, so the row itself stands in for one.
            rank = attention.mla.norm.gain.shape[0]
            self._cache_mla((_copied(kv[:, :rank]), _copied(kv[:, rank:]), kv), attention)
        else:
            self._cache_heads(kv, 0, attention, None)

    def delay(self, x: Tensor, rows: LastRows) -> Tensor:
        rounded, before = x.bfloat16(), self._each("rows before")
        delayed = torch.where(before[:, None] >= 0, rounded[before].float(), self.recall(rows))
        [kept] = self._cache.views[rows]
        kept[self._each("last rows' pages"), self._each("positions") % rows.count] = rounded
        return delayed

    def recall(self, rows: LastRows) -> Tensor:
        [kept], positions = self._cache.views[rows], self._each("positions")
        found = kept[self._each("pages before"), (positions - 1) % rows.count]
        return found.float().masked_fill(positions[:, None] == 0, 0)

    def mix_experts(
        self,
        x: Tensor,
        experts: Experts,
        scale: float,
        residual: Tensor | None,
        routed_by: Tensor | None,
    ) -> Tensor:
        chosen, shares = self.route(x if routed_by is None else routed_by, experts)
        gate_up, down = self._weights[experts.gate_up], self._weights[experts.down]
        epilogue = Epilogue(experts.activation, experts.gated)
        outputs = run_experts(self._kernels, x, chosen, gate_up, down, epilogue)
        return self._kernels.combine(outputs, shares, scale, residual)

    def route(self, x: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
        def biases() -> Array:
            routing, none = experts.routing, np.zeros(experts.router.outputs)
            both = (routing.bias, routing.image_bias or routing.bias)
            return np.array(
                [self._weights.floats(each) if each else none for each in both], np.float32
            )

        logits = self._kernels.product(x, self._weights[experts.router], Epilogue())
        scales = self._weights.vector(experts.routing.scales) if experts.routing.scales else None
        settings = (experts.routing, experts.top_k, self._weights.constant(experts, biases), scales)
        return self._kernels.route(logits, Router(*settings), self._each("image rows"))

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        weight, bias = self._weights.vector(convolution.weight), convolution.bias
        biases = self._weights.vector(bias) if bias else None
        taps = Filter(weight.view(convolution.weight.shape), biases, convolution.silu)
        [log] = self._cache.views[convolution]
        return self._kernels.convolve(x, taps, log, self._spans())

    def delta_rule(self, qkv: Tensor, gates: Tensor, net: DeltaNet) -> Tensor:
        return self._recur(qkv, gates, net)

    def selective_scan(self, ubc: Tensor, steps: Tensor, mamba: Mamba) -> Tensor:
        return self._recur(ubc, steps, mamba)

    def cache_block_keys(self, keys: Tensor, index: BlockIndex) -> None:
        (pages, offsets), [view] = self._slots(None), self._cache.views[index]
        pages = pages.masked_fill((offsets + 1) % index.size != 0, self._cache.spare)
        rotated = with_rope(keys.float()[:, None], self._rope(index.rope, index.size))
        view[pages, offsets // index.size] = rotated[:, 0]

    def select_blocks(self, queries: Tensor, index: BlockIndex, count: int) -> Tensor:
        heads = with_rope(queries.float().unflatten(1, (-1, index.dim)), self._rope(index.rope))
        keys, finished = self._paged(index, 0), (self._each("positions") + 1) // index.size

        def search(some: slice) -> Tensor:
            own = keys._replace(chunks=keys.chunks[some])
            scores = self._kernels.score_blocks(heads[some], own, finished[some])
            return self._kernels.highest(scores, count)

        return _in_parts(search, len(heads), keys.block_tables.shape[1] * keys.rows.shape[1])

    def attend_selected(
        self, queries: Tensor, attention: Attention, selection: Tensor, size: int
    ) -> Tensor:
        queries = self._cache_heads(queries, attention.heads, attention, attention.query_norm)
        blocks = pad(selection, (0, 1), value=-1)  # Any that is unfinished comes after the others.
        blocks = torch.where(blocks < 0, (self._each("positions")[:, None] + 1) // size, blocks)
        within = torch.arange(size, dtype=torch.int32, device=blocks.device)
        positions = (blocks[..., None] * size + within).flatten(1)
        return self._attend(queries, attention, (size, selection.shape[1]), positions)

    # The rest are DeepSeek-V4.1's.

    def spread_streams(self, x: Tensor, count: int) -> Tensor:
        return x.float().repeat(1, count)

    def weigh_streams(self, streams: Tensor, connection: HyperConnection) -> Tensor:
        raw = self._kernels.product(streams, self._weights[connection.map], Epilogue())
        base, scale = map(self._weights.vector, (connection.base, connection.scale))
        sinkhorn = Sinkhorn(base, scale, connection.rounds, connection.floor, connection.epsilon)
        return self._kernels.weigh_streams(streams, raw, sinkhorn)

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
        paired = second & (self._each("positions") > self._each("attention starts"))
        return pooled.masked_fill(~paired[:, None], 0)

    def cache_entries(self, rows: Tensor, keys: Tensor, compressed: CompressedKv) -> None:
        (pages, offsets), ratio = self._slots(None), compressed.ratio
        place = (pages.masked_fill((offsets + 1) % ratio != 0, self._cache.spare), offsets // ratio)
        angles, views = self._rope(compressed.rope, ratio), self._cache.views[compressed]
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
        packed = kernels.pack(heads, self._rope(compressed.rope), INDEX)
        visible = (self._each("positions")[:, None] + 1) // compressed.ratio
        size = pool.block_size if pool else 1
        width = keys.block_tables.shape[1] * PAGE_TOKENS // compressed.ratio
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

        found = _in_parts(search, len(queries), width)
        if not pool or within is not None:
            return found, None
        return _copied(found[:, :count]), _copied(found[:, count:])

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
            self._rope(attention.rope),
            self._cache.views[attention][0],
            self._ranges(attention.window),
            (self._paged(compressed, 0), selection) if compressed else None,
            attention.scale,
            self._weights.vector(attention.sinks),
        )

    def cache_window(self, kv: Tensor, attention: SparseAttention) -> None:
        packed = self._kernels.pack(kv[:, None], self._rope(attention.rope), WINDOW)
        self._cache.views[attention][0][tuple(self._slots(attention.window))] = packed[:, 0]

    def look_up(self, ngrams: Ngrams) -> Tensor:
        """Give the rows that the host has fetched."""
        return self._each(name_of(ngrams))

    def inject(
        self, streams: Tensor, keys_and_value: Tensor, norm: RmsNorm, residual: Tensor | None
    ) -> Tensor:
        values = self._kernels.inject(streams, keys_and_value, self._norm(norm))
        values = values.masked_fill(self._each("image rows")[:, None] >= 0, 0)
        return values if residual is None else residual + values

    def _cache_heads(
        self, qkv: Tensor, heads: int, attention: Attention, query_norm: RmsNorm | None
    ) -> Tensor:
        """Cache any keys and values that follow so many queries, and give those."""
        norms = HeadNorms(*(each and self._norm(each) for each in (query_norm, attention.key_norm)))
        if attention.value_epsilon is not None:
            dim = attention.head_dim
            ones = self._weights.constant(("ones", dim), lambda: np.ones(dim, np.float32))
            norms = norms._replace(value=Norm(ones, attention.value_epsilon))
        angles = self._rope(attention.rope) if attention.rope else None
        place = (self._heads(attention), self._slots(attention.window))
        return self._kernels.cache_heads(qkv, heads, angles, norms, *place)

    def _attend(
        self,
        queries: Tensor,
        attention: Attention,
        selection: tuple[int, int] | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        if attention.position_scale:
            beta, period = attention.position_scale
            factors = 1 + beta * (1 + self._each("positions") // period).float().log()
            queries = (queries * factors[:, None, None]).to(queries.dtype)
        inputs, key = self._inputs, PlanKey.of(attention, selection, self._rows)
        ranges = self._ranges(attention.window, selection)._replace(selected=selected)
        order = inputs["order" if self._rows == len(inputs["order"]) else "read order"]
        capacity = key.limits(self._kernels, ranges.block_tables.shape[1]).slots
        plan = Plan(order, inputs[f"work {key}"], inputs[f"slots {key}"], capacity)
        sinks = self._weights.vector(attention.sinks) if attention.sinks else None
        settings = (attention.scale, sinks, key.shape.value_dim)
        return self._kernels.attend(queries, self._heads(attention), ranges, plan, *settings)

    def _recur(self, x: Tensor, gates: Tensor, layer: DeltaNet | Mamba) -> Tensor:
        vector, (states, log) = self._weights.vector, self._cache.views[layer]
        rule = Rule(layer.key_heads, vector(layer.log_rates), vector(layer.step_bias))
        if isinstance(layer, Mamba):
            rule = rule._replace(skip=vector(layer.skip), step_limits=layer.step_limits)
        return self._kernels.recur(torch.cat([x, gates], 1), rule, states, log, self._spans())

    def _spans(self) -> Spans:
        names = ("spans", "order", "chunks", "positions", "snapshots")
        return Spans(*(self._inputs[name] for name in names))

    def _heads(self, attention: Attention) -> Heads:
        rows, *scales = self._cache.views[attention]
        return Heads(rows, scales[0] if scales else None)

    def _paged(self, state: CompressedKv | BlockIndex, which: int) -> Paged:
        rows = self._cache.views[state][which]
        return Paged(rows, self._inputs["block tables"], self._each("chunks"))

    def _each(self, name: str) -> Tensor:
        """Give the step's array of this name, for this pass's rows."""
        return self._inputs[name][: self._rows]

    def _cache_mla(self, rows: tuple[Tensor, Tensor, Tensor], attention: Attention) -> Tensor:
        assert attention.mla
        assert attention.rope
        norm, angles = self._norm(attention.mla.norm), self._rope(attention.rope)
        place = (self._heads(attention), self._slots(attention.window))
        return self._kernels.cache_mla(rows, angles, norm, attention.mla.interleaved, *place)

    def _slots(self, window: int | None) -> Slots:
        return Slots(self._each("window pages" if window else "pages"), self._each("offsets"))

    def _ranges(self, window: int | None, selection: tuple[int, int] | None = None) -> KeyRanges:
        tables = self._inputs["window tables" if window else "block tables"]
        begins, ends = map(self._each, range_names(window, selection))
        if self._late:
            begins = begins.maximum(self._each("late begins"))
        return KeyRanges(tables, self._each("chunks"), begins, ends)

    def _norm(self, norm: RmsNorm) -> Norm:
        return Norm(self._weights.vector(norm.gain), norm.epsilon)

    def _rope(self, rope: Rope, every: int = 1) -> Tensor:
        """Give RoPE's cosines and then sines, at the start of each row's group of `every`."""
        if (rope, every) not in self._angles:
            places = [self._each("positions")]
            if every > 1:
                places = [places[0] // every * every]
            if rope.planar:
                width = self._each("tokens").clamp(min=1)
                places = [places[0] // width, places[0] % width]
            rates = self._weights.constant(rope, lambda: np.array(rope.frequencies, np.float32))
            if rope.axes:
                axes = self._weights.constant(rope.axes, lambda: np.array(rope.axes, np.int32))
                angles = self._each("rope positions")[:, axes].float() * rates
            else:
                angles = torch.cat([each[:, None].float() * rates for each in places], 1)
            self._angles[rope, every] = torch.cat([angles.cos(), angles.sin()], 1) * rope.amplitude
        return self._angles[rope, every]


def run_experts(
    kernels: Kernels, x: Tensor, chosen: Tensor, gate_up: Weight, down: Weight, epilogue: Epilogue
) -> Tensor:
    """Give a row for each choice of an expert. A choice of -1 is not computed."""
    groups = kernels.group(chosen, down.maps)
    hidden = kernels.grouped_product(x, gate_up, groups, epilogue)
    return kernels.grouped_product(hidden, down, groups, Epilogue())


def _in_parts(search: Callable[[slice], Tensor], rows: int, scores: int) -> Tensor:
    """Search for a few rows at a time, each of which has so many scores."""
    step = max(_MOST_SCORES // scores // _ALIGNED_ROWS, 1) * _ALIGNED_ROWS
    return torch.cat([search(slice(at, at + step)) for at in range(0, rows, step)])


def _copied(x: Tensor) -> Tensor:
    """Make some columns contiguous. A view of one row would count as that, but be misaligned."""
    return x.clone(memory_format=torch.contiguous_format)
