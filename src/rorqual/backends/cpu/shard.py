"""One rank's share of the experts, and the calls that reach the others'.

A rank copies its experts out of the packed file into memory of its own, and lets go of the file's
pages. To move an expert is to do so on another rank, so no weights cross the network.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from rorqual.backends.cpu import _native, program
from rorqual.backends.cpu.calls import Call, Value
from rorqual.backends.cpu.packing import Packing
from rorqual.backends.cpu.weights import Weights
from rorqual.backends.expert_parallel.member import Member
from rorqual.backends.expert_parallel.placement import Placement
from rorqual.backends.ops import Routing
from rorqual.core.errors import StartupError
from rorqual.util import host
from rorqual.util.units import format_size


class _Layer(NamedTuple):
    gate_up: Packing
    down: Packing
    top_k: int
    groups: int

    @classmethod
    def of(cls, call: Call) -> "_Layer":
        top_k = call.values[3].rows_per_token
        routing = next((each for each in call.arguments if isinstance(each, Routing)), Routing())
        gate_up, down = call.packings
        return cls(gate_up, down, top_k, routing.groups)

    @property
    def experts(self) -> int:
        return self.down.matrix.experts

    def sent(self, ranks: int) -> Value:
        """Rows travel only in the form that the experts read, which for most is 8-bit blocks."""
        return Value(self.gate_up.matrix.inputs, ranks).as_input_of(self.gate_up)


def expert_layers(calls: Sequence[Call]) -> list[tuple[int, int]]:
    """Each layer's number of experts, and of its router's groups."""
    layers = (_Layer.of(call) for call in calls if call.name == "mix_experts")
    return [(each.experts, each.groups) for each in layers]


class CpuShard:
    def __init__(self, member: Member, calls: Sequence[Call]) -> None:
        self._member = member
        self._layers = [_Layer.of(call) for call in calls if call.name == "mix_experts"]
        self._shapes = member.shapes(expert_layers(calls))
        self.expert_bytes = [
            (each.gate_up.size + each.down.size) // each.experts for each in self._layers
        ]

    def share_memory(self, weights: int, wanted: int | None, working: int) -> tuple[int, bool]:
        """The bytes of this rank's KV cache, and whether the packed file fits in memory too."""
        ranks, available = self._member.ranks_on_host, host.available_memory()
        held = weights + sum(  # The ranks on a machine share all but the experts.
            size * (shape.slots // shape.ranks * ranks - shape.experts)
            for shape, size in zip(self._shapes, self.expert_bytes, strict=True)
        )
        spare = (available - held) // ranks - working
        if spare < (wanted or held // 64 // ranks):
            raise StartupError(
                f"too little memory: {format_size(available)} is available, but the weights of "
                f"{ranks} of {self._member.rank.width} ranks take {format_size(held)}, "
                f"and each {format_size(working + (wanted or 0))} more"
            )
        return wanted or spare // 2, weights < spare * ranks

    def spread(
        self, calls: Sequence[Call], weights: Weights, numerics_id: str, tokens: int
    ) -> list[Call]:
        """The same calls, with each mixture spread over the group."""
        self._member.agree(numerics_id)
        rank = self._member.rank
        sizes = (
            _native.box_bytes(tokens, layer.top_k, sent.width, sent.floats, sent.blocks)
            for layer in self._layers
            for sent in [layer.sent(rank.width)]
        )
        with self._member.peers.failing_together():
            mail = self._member.link.mail([max(leg) for leg in zip(*sizes, strict=True)])
        self.exchange = _native.Exchange(
            rank.index, mail.outboxes, mail.inboxes, mail.carry, mail.sockets, rank.patience
        )
        self._weights = weights
        self._shares = [
            _native.Share(self.exchange, number, layer.experts)
            for number, layer in enumerate(self._layers)
        ]
        parts = zip(self._layers, self._shares, strict=True)
        return [self._spread(c, *next(parts)) if c.name == "mix_experts" else c for c in calls]

    def start(self, runner: _native.Runner) -> None:
        self._runner = runner
        self._member.start(self, self._shapes)

    def serve(self) -> Callable[[], object]:
        return self._runner.serve_others().wait

    def counts(self) -> tuple[list[list[int]], list[int]]:
        return [share.chosen for share in self._shares], [share.served for share in self._shares]

    def prepare(self, layer: int, placement: Placement) -> None:
        packings = self._layers[layer][:2]
        gate_up, down = (program.matrix(each, self._weights.arrays[each]) for each in packings)
        self._shares[layer].prepare(gate_up, down, placement.holders)
        if self._weights.file:
            self._weights.file.check()  # Before other ranks' rows meet the copies.
        for each in packings:
            self._weights.let_go_of(each)

    def adopt(self, layer: int) -> None:
        self._shares[layer].adopt()

    def finish(self) -> None:
        self._runner.finish()
        del self._runner, self._shares, self._weights, self.exchange

    def _spread(self, call: Call, layer: _Layer, share: _native.Share) -> Call:
        ranks = self._member.rank.width
        hidden, outputs = call.values[3:5]
        wider = {
            each: replace(each, rows_per_token=ranks * layer.top_k) for each in (hidden, outputs)
        }
        arguments = (wider.get(a, a) if isinstance(a, Value) else a for a in call.arguments)
        return Call("spread_experts", (share, layer.sent(ranks), *arguments), call.out)
