"""One rank's share of the experts, and the nodes that reach the others'.

A rank copies its experts out of the packed file into memory of its own, and lets go of the file's
pages. To move an expert is to do so on another rank, so no weights cross the network.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from rorqual.backends.cpu import _native, program
from rorqual.backends.cpu.lowering import Buffer
from rorqual.backends.cpu.packing import Packing
from rorqual.backends.cpu.weights import Weights
from rorqual.backends.expert_parallel.member import Member
from rorqual.backends.expert_parallel.placement import Placement
from rorqual.backends.ops import Routing
from rorqual.backends.tracer import Graph, Node, find
from rorqual.core.errors import StartupError
from rorqual.util import host
from rorqual.util.units import format_size


class _Layer(NamedTuple):
    gate_up: Packing
    down: Packing
    top_k: int
    groups: int

    @classmethod
    def of(cls, node: Node) -> "_Layer":
        [routing] = find(Routing, node)
        gate_up, down, top_k = node.arguments[3:6]
        return cls(gate_up, down, top_k, routing.groups)

    @property
    def experts(self) -> int:
        return self.down.matrix.experts

    def sent(self, ranks: int) -> Buffer:
        """Give the buffer of rows for other ranks, in the form that the experts read."""
        return Buffer(self.gate_up.matrix.inputs, ranks).as_input_of(self.gate_up)


class CpuShard:
    def __init__(self, member: Member, nodes: Graph) -> None:
        self._member = member
        self._layers = [_Layer.of(node) for node in nodes if node.name == "mix_experts"]
        self._shapes = member.shapes([(each.experts, each.groups) for each in self._layers])
        self.expert_bytes = [
            (each.gate_up.size + each.down.size) // each.experts for each in self._layers
        ]

    def share_memory(self, weights: int, wanted: int | None, working: int) -> tuple[int, bool]:
        """Give the bytes of this rank's KV cache, and whether the packed file fits in memory."""
        ranks, available = self._member.ranks_on_host, host.available_memory()
        held = weights + sum(  # The ranks on a machine share all but the experts.
            size * (shape.slots // shape.ranks * ranks - shape.experts)
            for shape, size in zip(self._shapes, self.expert_bytes, strict=True)
        )
        spare = (available - held) // ranks - working
        if spare < (wanted or held // 64 // ranks):
            raise StartupError(
                f"too little memory: {format_size(available)} is available, but the weights of "
                f"{ranks} of {self._member.rank.world_size} ranks take {format_size(held)}, "
                f"and each {format_size(working + (wanted or 0))} more"
            )
        return wanted or spare // 2, weights < spare * ranks

    def spread(self, nodes: Graph, weights: Weights, numerics_id: str, tokens: int) -> Graph:
        """Give the same nodes, with each mixture spread over the group."""
        self._member.agree(numerics_id)
        rank = self._member.rank
        sizes = (
            _native.box_bytes(tokens, layer.top_k, sent.width, sent.floats, sent.blocks)
            for layer in self._layers
            for sent in [layer.sent(rank.world_size)]
        )
        largest = [max(leg) for leg in zip(*sizes, strict=True)]
        with self._member.peers.failing_together():
            boxes = self._member.communicator.buffers(largest)
        self.exchange = _native.Exchange(
            rank.index, boxes.outboxes, boxes.inboxes, boxes.carry, boxes.sockets, rank.timeout
        )
        self._weights = weights
        self._shares = [
            _native.Share(self.exchange, number, layer.experts)
            for number, layer in enumerate(self._layers)
        ]
        parts = zip(self._layers, self._shares, strict=True)
        return [self._spread(c, *next(parts)) if c.name == "mix_experts" else c for c in nodes]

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

    def _spread(self, node: Node, layer: _Layer, share: _native.Share) -> Node:
        ranks = self._member.rank.world_size
        hidden, outputs = node.arguments[6:8]
        wider = {
            each: replace(each, rows_per_token=ranks * layer.top_k) for each in (hidden, outputs)
        }
        arguments = (wider.get(a, a) if isinstance(a, Buffer) else a for a in node.arguments)
        return Node("spread_experts", (share, layer.sent(ranks), *arguments), node.results)
