"""The host's share of a step: attention's plan, the shapes of graphs, launches and penalties."""

import random
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rorqual.backends.step import Chunk, History, LogitsRequest, Step
from rorqual.backends.torch import backend as backend_module
from rorqual.backends.torch import planning
from rorqual.backends.torch.batch import Batch
from rorqual.backends.torch.device import Device, open_device
from rorqual.backends.torch.graphs import shapes_for
from rorqual.backends.torch.indexing import _Tables
from rorqual.backends.torch.kernels.launching import Kernel
from rorqual.backends.torch.operands import PlanLimits, WorkItem
from rorqual.backends.torch.penalties import Penalties
from rorqual.backends.tracer import trace
from rorqual.core.request import Sampling
from rorqual.models import Checkpoint, load_model
from tests.backends.torch.opening import on_torch

LIMITS = PlanLimits(tokens=16, items=64, slots=14000)


def planned(chunks, limits=LIMITS, window=None):
    ends = np.concatenate(chunks) + 1
    begins = (ends - window).clip(0) if window else 0 * ends
    work, slots = planning.plan([len(chunk) for chunk in chunks], begins, ends, limits)
    return [WorkItem(*item) for item in work.tolist()], slots, begins, ends


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_has_each_key_once_and_cuts_only_between_spans(seed):
    draw = random.Random(seed)
    starts = [int(2 ** draw.uniform(0, 20)) - 1 for _ in range(draw.choice([1, 3, 40]))]
    chunks = [range(at, at + draw.choice([1, 1, 5, 100])) for at in starts]
    limits = LIMITS._replace(slots=draw.choice([300, 14000]))
    items, slots, begins, ends = planned(chunks, limits, draw.choice([None, None, 3000]))
    assert len(items) <= planning.most_items(len(ends), len(chunks), limits)
    assert slots[:, 1].sum() <= limits.slots
    reached, filled = {}, []
    for item in sorted(item for item in items if item.first_key < item.end_key):
        last = item.place + item.count - 1
        assert item.first_key == reached.get(last, begins[item.place])
        reached |= dict.fromkeys(range(item.place, last + 1), item.end_key)
        first, end = (planning.count_spans(key) for key in (item.first_key + 1, item.end_key))
        assert item.end_key == ends[last] or planning.count_spans(item.end_key + 1) > end
        for token in range(item.count if item.spans else 0):
            start = item.slot + token * item.spans
            filled += range(start, start + end - first + 1)
    assert all(reached[row] >= end for row, end in enumerate(ends))
    assert sorted(filled) == list(range(slots[:, 1].sum()))


@pytest.mark.parametrize(("streams", "new"), [(16, 1), (64, 1), (256, 1), (8, 100)])
def test_one_long_context_is_shared_out_whatever_runs_beside_it(streams, new):
    items, *_ = planned([range(300, 301)] * streams + [range(131072 - new, 131072)])
    assert max(item.end_key - item.first_key for item in items) <= 131072 // 8


@pytest.mark.parametrize("name", ["tiny_dense", "small_v41"])
def test_a_model_and_its_drafter_have_at_most_64_graphs(name, request, tiny_dense):
    def shapes(folder, tokens):
        graph, _ = trace(load_model(Checkpoint.open(str(folder))).forward)
        return shapes_for(graph, tokens, 256, pages=32768)

    assert len(shapes(request.getfixturevalue(name), 2048) + shapes(tiny_dense, 256)) <= 64


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view and "empty" not in str(function)
        return function(*args, **kwargs or {})


def test_a_turn_among_streams_is_one_graph_and_few_other_launches(
    tiny_moe, interpreter, monkeypatch
):
    class Counting(Device):
        def capturing(self):
            return lambda work: lambda: replays.append(work)

    def launch(kernel, grid, *arguments, **_):  # One operation stands in for each kernel.
        next(each for each in arguments if isinstance(each, torch.Tensor)).zero_()

    replays, launches = [], Launches()
    monkeypatch.setattr(Kernel, "__call__", launch)
    backend = on_torch(tiny_moe, Counting(interpreter.where, interpreter.kernels))
    sampling = Sampling(top_p=0.9, repetition_penalty=1.1)
    chunks = [*(Chunk([5], 20, [i]) for i in range(8)), Chunk([5] * 100, 0, [8, 9, 10, 11])]
    step = Step(chunks, [LogitsRequest(r, sampling, history=[7] * 20) for r in (*range(8), 107)])
    backend.launch(step)
    replays.clear()
    launches.count = 0
    with launches:
        backend.launch(step)
    assert len(replays) == 1
    assert 0 < launches.count < 50


def test_any_step_of_text_has_a_graph_with_less_than_a_tile_to_spare(tiny_dense):
    graph, _ = trace(load_model(Checkpoint.open(str(tiny_dense))).forward)
    shapes, draw = shapes_for(graph, 2048, 256, 64), random.Random(0)
    for rows in range(1, 2049, 7):
        streams = draw.randrange(min(rows, 256))
        chunks = [Chunk([0], 9)] * streams + [Chunk([0] * (rows - streams), 0)]
        shape = next(s for s in shapes if s.holds(Batch(chunks, range(streams)).shape))
        assert rows <= shape.counts[-1] < rows + 128


