"""Lowers a traced graph to nodes that call the native operations of csrc/ops/."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rorqual.backends.cpu._native import BLOCK, Format, Function, KvFormat
from rorqual.backends.cpu.packing import Packing
from rorqual.backends.ops import (
    Activation,
    Attention,
    Experts,
    LastRows,
    MarkovHead,
    Matrix,
    Outputs,
    RmsNorm,
    Rope,
    Tensor,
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
from rorqual.backends.tracer import Graph, Node, Value, find
from rorqual.core.options import WeightFormat

# The format of most matrices, and of the vocabulary's, whose errors go straight into the logits.
_TARGETS = {
    "stored": (None, None),
    "q8": (Format.Q8_BOUNDED, Format.Q8),
    "q4": (Format.Q4_BOUNDED, Format.Q6),
}


@dataclass(eq=False)
class Buffer(Value):
    """A lowered value. Its readers say whether they need it as floats or as 8-bit blocks.

    The producer writes those forms itself, which fuses quantisation into norms and gated MLPs.
    """

    width: int
    rows_per_token: int = 1
    floats: bool = False
    blocks: bool = False

    def as_floats(self) -> "Buffer":
        self.floats = True
        return self

    def as_input_of(self, packing: Packing) -> "Buffer":
        self.floats |= not all(packing.reads_blocks)
        self.blocks |= any(packing.reads_blocks)
        return self


class Lowering:
    """Builds `nodes`, each of which names a method of `_native.Program`.

    It has a method for each operation of `Ops`, which takes the traced node's arguments.
    """

    def __init__(
        self,
        weights: WeightFormat,
        kv: KvFormat,
        vocab_size: int,
        *,
        target: "Lowering | None" = None,
    ) -> None:
        """A drafter's graph may read the values of its `target`, and shares its packed matrices."""
        self._targets, self.kv, self.vocab_size = _TARGETS[weights], kv, vocab_size
        self.weights = weights
        self._angles: dict[tuple[Rope, int], Buffer] = {}
        self.buffers: dict[Value, Any] = dict(target.buffers) if target else {}
        self._shared: dict[Matrix, Packing] = {}
        if target:
            self._shared = target._shared | {each.matrix: each for each in target.packings}
        self.nodes: Graph = []

    @property
    def packings(self) -> list[Packing]:
        return find(Packing, self.nodes)

    @property
    def widths(self) -> dict[Value, int]:
        return {value: buffer.width for value, buffer in self.buffers.items() if buffer}

    def lower(self, graph: Graph) -> None:
        for node in graph:
            arguments = (self.buffers[a] if isinstance(a, Value) else a for a in node.arguments)
            out = getattr(self, node.name)(*arguments)
            self.nodes[-1].writes_state = node.writes_state  # Any before it prepare its inputs.
            outs = out if isinstance(out, tuple) else (out,)
            self.buffers.update(zip(node.results, outs, strict=True))

    # A program ends with one of the next three.

    def sample(self, logits: Value) -> None:
        """Choose tokens, unless a pooling model has put its vector in the place of the logits."""
        rows = self.buffers[logits].as_floats()
        self.nodes.append(Node("sample" if rows.width == self.vocab_size else "hand_out", (rows,)))

    def draft(self, outputs: Outputs[Value], markov: MarkovHead) -> None:
        logits, final = (self.buffers[each].as_floats() for each in (outputs.logits, outputs.final))
        table, head = self._packing(markov.table), self._packing(markov.head)
        scratch = (Buffer(markov.table.inputs).as_input_of(head), Buffer(logits.width, floats=True))
        block = (logits, final, len(markov.temperatures))
        self.nodes.append(Node("draft", (*block, table, head, markov.confidence, *scratch)))

    def emit(self, values: Iterable[Value]) -> None:
        """Hand every row of these values to the caller."""
        for value in values:
            self.nodes.append(Node("emit", (self.buffers[value].as_floats(),), writes_state=True))

    # A stage of a pipeline begins and ends with these.

    def receive(self, index: int, width: int) -> Buffer:
        return self._add("receive", Buffer(width), index)

    def send(self, x: Buffer, index: int) -> None:
        self.nodes.append(Node("emit", (x.as_floats(),)))

    # The operations of csrc/ops/ops.h.

    def embed(self, table: Matrix, scale: float) -> Buffer:
        return self._add("embed", Buffer(table.inputs), self._packing(table), scale)

    def input_embeddings(self, width: int, otherwise: Buffer | None) -> Buffer:
        return self._add("input_embeddings", Buffer(width), otherwise and otherwise.as_floats())

    def rms_norm(self, x: Buffer, gain: Tensor, epsilon: float, residual: Buffer | None) -> Buffer:
        base = residual and residual.as_floats()
        return self._add("rms_norm", Buffer(x.width), x.as_floats(), gain, epsilon, base)

    def layer_norm(self, x: Buffer, gain: Tensor, bias: Tensor, epsilon: float) -> Buffer:
        return self._add("layer_norm", Buffer(x.width), x.as_floats(), gain, bias, epsilon)

    def group_norm(self, x: Buffer, size: int, gain: Tensor, epsilon: float) -> Buffer:
        return self._add("group_norm", Buffer(x.width), x.as_floats(), size, gain, epsilon)

    def gate(self, x: Buffer, gates: Buffer, function: str, residual: Buffer | None) -> Buffer:
        rows, base = (x.as_floats(), gates.as_floats()), residual and residual.as_floats()
        return self._add("gate", Buffer(x.width), *rows, Function[function], base)

    def add(self, x: Buffer, y: Buffer | None, scale: float) -> Buffer:
        return self._add("add", Buffer(x.width), x.as_floats(), y and y.as_floats(), scale)

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        return self._add("soft_cap", Buffer(x.width), x.as_floats(), cap)

    def clamp(self, x: Buffer, least: float, most: float) -> Buffer:
        return self._add("clamp", Buffer(x.width), x.as_floats(), least, most)

    def columns(self, x: Buffer, first: int, count: int) -> Buffer:
        return self._add("columns", Buffer(count), x.as_floats(), first)

    def gather(self, x: Buffer, order: Tensor) -> Buffer:
        return self._add("gather", Buffer(order.shape[0]), x.as_floats(), order)

    def concatenate(self, x: Buffer, y: Buffer) -> Buffer:
        return self._add("concatenate", Buffer(x.width + y.width), x.as_floats(), y.as_floats())

    def linear(self, x: Buffer, w: Matrix, scale: float, residual: Buffer | None) -> Buffer:
        return self._product(x, self._packing(w), scale, residual)

    def activate(self, x: Buffer, w: Matrix, activation: Activation) -> Buffer:
        return self._product(x, self._packing(w), activation=activation)

    def exact_gelu(self, x: Buffer) -> Buffer:
        return self._add("exact_gelu", Buffer(x.width), x.as_floats())

    def swiglu(self, x: Buffer, gate_up: Matrix, activation: Activation) -> Buffer:
        return self._product(x, self._packing(gate_up, gated=True), activation=activation)

    def attend(self, qkv: Buffer, attention: Attention) -> Buffer:
        heads, dim = attention.heads, attention.head_dim
        # Heads that are not whole blocks are gathered as floats before they are quantised.
        out = Buffer(heads * dim, floats=dim % BLOCK != 0)
        return self._add("attend", out, *self._attend(qkv, attention, heads, attention.query_norm))

    def attend_cached(self, queries: Buffer, attention: Attention, norm: RmsNorm | None) -> Buffer:
        out = Buffer(queries.width, floats=attention.head_dim % BLOCK != 0)
        return self._add("attend", out, *self._attend(queries, attention, attention.heads, norm))

    def attend_selected(
        self, queries: Buffer, attention: Attention, selection: Buffer, size: int
    ) -> Buffer:
        out = Buffer(queries.width, floats=attention.head_dim % BLOCK != 0)
        rows = (queries.as_floats(), self._rope(attention.rope) if attention.rope else None)
        shape = (attention.heads, attention.kv_heads, attention.head_dim, attention.scale, self.kv)
        settings = (attention, attention.query_norm, selection.as_floats(), size)
        return self._add("attend_selected", out, *rows, *shape, *settings)

    def cache(self, kv: Buffer, attention: Attention) -> None:
        if attention.mla:
            arguments = (None, None, None, *self._attend_mla(kv, attention, heads=0))
            self.nodes.append(Node("attend_latent", arguments))
        else:
            self.nodes.append(Node("attend", (None, *self._attend(kv, attention, 0, None))))

    def attend_mla(
        self, queries: Buffer, rope_queries: Buffer, kv: Buffer, attention: Attention
    ) -> Buffer:
        rows = (queries.as_floats(), rope_queries.as_floats())
        settings = self._attend_mla(kv, attention, attention.heads)
        return self._add("attend_latent", Buffer(queries.width), *rows, *settings)

    def delay(self, x: Buffer, rows: LastRows) -> Buffer:
        return self._add("delay", Buffer(rows.width), x.as_floats(), rows)

    def recall(self, rows: LastRows) -> Buffer:
        return self._add("delay", Buffer(rows.width), None, rows)

    def mix_experts(
        self,
        x: Buffer,
        experts: Experts,
        scale: float,
        residual: Buffer | None,
        routed_by: Buffer | None,
    ) -> Buffer:
        # The router is tiny and its errors change the choice of experts, so it stays as stored.
        logits = self._product(routed_by or x, Packing(experts.router, None)).as_floats()
        gate_up = self._packing(experts.gate_up, gated=experts.gated)
        down = self._packing(experts.down)
        hidden = Buffer(gate_up.outputs, experts.top_k).as_input_of(down)
        outputs = Buffer(down.outputs, experts.top_k, floats=True)
        routed = (x.as_input_of(gate_up), logits, gate_up, down, experts.top_k, hidden, outputs)
        settings = (scale, residual and residual.as_floats(), experts.routing, experts.activation)
        return self._add("mix_experts", Buffer(down.outputs), *routed, *settings)

    # The operations of csrc/ops/recurrent.h.

    def convolve(self, x: Buffer, convolution: Convolution) -> Buffer:
        settings = (convolution, convolution.weight, convolution.bias, convolution.silu)
        return self._add("convolve", Buffer(x.width), x.as_floats(), *settings)

    def delta_rule(self, qkv: Buffer, gates: Buffer, net: DeltaNet) -> Buffer:
        return self._recur("delta_rule", qkv, gates, net)

    def selective_scan(self, ubc: Buffer, steps: Buffer, mamba: Mamba) -> Buffer:
        return self._recur("selective_scan", ubc, steps, mamba, mamba.skip, *mamba.step_limits)

    # The operations of csrc/ops/sparse.h.

    def spread_streams(self, x: Buffer, count: int) -> Buffer:
        return self._add("spread_streams", Buffer(count * x.width), x.as_floats())

    def weigh_streams(self, streams: Buffer, connection: HyperConnection) -> Buffer:
        raw = self._product(streams.as_floats(), Packing(connection.map, None)).as_floats()
        settings = (connection.rounds, connection.floor, connection.epsilon)
        arguments = (streams, raw, connection.base, connection.scale, *settings)
        return self._add("weigh_streams", Buffer(raw.width), *arguments)

    def merge_streams(
        self, streams: Buffer, shares: Buffer | tuple[float, ...], count: int
    ) -> Buffer:
        by = (shares.as_floats(), ()) if isinstance(shares, Buffer) else (None, shares)
        return self._add("merge_streams", Buffer(streams.width // count), streams.as_floats(), *by)

    def update_streams(self, streams: Buffer, y: Buffer, weights: Buffer) -> Buffer:
        rows = (each.as_floats() for each in (streams, y, weights))
        return self._add("update_streams", Buffer(streams.width), *rows)

    def compress(self, x: Buffer, state: CompressorState) -> Buffer:
        return self._add("compress", Buffer(state.dim), x.as_floats(), state)

    def cache_entries(self, rows: Buffer, keys: Buffer, compressed: CompressedKv) -> None:
        inputs = (rows.as_floats(), keys.as_floats(), self._rope(compressed.rope, compressed.ratio))
        self.nodes.append(Node("cache_entries", (*inputs, compressed)))

    def select(
        self,
        queries: Buffer,
        weights: Buffer,
        compressed: CompressedKv,
        count: int,
        pool: Pool | None,
        within: Buffer | None,
    ) -> tuple[Buffer, Buffer | None]:
        made = Buffer(pool.blocks, floats=True) if pool and not within else None
        rows = (queries.as_floats(), weights.as_floats(), self._rope(compressed.rope))
        pooling = (made, within, pool.block_size if pool else 1)
        return self._add("select", Buffer(count, floats=True), *rows, compressed, *pooling), made

    def attend_sparse(
        self,
        queries: Buffer,
        kv: Buffer,
        attention: SparseAttention,
        compressed: CompressedKv | None,
        selection: Buffer | None,
    ) -> Buffer:
        rows = (queries.as_floats(), kv.as_floats(), self._rope(attention.rope))
        settings = (attention, attention.scale, attention.sinks, compressed, selection)
        return self._add("attend_sparse", Buffer(queries.width), *rows, *settings)

    def cache_window(self, kv: Buffer, attention: SparseAttention) -> None:
        rows = (None, None, kv.as_floats(), self._rope(attention.rope))
        self.nodes.append(Node("attend_sparse", (*rows, attention, 0.0, (), None, None)))

    def look_up(self, ngrams: Ngrams) -> Buffer:
        # Rows depend on the tokens alone, so the disk can fetch them while earlier layers run.
        self.nodes.insert(0, Node("prefetch", (ngrams,), writes_state=True))
        return self._add("look_up", Buffer(len(ngrams.moduli) * ngrams.dim), ngrams)

    def inject(
        self, streams: Buffer, keys_and_value: Buffer, norm: RmsNorm, residual: Buffer | None
    ) -> Buffer:
        rows = (streams.as_floats(), keys_and_value.as_floats())
        base = residual and residual.as_floats()
        return self._add("inject", Buffer(streams.width), *rows, *norm, base)

    def cache_block_keys(self, keys: Buffer, index: BlockIndex) -> None:
        angles = self._rope(index.rope, index.size)
        self.nodes.append(Node("cache_block_keys", (keys.as_floats(), angles, index)))

    def select_blocks(self, queries: Buffer, index: BlockIndex, count: int) -> Buffer:
        rows = (queries.as_floats(), self._rope(index.rope))
        return self._add("select_blocks", Buffer(count), *rows, index)

    def _recur(
        self, name: str, x: Buffer, gates: Buffer, layer: DeltaNet | Mamba, *more: object
    ) -> Buffer:
        out = Buffer(layer.heads * layer.value_dim, floats=True)
        settings = (layer, layer.key_heads, layer.key_dim, layer.log_rates, layer.step_bias)
        return self._add(name, out, x.as_floats(), gates.as_floats(), *settings, *more)

    def _attend(
        self, qkv: Buffer, attention: Attention, heads: int, query_norm: RmsNorm | None
    ) -> tuple[object, ...]:
        """Give the arguments that the native `attend` takes with or without queries."""
        angles = self._rope(attention.rope) if attention.rope else None
        shape = (heads, attention.kv_heads, attention.head_dim, attention.scale, self.kv)
        scales = None
        if heads and attention.position_scale:
            scales = self._add("position_scales", Buffer(1, floats=True), *attention.position_scale)
        norms, sinks = (query_norm, attention.key_norm), attention.sinks if heads else None
        more = (sinks, attention.value_epsilon, scales)
        return qkv.as_floats(), angles, *shape, attention, *norms, *more

    def _attend_mla(self, kv: Buffer, attention: Attention, heads: int) -> tuple[object, ...]:
        assert attention.mla
        assert attention.rope
        rows = (kv.as_floats(), self._rope(attention.rope))
        return *rows, heads, attention.scale, self.kv, attention, *attention.mla

    def _rope(self, rope: Rope, every: int = 1) -> Buffer:
        """Give RoPE's cosines and sines, which all layers share, for groups of `every` tokens."""
        if (rope, every) not in self._angles:
            width, settings = 2 * len(rope.frequencies), (rope.frequencies, rope.amplitude)
            if rope.planar:
                angles = self._add("planar_rotary", Buffer(2 * width), *settings)
            elif rope.axes:
                angles = self._add("multiaxis_rotary", Buffer(width), *settings, rope.axes)
            else:
                angles = self._add("rotary", Buffer(width), *settings, every)
            self._angles[rope, every] = angles.as_floats()
        return self._angles[rope, every]

    def _packing(self, matrix: Matrix, *, gated: bool = False) -> Packing:
        most, vocabulary = self._targets
        format = vocabulary if matrix.outputs == self.vocab_size else most
        return self._shared.get(matrix) or Packing(matrix, format, gated)

    def _product(
        self,
        x: Buffer,
        w: Packing,
        scale: float = 1.0,
        residual: Buffer | None = None,
        activation: Activation | None = None,
    ) -> Buffer:
        out, base = Buffer(w.matrix.experts * w.outputs), residual and residual.as_floats()
        return self._add("linear", out, x.as_input_of(w), w, scale, base, activation)

    def _add(self, name: str, out: Buffer, *arguments: object) -> Buffer:
        self.nodes.append(Node(name, (out, *arguments), (out,)))
        return out
