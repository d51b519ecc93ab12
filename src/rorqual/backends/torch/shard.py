"""One rank's share of the experts, and the way to the others'.

Each choice comes home as a row of its own and is added there, in the router's order. So no
placement changes a bit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rorqual.backends.expert_parallel.dispatch import ExpertCounts, FixedExchange, PlacementTable
from rorqual.backends.expert_parallel.member import Member
from rorqual.backends.expert_parallel.placement import Placement
from rorqual.backends.expert_parallel.torch_distributed import TorchCommunicator
from rorqual.backends.ops import Experts
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.executor import Program
from rorqual.backends.torch.operands import Epilogue, Weight
from rorqual.backends.torch.operations import Pass, run_experts
from rorqual.backends.torch.weights import Weights
from rorqual.backends.tracer import RowSet
from rorqual.core.errors import StartupError


class _Held(NamedTuple):
    table: PlacementTable
    gate_up: Weight
    down: Weight


@dataclass
class _Layer:
    experts: Experts
    rows: RowSet
    counts: ExpertCounts
    held: _Held | None = None
    prepared: _Held | None = None


class TorchShard:
    def __init__(self, member: Member, program: Program, device: Device, weights: Weights) -> None:
        self._member, self._device, self._weights = member, device, weights
        if device.where.type == "cuda":  # NCCL would refuse it, but only once the weights are in.
            own = str(torch.cuda.get_device_properties(device.where).uuid).encode()
            if len(set(all_gpus := member.peers.gather(own))) < len(all_gpus):
                raise StartupError("each rank needs a GPU of its own; lower --expert-parallel")
        self._layers = [
            _Layer(each, rows, ExpertCounts(each.down.experts, device.where))
            for node, rows in zip(program.graph, program.rows, strict=True)
            for each in node.arguments
            if isinstance(each, Experts)
        ]
        self._layer_of = {layer.experts: layer for layer in self._layers}
        self._shapes = member.shapes([(e.down.experts, e.routing.groups) for e in self._layer_of])
        self.matrices = {matrix for e in self._layer_of for matrix in (e.gate_up, e.down)}
        self.expert_bytes = [
            (weights.size(e.gate_up) + weights.size(e.down)) // e.down.experts
            for e in self._layer_of
        ]
        self.held_bytes = sum(
            size * (shape.slots // shape.ranks)
            for shape, size in zip(self._shapes, self.expert_bytes, strict=True)
        )

    def working_bytes(self, tokens: int) -> int:
        """Estimate a full step's buffers, and a layer's second copy while its experts move."""
        return max(
            shape.ranks * tokens * e.top_k * (8 * e.gate_up.inputs + 2 * e.down.inputs)
            + size * (shape.slots // shape.ranks)
            for e, shape, size in zip(self._layer_of, self._shapes, self.expert_bytes, strict=True)
        )

    def start(self, numerics_id: str) -> None:
        member = self._member
        member.agree(numerics_id)
        assert isinstance(member.communicator, TorchCommunicator)
        with member.peers.failing_together():
            self._exchange = FixedExchange(member.communicator, self._device.where)
        member.start(self, self._shapes)

    def begin(self, counts: Sequence[int]) -> None:
        self._capacities = self._exchange.capacities(*counts)

    def mix(self, view: Pass | None, *arguments: Any) -> Tensor | None:
        x, experts, scale, residual, routed_by = arguments
        if not view:
            self._serve(experts)
            return None
        chosen, shares = view.route(x if routed_by is None else routed_by, experts)
        outputs = self._swap(x.to(self._device.narrow), chosen, experts)
        return self._device.kernels.combine(outputs.flatten(0, 1), shares, scale, residual)

    def serve(self) -> Callable[[], object]:
        with self._device.active():
            self.begin([0] * len(RowSet))
            for layer in self._layers:
                self._serve(layer.experts)
            return self._device.record_event().synchronize

    def counts(self) -> tuple[list[list[int]], list[int]]:
        counts = [layer.counts for layer in self._layers]
        return [each.chosen.tolist() for each in counts], [int(each.served) for each in counts]

    def prepare(self, layer: int, placement: Placement) -> None:
        table = PlacementTable(placement, self._member.rank.index, self._device.where)
        experts = self._layers[layer].experts
        gate_up, down = (self._weights.read(m, table.held) for m in (experts.gate_up, experts.down))
        self._layers[layer].prepared = _Held(table, gate_up, down)

    def adopt(self, layer: int) -> None:
        own = self._layers[layer]
        own.held, own.prepared = own.prepared, None

    def finish(self) -> None:
        self._device.record_event().synchronize()
        self._layers, self._layer_of = [], {}
        del self._exchange, self._weights

    def _serve(self, experts: Experts) -> None:
        where = self._device.where
        x = torch.empty(0, experts.gate_up.inputs, dtype=self._device.narrow, device=where)
        self._swap(x, torch.empty(0, experts.top_k, dtype=torch.int32, device=where), experts)

    def _swap(self, x: Tensor, chosen: Tensor, experts: Experts) -> Tensor:
        layer = self._layer_of[experts]
        assert layer.held
        (table, gate_up, down), capacity = layer.held, self._capacities[layer.rows]
        arrival = self._exchange.dispatch(x, chosen, capacity, table, layer.counts)
        slots, kernels = arrival.slots.int(), self._device.kernels
        epilogue = Epilogue(experts.activation, experts.gated)
        outputs = run_experts(kernels, arrival.rows, slots, gate_up, down, epilogue)
        return self._exchange.combine(arrival, outputs.view(*slots.shape, -1))