def test_block_tables_follow_lists_that_grow_change_move_and_leave():
    draw, tables, lists = random.Random(0), _Tables(spare=-1), [(), (1,), (1, 2), [3]]
    for _ in range(300):
        at = draw.randrange(len(lists))
        own, page = lists[at], draw.randrange(4)
        lists[at] = draw.choice([(*own, page), (*own[:-2], page, *own[-1:]), [*own[:-1]], own])
        present = lists if draw.random() < 0.7 else draw.sample(lists, draw.randrange(5))
        width = 5 if draw.random() < 0.8 else 3
        expected = [[*each, *[-1] * width][:width] for each in (*present, ())]
        assert tables.of(present, width).tolist() == expected


class Watched(History):
    read = 0

    def __getitem__(self, some):
        self.read += len(part := super().__getitem__(some))
        return part


@pytest.mark.parametrize("rows", [2, 3, 4])
def test_penalties_read_each_token_once_and_follow_sequences_that_come_and_go(rows):
    draw, penalties = random.Random(0), Penalties(open_device("cpu"), rows, vocab_size=12)
    sampling = Sampling(repetition_penalty=2, presence_penalty=0.25, frequency_penalty=0.5)
    histories = [Watched(draw.choices(range(12), k=4)) for _ in range(4)]
    for turn in range(30):
        present = [histories[0], *draw.sample(histories[1:], 1)]
        tokens = draw.choices(range(12), k=4)  # Each has its last token, and a draft.
        requests = [
            LogitsRequest(row, sampling, history=present[row // 2], drafts=row % 2, prompt_length=5)
            for row in range(4)
        ]
        penalties.count(requests)
        logits = penalties.apply(torch.ones(4, 12), requests, tokens, lambda ids: ids)
        for row, request in enumerate(requests):
            whole = [*request.history, *tokens[row - row % 2 : row + 1]]
            output = Counter(whole[5:])
            less = [0.25 * (i in output) + 0.5 * output[i] for i in range(12)]
            assert logits[row].tolist() == [0.5 - less[i] if i in whole else 1 for i in range(12)]
        assert histories[0].read == len(histories[0]), turn
        present[0] += tokens[:1]
        present[1] += tokens[2:]


@pytest.mark.parametrize(("others", "reads"), [(1, 1), (2, 2)])
def test_penalties_are_kept_for_a_sequence_that_sits_out_unless_its_row_is_needed(others, reads):
    penalties, sampling = Penalties(open_device("cpu"), 2, 12), Sampling(frequency_penalty=1)
    ours = LogitsRequest(0, sampling, history=Watched([1] * 3))
    penalties.count([ours])
    for _ in range(20):  # The rows of those that are gone serve again.
        penalties.count([LogitsRequest(i, sampling, history=Watched([2])) for i in range(others)])
    penalties.count([ours])
    assert ours.history.read == 3 * reads
    assert penalties.apply(torch.zeros(1, 4), [ours], [3], lambda x: x).tolist() == [[0, -3, 0, -1]]


def test_a_plain_list_is_counted_anew_in_each_step():
    penalties, sampling = Penalties(open_device("cpu"), 1, 12), Sampling(frequency_penalty=1)
    request = LogitsRequest(0, sampling, history=[1, 1])
    penalties.count([request])
    request.history[0] = 2
    penalties.count([request])
    logits = penalties.apply(torch.zeros(1, 4), [request], [3], lambda x: x)
    assert logits.tolist() == [[0, -1, -1, -1]]


def test_no_token_of_a_sequence_is_held_once_it_has_gone(tiny_dense):
    backend, history = on_torch(tiny_dense, open_device("cpu")), History([4, 5])
    read = LogitsRequest(0, Sampling(frequency_penalty=1), history=history, logprobs=1)
    backend.launch(Step([Chunk([6], 2, [0])], [read])).wait()
    watcher = weakref.ref(history)
    del history, read
    assert watcher() is None


def test_a_shape_without_room_for_its_graph_is_queued_node_by_node(tiny_dense, monkeypatch):
    def capture(work):
        if not captures:
            captures.append("too large")
            raise torch.OutOfMemoryError
        return lambda: captures.append("replayed")

    captures, device = ["the trial's"], open_device("cpu")
    monkeypatch.setattr(device, "capturing", lambda: capture)
    monkeypatch.setattr(backend_module, "_HOST_STEP", (4, 4))
    backend = on_torch(tiny_dense, device)
    captures.clear()
    backend._opened.runner.capture()
    for rows in (4, 2):
        backend.launch(Step([Chunk([5] * rows, 0, [0])])).wait()
    assert captures == ["too large", "replayed"]
