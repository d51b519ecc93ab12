"""Running a model's Python once, to get a program that the native core replays for every step."""

from collections.abc import Sequence

from rorqual.backends.cpu.calls import Argument, Call, Value
from rorqual.backends.cpu.packing import Packing
from rorqual.backends.cpu.panels import BLOCK
from rorqual.backends.cpu.sparse import SparseRecording
from rorqual.backends.ops import (
    GELU,
    SILU,
    Activation,
    Attention,
    Experts,
    MarkovHead,
    Matrix,
    Routing,
    Tensor,
)


class Recording(SparseRecording):
    """Implements `Ops` by noting calls to the functions of csrc/ops/ops.h."""

    def embed(self, table: Matrix, scale: float = 1.0) -> Value:
        return self._note("embed", Value(table.inputs), self._packing(table), scale)

    def given(self, width: int, otherwise: Value | None = None) -> Value:
        return self._note("given", Value(width), otherwise and otherwise.as_floats())

    def rms_norm(
        self, x: Value, gain: Tensor, epsilon: float, *, residual: Value | None = None
    ) -> Value:
        base = _unless_plain((residual and residual.as_floats(), None))
        return self._note("rms_norm", Value(x.width), x.as_floats(), gain, epsilon, *base)

    def layer_norm(self, x: Value, gain: Tensor, bias: Tensor, epsilon: float) -> Value:
        return self._note("layer_norm", Value(x.width), x.as_floats(), gain, bias, epsilon)

    def linear(
        self, x: Value, w: Matrix, *, scale: float = 1.0, residual: Value | None = None
    ) -> Value:
        return self._product(x, self._packing(w), scale, residual)

    def gelu(self, x: Value, w: Matrix) -> Value:
        return self._product(x, self._packing(w), 1.0, None, GELU)

    def exact_gelu(self, x: Value) -> Value:
        return self._note("exact_gelu", Value(x.width), x.as_floats())

    def swiglu(self, x: Value, gate_up: Matrix, activation: Activation = SILU) -> Value:
        w = self._packing(gate_up, gated=True)
        return self._product(x, w, 1.0, None, *_unless_plain((activation, SILU)))

    def attend(self, qkv: Value, attention: Attention) -> Value:
        out = Value(attention.heads * attention.head_dim)
        out.floats = attention.head_dim % BLOCK != 0  # Such heads are gathered before quantising.
        self._attend(out, qkv, attention, attention.heads)
        return out

    def attend_latent(
        self, queries: Value, turning: Value, kv: Value, attention: Attention
    ) -> Value:
        assert attention.latent
        assert attention.rope
        rows = (*(x.as_floats() for x in (queries, turning, kv)), self._turns(attention.rope))
        settings = (attention.heads, attention.scale, self.kv, attention, *attention.latent)
        return self._note("attend_latent", Value(queries.width), *rows, *settings)

    def cache(self, kv: Value, attention: Attention) -> None:
        self._attend(None, kv, attention, 0)

    def mix_experts(
        self, x: Value, experts: Experts, *, scale: float = 1.0, residual: Value
    ) -> Value:
        # The router is tiny and its errors change the choice of experts, so it stays as stored.
        logits = self._product(x, Packing(experts.router, None)).as_floats()
        gate_up = self._packing(experts.gate_up, gated=True)
        down = self._packing(experts.down)
        hidden = Value(gate_up.outputs, experts.top_k).as_input_of(down)
        outputs = Value(down.outputs, experts.top_k, floats=True)
        routed = (logits, gate_up, down, experts.top_k, hidden, outputs)
        out, x = Value(down.outputs), x.as_input_of(gate_up)
        settings = _unless_plain((experts.routing, Routing()), (experts.activation, SILU))
        return self._note("mix_experts", out, x, *routed, scale, residual.as_floats(), *settings)

    # A recording ends with one of the next three.

    def sample(self, logits: Value) -> None:
        self.calls.append(Call("sample", (logits.as_floats(),), None))

    def draft(self, logits: Value, final: Value, markov: MarkovHead) -> None:
        table, head = self._packing(markov.table), self._packing(markov.head)
        room = (Value(markov.table.inputs).as_input_of(head), Value(logits.width, floats=True))
        block = (logits.as_floats(), final.as_floats(), len(markov.temperatures))
        self.calls.append(Call("draft", (*block, table, head, markov.confidence, *room), None))

    def emit(self, values: Sequence[Value]) -> None:
        """Hand these out, and drop whatever they do not need."""
        calls, needed = [], set(values)
        for call in reversed(self.calls):
            if call.out in needed:
                calls.append(call)
                needed.update(call.values)
        self.calls = calls[::-1] + [Call("emit", (value.as_floats(),), None) for value in values]

    def _attend(self, out: Value | None, qkv: Value, attention: Attention, heads: int) -> None:
        angles = self._turns(attention.rope) if attention.rope else None
        shape = (heads, attention.kv_heads, attention.head_dim, attention.scale, self.kv)
        extras = (attention.query_norm, attention.key_norm, attention.sinks if out else None)
        settings = (*shape, attention, *_unless_plain(*((each, None) for each in extras)))
        self.calls.append(Call("attend", (out, qkv.as_floats(), angles, *settings), out))


def _unless_plain(*pairs: tuple[Argument, Argument]) -> list[Argument]:
    """A call's last arguments, each with its default. Models without a feature keep their ids."""
    return [given for given, _ in pairs] if any(given != plain for given, plain in pairs) else []
