"""Traces a model's Python once into a graph of operations, which each back end lowers."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast, get_args

from rorqual.backends.act_order import sorted_by_group
from rorqual.backends.integrity import MappedFile
from rorqual.backends.layout import State
from rorqual.backends.ops import Drafter, Matrix, Ops, Outputs, T, Tensor
from rorqual.backends.sparse import SparseAttention

K = TypeVar("K")

_PRODUCTS = ("linear", "activate", "swiglu")  # Their first arguments are x and a matrix.


class Value:
    """A [tokens, width] matrix that a node will compute. It is known by its identity alone."""


@dataclass(eq=False)
class Node:
    """One use of an operation, with all its arguments in order and its defaults filled in."""

    name: str
    arguments: tuple[Any, ...]
    results: tuple[Value, ...] = ()
    writes_state: bool = False

    @cached_property
    def values(self) -> list[Value]:
        return [each for each in self.arguments if isinstance(each, Value)]

    @cached_property
    def states(self) -> list[State]:
        return [each for each in self.arguments if isinstance(each, State)]


Graph = list[Node]  # In the order in which they run.


class RowSet(IntEnum):
    """The rows that a node computes. A step is sorted so that each set is a prefix of the next."""

    READ = 0  # Those whose logits are wanted.
    LATE = 1  # Those that run the decoder, under decoder replay.
    ALL = 2


class DrafterGraphs(NamedTuple):
    context: Graph  # Joins each of the target's steps, to cache the drafter's context.
    block: Graph  # Runs on its own, to propose a block of tokens.
    outputs: Outputs[Value]  # Of `block`.


class _Tracer:
    """Implements `Ops` by appending a node for each call, and a gather before act-order."""

    def __init__(self) -> None:
        self.graph: Graph = []

    def __getattr__(self, name: str) -> Callable[..., object]:
        operation = getattr(Ops, name)
        signature = inspect.signature(operation)
        result_count = len(get_args(signature.return_annotation)) or 1

        def append(*positional: object, **named: object) -> object:
            bound = signature.bind(self, *positional, **named)
            bound.apply_defaults()
            _, *arguments = bound.arguments.values()
            if name in _PRODUCTS and (in_groups := sorted_by_group(arguments[1])):
                order, blocks = in_groups
                arguments[:2] = self.gather(arguments[0], order), blocks
            results = tuple(Value() for _ in range(result_count))
            writes_state = getattr(operation, "writes_state", False)
            self.graph.append(Node(name, tuple(arguments), results, writes_state))
            return results if result_count > 1 else results[0]

        return append


def trace(forward: Callable[[Ops[Value]], T]) -> tuple[Graph, T]:
    """Run `forward` on symbolic values, and return its graph and whatever it returned."""
    tracer = _Tracer()
    returned = forward(cast(Ops[Value], tracer))
    return tracer.graph, returned


def trace_drafter(drafter: Drafter, target: Graph, layers: Sequence[Value]) -> DrafterGraphs:
    """Trace a drafter that reads the target's `layers`. Refuse one made for another target."""
    drafter.check(embedding_of(target), len(layers))
    context, _ = trace(lambda ops: drafter.remember(ops, layers))
    return DrafterGraphs(context, *trace(drafter.forward))


def prune(graph: Graph, outputs: Iterable[Value]) -> Graph:
    """Keep only the nodes that the outputs depend on, for a pass whose state is thrown away."""
    kept, needed = [], set(outputs)
    for node in reversed(graph):
        if needed.intersection(node.results):
            kept.append(node)
            needed.update(node.values)
    return kept[::-1]


def row_sets(graph: Graph, decoder_replay: bool) -> list[RowSet]:
    """Give each node's rows: those that its readers compute, or all if it writes state."""
    needed: dict[Value, RowSet] = defaultdict(lambda: RowSet.READ)
    sets = []
    for node in reversed(graph):
        own = RowSet.READ
        if node.writes_state:
            late = any(isinstance(s, SparseAttention) and s.in_decoder for s in node.states)
            own = RowSet.LATE if late and decoder_replay else RowSet.ALL
        rows = max([own, *(needed[result] for result in node.results)])
        needed.update({value: max(rows, needed[value]) for value in node.values})
        sets.append(rows)
    return sets[::-1]


def states_of(graph: Graph) -> list[State]:
    """Give each state once, in order of first use."""
    return list(dict.fromkeys(state for node in graph for state in node.states))


def embedding_of(graph: Graph) -> Matrix:
    [table] = find(Matrix, next(node for node in graph if node.name == "embed"))
    return table


def walk(argument: Any) -> Iterator[object]:
    """Give the argument and all that it holds, down to matrices and tensors."""
    yield argument
    if isinstance(argument, tuple | list):
        for each in argument:
            yield from walk(each)
    elif is_dataclass(argument) and not isinstance(argument, Matrix | Tensor):
        for field in fields(argument):
            yield from walk(getattr(argument, field.name))


def find(kind: type[K], within: object) -> list[K]:
    """Give each thing of a kind once, in order of first use."""
    return list(dict.fromkeys(each for each in walk(within) if isinstance(each, kind)))


def source_files(within: object) -> set[Path]:
    """Give the files of the checkpoint that the weights within a graph come from."""
    files: set[Path] = set()
    for each in walk(within):
        if isinstance(each, MappedFile):
            files.add(each.path)
        elif isinstance(each, Matrix | Tensor):
            for tensor in (*each.parts, *each.biases) if isinstance(each, Matrix) else [each]:
                files.update(tensor.files)
    return files
