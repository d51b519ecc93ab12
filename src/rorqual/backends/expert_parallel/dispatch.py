"""Dispatch and combine for tensors on any device, in buffers of a fixed capacity.

No shape depends on the routing, so the host queues a whole step without waiting for a GPU. The
price is padding: no token may be dropped, so every rank is sent room for all of another's choices.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rorqual.backends.expert_parallel.placement import Placement
from rorqual.backends.expert_parallel.torch_distributed import TorchCommunicator, distributed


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

    def combine(self, arrival: Arrival, results: Tensor) -> Tensor:
        """Send each result back to its token's rank.

        `results` is [ranks * capacity, top_k, width], with anything where the slot is -1. This rank
        gets [tokens, top_k, width], which the caller adds up in the router's order.
        """
        back = self._swap(results.contiguous().view(self._world_size, -1, *results.shape[1:]))
        tokens, top_k = (torch.arange(n, device=back.device) for n in arrival.sent_to.shape)
        return back[arrival.sent_to, tokens[:, None], top_k]

    def _swap(self, out: Tensor) -> Tensor:
        into = torch.empty_like(out)
        # With NCCL, it is the device's stream that waits.
        self._devices.alltoall_base(into.view(torch.uint8), out.view(torch.uint8), [], []).wait()
        return into
