"""One rank's share of the experts, and the way to the others'.

Each choice comes home as a row of its own and is added there, in the router's order. So no
placement changes a bit.

Each pass is a round of the group, in which a rank joins every layer's exchange, with rows or none.
So one that runs out of memory serves the rest of that round, and tries again in further ones.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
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
        self._reserve: Tensor | None = None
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
        self._number_of = {layer.experts: number for number, layer in enumerate(self._layers)}
        self._shapes = member.shapes([(e.down.experts, e.routing.groups) for e in self._number_of])
        self.matrices = {matrix for e in self._number_of for matrix in (e.gate_up, e.down)}
        self.expert_bytes = [
            (weights.size(e.gate_up) + weights.size(e.down)) // e.down.experts
            for e in self._number_of
        ]
        held = [
            size * (shape.slots // shape.ranks)
            for shape, size in zip(self._shapes, self.expert_bytes, strict=True)
        ]
        self.held_bytes, self.moving_bytes = sum(held), max(held)  # A layer moves as a copy.

    def start(self, numerics_id: str, tokens: int) -> None:
        """Join the group, whose passes have at most so many tokens."""
        member = self._member
        member.agree(numerics_id)
        assert isinstance(member.communicator, TorchCommunicator)
        with member.peers.failing_together():
            self._exchange = FixedExchange(member.communicator, self._device.where)
        # A row arrives, is unpacked, and has for each choice its hidden values and two results.
        numbers = max(
            3 * e.gate_up.inputs + e.top_k * (e.down.inputs + 2 * e.down.outputs)
            for e in self._number_of
        )
        self._reserve_size = (member.rank.world_size + 1) * tokens * numbers
        self._hold_reserve()
        member.start(self, self._shapes)

    def run(self, counts: Sequence[int], work: Callable[[], list[Tensor]]) -> list[Tensor]:
        if (outputs := self._member.lockstep.launch(partial(self._round, counts, work))) is None:
            raise torch.OutOfMemoryError(f"{self._device.name} is out of memory")
        return outputs

    def mix(self, view: Pass, *arguments: Any) -> Tensor:
        x, experts, scale, residual, routed_by = arguments
        self._serve_until(self._number_of[experts])
        chosen, shares = view.route(x if routed_by is None else routed_by, experts)
        outputs = self._join(x.to(self._device.narrow), chosen)
        return self._device.kernels.combine(outputs, shares, scale, residual)

    def serve(self) -> Callable[[], object]:
        with self._device.active():
            self._round([0] * len(RowSet), list)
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
        self._layers, self._number_of, self._reserve = [], {}, None
        del self._exchange, self._weights

    def _round(
        self, counts: Sequence[int], work: Callable[[], list[Tensor]]
    ) -> list[Tensor] | None:
        """Give the work's outputs, or None if it ran out of memory."""
        with self._member.peers.failing_together():
            self._capacities, self._joined, outputs = self._exchange.capacities(*counts), 0, None
            with suppress(torch.OutOfMemoryError):
                outputs = work()
            self._serve_until(len(self._layers))
        return outputs

    def _serve_until(self, end: int) -> None:
        """Join, without rows, the exchanges that are still due before this layer's."""
        empty = partial(torch.empty, 0, device=self._device.where)
        for layer in self._layers[self._joined : end]:
            x = empty(layer.experts.gate_up.inputs, dtype=self._device.narrow)
            self._join(x, empty(layer.experts.top_k, dtype=torch.int32))

    def _join(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Join the next layer's exchange, and give a row for each choice.

        The others cannot go on if it fails midway, so it gets the memory that was held for it.
        """
        layer = self._layers[self._joined]
        out = x.new_empty(chosen.numel(), layer.experts.down.outputs)
        self._reserve = None
        with self._member.peers.failing_together():
            self._swap(x, chosen, layer, out)
        self._joined += 1
        with suppress(torch.OutOfMemoryError):  # Another thread may have taken some.
            self._hold_reserve()
        return out

    def _hold_reserve(self) -> None:
        size = 0 if self._device.is_host else self._reserve_size
        self._reserve = torch.empty(size, dtype=self._device.narrow, device=self._device.where)

    def _swap(self, x: Tensor, chosen: Tensor, layer: _Layer, out: Tensor) -> None:
        assert layer.held
        (table, gate_up, down), capacity = layer.held, self._capacities[layer.rows]
        arrival = self._exchange.dispatch(x, chosen, capacity, table, layer.counts)
        slots, kernels = arrival.slots.int(), self._device.kernels
        epilogue = Epilogue(layer.experts.activation, layer.experts.gated)
        results = run_experts(kernels, arrival.rows, slots, gate_up, down, epilogue)
        self._exchange.combine(arrival, results, out)
