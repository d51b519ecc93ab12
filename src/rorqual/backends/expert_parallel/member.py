"""One rank's membership of its group: what an engine and its back end see of the others."""

import socket
import threading
from collections.abc import Sequence
from itertools import groupby

from rorqual.backends.expert_parallel.balancer import ExpertBalancer, Shard
from rorqual.backends.expert_parallel.communicator import Communicator
from rorqual.backends.expert_parallel.lockstep import Lockstep
from rorqual.backends.expert_parallel.peers import Peers
from rorqual.backends.expert_parallel.placement import ExpertLayout, shapes_of
from rorqual.backends.expert_parallel.rank import Rank
from rorqual.backends.expert_parallel.shared_memory import SharedMemoryCommunicator
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions
from rorqual.core.service import ExpertStats


class Member:
    """A rank's connections to its group, and the threads that keep it in step and balanced.

    A back end takes its `shapes`, calls `start`, launches every step through `lockstep`, waits for
    it within `peers.failing_together()`, and calls `close`.
    """

    def __init__(self, rank: Rank, options: EngineOptions) -> None:
        """Connect to the other ranks, and wait until all have met."""
        self.rank, self._options = rank, options
        self.communicator = connect(rank, shares_memory=options.backend == "cpu")
        self.peers = Peers(rank, self.communicator)
        self.broken = self.peers.broken
        self.lockstep = Lockstep(self.peers)
        self.shard: Shard | None = None
        self._threads: list[threading.Thread] = []
        hosts = self.peers.gather(socket.gethostname().encode())
        self.ranks_on_host = hosts.count(hosts[rank.index])
        runs = [len(list(run)) for _, run in groupby(hosts)]
        self._nodes = len(runs) if len(set(runs)) == 1 and len(runs) == len(set(hosts)) else 1

    def shapes(self, layers: Sequence[tuple[int, int]]) -> list[ExpertLayout]:
        """Lay out the layers, given each one's number of experts and of its router's groups."""
        return shapes_of(layers, self.rank.world_size, self._options.redundant_experts, self._nodes)

    def agree(self, numerics_id: str) -> None:
        """Refuse ranks that differ: they would compute wrong results, or wait for ever."""
        options = self._options
        terms = (
            f"numerics id {numerics_id}, {options.redundant_experts} redundant experts "
            f"and rebalance-steps {options.rebalance_steps}"
        )
        for index, theirs in enumerate(self.peers.gather(terms.encode())):
            if theirs.decode() != terms:
                raise StartupError(
                    f"rank {self.rank.index} has {terms}, but rank {index} has {theirs.decode()}"
                )

    def start(self, shard: Shard, shapes: Sequence[ExpertLayout]) -> None:
        """Load this rank's experts, and serve them once all ranks have theirs."""
        self.balancer = ExpertBalancer(self.peers, self.lockstep, shard, shapes)
        self.shard = shard
        for name, work, argument in (
            ("follower", self.lockstep.follow, shard.serve),
            ("balancer", self.balancer.run, self._options.rebalance_steps),
        ):
            thread = threading.Thread(
                target=work, args=[argument], name=f"rorqual-{name}", daemon=True
            )
            self._threads.append(thread)
            thread.start()
        self._sizes = shard.expert_bytes

    def stats(self) -> ExpertStats:
        balancer = self.balancer
        layers = list(zip(balancer.placements, self._sizes, strict=True))
        return ExpertStats(
            ranks=self.rank.world_size,
            imbalance=balancer.imbalance,
            held_bytes=sum(len(each.held_by(self.rank.index)) * size for each, size in layers),
            total_bytes=sum(len(each.holders) * size for each, size in layers),
            rebalances=0 if self.rank.index else balancer.rebalances,
            moved_experts=balancer.moved_experts,
            idle_steps=self.lockstep.idle_rounds,
        )

    def close(self) -> None:
        """Leave the group, which breaks it."""
        if self.shard:
            self.lockstep.leave()
        self.peers.close()
        for thread in self._threads:
            thread.join()
        if self.shard:
            self.shard.finish()
        self.shard = None
        self.communicator.close()


def connect(rank: Rank, shares_memory: bool) -> Communicator:
    try:
        if shares_memory and not rank.init_method.startswith("tcp://"):
            return SharedMemoryCommunicator(rank)
        from rorqual.backends.expert_parallel.torch_distributed import TorchCommunicator

        return TorchCommunicator(rank)
    except ImportError:
        raise StartupError(
            "ranks on several machines need PyTorch: install Rorqual's extra `torch`"
        ) from None
    except (OSError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise StartupError(
            f"rank {rank.index} could not meet its group at {rank.init_method}: {cause}"
        ) from None
