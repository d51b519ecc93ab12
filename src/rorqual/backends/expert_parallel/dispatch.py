"""Dispatch and combine for tensors on any device, in buffers of a fixed capacity.

No token may be dropped, so every rank is sent room for all of another's rows. Few results come back
in the same way, and then no shape depends on the routing, so the host never waits for a GPU. Many
come back without padding, for which the host must read their counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rorqual.backends.expert_parallel.placement import Placement
from rorqual.backends.expert_parallel.torch_distributed import TorchCommunicator, distributed

_MOST_PADDED_BYTES = 32 << 20  # Of one layer's results, on one rank.


class PlacementTable:
    """One layer's placement, on the device."""

    def __init__(self, placement: Placement, index: int, device: torch.device) -> None:
        self.held = sorted(placement.held_by(index))  # The experts in this rank's slots.
        holders, most = placement.holders, max(map(len, placement.holders))
        slots = {expert: slot for slot, expert in enumerate(self.held)}
        self.copies = torch.tensor([len(ranks) for ranks in holders], device=device)
        self.ranks = torch.tensor([(ranks * most)[:most] for ranks in holders], device=device)
        # One more, so that -1 stays -1.
        self.slots = torch.tensor(
            [slots.get(e, -1) for e in range(len(holders) + 1)], device=device
        )


class ExpertCounts:
    """One layer's counts, which outlive its placements."""

    def __init__(self, experts: int, device: torch.device) -> None:
        self.chosen = torch.zeros(experts, dtype=torch.int64, device=device)
        self.served = torch.zeros((), dtype=torch.int64, device=device)


@dataclass(frozen=True)
class Arrival:
    rows: Tensor  # [ranks * capacity, width], from every rank in turn.
    slots: Tensor  # [ranks * capacity, top_k]: each choice in `PlacementTable.held`, or -1.
    sent_to: Tensor  # [tokens, top_k]: the rank that computes each of this rank's choices.


class FixedExchange:
    """Dispatches and combines. All ranks make the same calls in order, even with no tokens."""

    def __init__(self, communicator: TorchCommunicator, device: torch.device) -> None:
        self._index, self._world_size = communicator.rank.index, communicator.rank.world_size
        self._hosts, self._devices = (
            communicator.group("capacities"),
            communicator.group("rows", device),
        )

    def capacities(self, *tokens: int) -> list[int]:
        """Agree on the largest of each count. It runs once for a step, and involves no device."""
        most = torch.tensor(tokens).clamp(min=1)
        self._hosts.allreduce([most], distributed.ReduceOp.MAX).wait()
        return most.tolist()

    def dispatch(
        self,
        rows: Tensor,
        chosen: Tensor,
        capacity: int,
        table: PlacementTable,
        counts: ExpertCounts,
    ) -> Arrival:
        """Send each row to the ranks of its experts.

        `rows` is [tokens, width] of any type, such as the bytes of quantised blocks, and `chosen`
        is [tokens, top_k] experts.
        """
        (tokens, top_k), device = chosen.shape, rows.device
        chosen = chosen.long()
        turns = counts.chosen[chosen] + self._index + torch.arange(tokens, device=device)[:, None]
        sent_to = table.ranks[chosen, turns % table.copies[chosen]]
        counts.chosen.index_add_(0, chosen.flatten(), torch.ones_like(chosen).flatten())

        # The choices travel with the rows, which saves a collective.
        ranks = torch.arange(self._world_size, device=device)[:, None, None]
        picks = torch.full(
            (self._world_size, capacity, top_k), -1, dtype=torch.int32, device=device
        )
        picks[:, :tokens] = torch.where(sent_to == ranks, chosen, -1)
        padded = rows.new_zeros(capacity, rows.shape[1])
        padded[:tokens] = rows
        parts = [picks.view(torch.uint8), padded.view(torch.uint8).expand(self._world_size, -1, -1)]
        arrived = self._swap(torch.cat(parts, dim=2)).flatten(0, 1)

        picks, padded = (each.contiguous() for each in arrived.tensor_split([4 * top_k], dim=1))
        slots = table.slots[picks.view(torch.int32).long()]
        counts.served += (slots >= 0).sum()
        return Arrival(padded.view(rows.dtype), slots, sent_to)

    def combine(self, arrival: Arrival, results: Tensor, out: Tensor) -> None:
        """Send each result back to its token's rank.

        `results` has a row for each of the arrival's slots, with anything where that is -1. `out`
        gets a row for each of this rank's choices, which the caller adds up in the router's order.
        """
        homes = arrival.sent_to.flatten()
        if results.nbytes <= _MOST_PADDED_BYTES:  # All ranks have the same size.
            back, room = self._swap(results), len(results) // self._world_size
            places = homes * room + torch.arange(len(homes), device=homes.device)
        else:
            is_spare = arrival.slots.view(self._world_size, -1) < 0
            is_due = homes == torch.arange(self._world_size, device=homes.device)[:, None]
            sent, due = torch.stack([(~is_spare).sum(1), is_due.sum(1)]).tolist()
            computed = is_spare.flatten().byte().argsort(stable=True)[: sum(sent)]
            back = self._swap(results[computed], sent, due)
            places = homes.argsort(stable=True).argsort()
        torch.index_select(back, 0, places, out=out)

    def _swap(self, out: Tensor, sent: Sequence[int] = (), due: Sequence[int] = ()) -> Tensor:
        """Send so many rows to each rank and get so many from it, or else equal shares."""
        into = out.new_empty(sum(due) if due else len(out), *out.shape[1:])
        # With NCCL, it is the device's stream that waits.
        self._devices.alltoall_base(into.view(torch.uint8), out.view(torch.uint8), due, sent).wait()
        return into
