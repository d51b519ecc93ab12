"""The two ways over torch.distributed, with Gloo on loopback."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from rorqual.backends.expert_parallel import dispatch
from rorqual.backends.expert_parallel.dispatch import ExpertCounts, FixedExchange, PlacementTable
from rorqual.backends.expert_parallel.placement import ExpertLayout
from rorqual.backends.expert_parallel.rank import Rank
from rorqual.backends.expert_parallel.torch_distributed import TorchCommunicator
from tests.parallel.ranks import meeting, on_every_rank

CPU = torch.device("cpu")
EXPERTS, TOP_K, WIDTH = 8, 3, 3
PLACEMENT = ExpertLayout(experts=EXPERTS, ranks=WIDTH, redundant=4).place(
    [90, 1, 1, 50, 1, 9, 9, 9]
)


def together(work, link="gloo"):
    with meeting(link) as place:
        ranks = [
            Rank(index=index, world_size=WIDTH, init_method=place, timeout=30)
            for index in range(WIDTH)
        ]
        links = on_every_rank(WIDTH, lambda index: TorchCommunicator(ranks[index]))
        results = on_every_rank(WIDTH, lambda index: work(links[index]))
        for each in links:
            each.close()
    for failure in (each for each in results if isinstance(each, BaseException)):
        raise failure
    return results


def test_a_leg_takes_one_collective_unless_its_payloads_have_grown():
    def parcel(sender, receiver, size):
        return np.random.default_rng([sender, receiver, size]).bytes(size - sender * receiver)

    def work(link):
        index, mail, counts = link.rank.index, link.buffers([5000, 5000]), []
        for leg, size in ((0, 100), (0, 110), (1, 3000), (0, 4000), (0, 50), (0, 3000)):
            sent = [parcel(index, other, size) for other in range(WIDTH)]
            due = [parcel(other, index, size) for other in range(WIDTH)]
            for box, content in zip(mail.outboxes[leg], sent, strict=True):
                box[: len(content)] = list(content)
            before = mail.carry.collectives
            mail.carry(leg, [*map(len, sent)], [*map(len, due)] if leg else [])
            counts.append(mail.carry.collectives - before)
            for box, content in zip(mail.inboxes[leg], due, strict=True):
                assert box[: len(content)].tobytes() == content
        return counts

    assert together(work) == [[2, 1, 1, 2, 1, 1]] * WIDTH


def mix(exchange, rows, chosen, capacity, table, tally):
    """Expert e multiplies by e + 1. A choice that is not this rank's gives NaN."""
    arrival = exchange.dispatch(rows, chosen, capacity, table, tally)
    factors = torch.tensor([*(expert + 1 for expert in table.held), torch.nan])
    results = arrival.rows.float()[:, None] * factors[arrival.slots, None]
    out = torch.empty(chosen.numel(), rows.shape[1])
    exchange.combine(arrival, results.flatten(0, 1), out)
    return out.unflatten(0, chosen.shape)


@pytest.mark.parametrize(
    ("dtype", "link", "padded"),
    [(torch.int8, "gloo", True), (torch.bfloat16, "folder", True), (torch.int8, "folder", False)],
)
def test_every_result_comes_home_and_many_come_without_padding(dtype, link, padded, monkeypatch):
    def swap(exchange, out, *sizes):
        returned.append(len(out) if out.dtype == torch.float32 else 0)
        return real_swap(exchange, out, *sizes)

    returned, real_swap = [], FixedExchange._swap
    monkeypatch.setattr(FixedExchange, "_swap", swap)
    if not padded:
        monkeypatch.setattr(dispatch, "_MOST_PADDED_BYTES", 0)

    def work(link):
        index, exchange = link.rank.index, FixedExchange(link, CPU)
        table, tally = PlacementTable(PLACEMENT, index, CPU), ExpertCounts(EXPERTS, CPU)
        generator = torch.Generator().manual_seed(index)
        for tokens in ([40, 0, 7][index], [0, 0, 1][index]):
            rows = torch.randint(-99, 99, (tokens, 33), generator=generator).to(dtype)
            chosen = torch.rand(tokens, EXPERTS, generator=generator).argsort()[:, :TOP_K]
            results = mix(exchange, rows, chosen, *exchange.capacities(tokens), table, tally)
            assert torch.equal(results, rows.float()[:, None] * (chosen[..., None] + 1))
        return tally

    tallies = together(work, link)
    assert sum(returned) == (WIDTH * WIDTH * 41 if padded else 48) * TOP_K
    expected = PLACEMENT.rank_loads(sum(each.chosen for each in tallies).tolist())
    assert sum(each.served for each in tallies) == 48 * TOP_K
    assert [int(each.served) for each in tallies] == pytest.approx(expected, abs=5)


class Nowhere:
    """A link whose collectives move nothing."""

    rank = Rank(index=1, world_size=WIDTH, init_method="")

    def group(self, *_):
        return self

    def alltoall_base(self, *_):
        return self

    def wait(self):
        pass


@pytest.mark.slow
def test_the_host_never_reads_the_device_for_few_results():
    with FakeTensorMode():  # Its tensors have no values, so to ask for one raises.
        state = (PlacementTable(PLACEMENT, 1, CPU), ExpertCounts(EXPERTS, CPU))
        rows, chosen = torch.empty(5, 32), torch.empty(5, TOP_K, dtype=torch.int64)
        assert mix(FixedExchange(Nowhere(), CPU), rows, chosen, 9, *state).shape == (5, TOP_K, 32)
