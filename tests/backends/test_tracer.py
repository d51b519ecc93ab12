"""The graph that a model is traced into, and what the back ends must offer to lower it."""

import inspect

import pytest

from rorqual.backends.cpu.lowering import Lowering
from rorqual.backends.ops import Attention, Ops
from rorqual.backends.torch.operations import Pass
from rorqual.backends.tracer import RowSet, prune, row_sets, trace

OPERATIONS = [name for name in vars(Ops) if not name.startswith("_")]


def attention_between_activations(ops):
    before = ops.exact_gelu(ops.input_embeddings(96))
    mixed = ops.attend(before, Attention(1, 1, 32, scale=1.0, rope=None))
    return before, ops.exact_gelu(mixed)


@pytest.mark.parametrize("backend", [Lowering, Pass])
def test_each_back_end_takes_all_the_arguments_of_every_operation(backend):
    def arities(owner):
        return {n: len(inspect.signature(getattr(owner, n)).parameters) for n in OPERATIONS}

    assert arities(backend) == arities(Ops)


def test_after_the_last_write_of_state_only_rows_that_are_read_go_on():
    graph, _ = trace(attention_between_activations)
    assert [node.name for node in graph if node.writes_state] == ["attend"]
    assert row_sets(graph, decoder_replay=False) == [*[RowSet.ALL] * 3, RowSet.READ]


def test_pruning_keeps_only_what_the_outputs_need():
    graph, (before, _) = trace(attention_between_activations)
    assert [node.name for node in prune(graph, [before])] == ["input_embeddings", "exact_gelu"]
