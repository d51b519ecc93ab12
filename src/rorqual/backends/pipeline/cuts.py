"""Where a traced graph can be cut into stages, and which values then pass from one to the next."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise

from rorqual.backends.ops import Matrix, Outputs
from rorqual.backends.tracer import Graph, Node, RowSet, Value, find, row_sets
from rorqual.core.errors import StartupError


@dataclass(frozen=True)
class Span:
    """Consecutive nodes of a graph, with the values that are live before and after them."""

    nodes: Graph
    inputs: list[Value]
    outputs: list[Value]

    @property
    def is_last(self) -> bool:
        return not self.outputs

    @property
    def kind(self) -> Hashable:
        """A key that is equal for spans that take equally long."""

        def kind_of(node: Node) -> Hashable:
            parts = [(part.shape, part.dtype) for m in find(Matrix, node) for part in m.parts]
            return node.name, *parts, *(state.window for state in node.states)

        return tuple(map(kind_of, self.nodes))

    def graph(self, widths: dict[Value, int]) -> Graph:
        """Give a graph of its own, which starts with `receive` nodes and ends with `send` nodes."""
        receives = [Node("receive", (i, widths[x]), (x,)) for i, x in enumerate(self.inputs)]
        sends = [Node("send", (x, i), (Value(),), True) for i, x in enumerate(self.outputs)]
        return [*receives, *self.nodes, *sends]


def segments_of(graph: Graph, outputs: Outputs[Value], context: Graph, replay: bool) -> list[Span]:
    """Cut a graph after every layer where it can be. A drafter's `context` will follow the last.

    Layers that share a cache stay together, and so do those that only some of a step's rows run.
    """
    nodes = graph + context
    rows = row_sets(nodes, replay)
    made = {value: at for at, node in enumerate(nodes) for value in node.results}
    last_read = {value: at for at, node in enumerate(nodes) for value in node.values}
    last_used = {state: at for at, node in enumerate(nodes) for state in node.states}
    first_used = {s: at for at, node in reversed([*enumerate(nodes)]) for s in node.states}

    live: dict[int, list[Value]] = {0: []}
    for cut in sorted({made[layer] + 1 for layer in outputs.layers[:-1]}):
        values = [each for each, last in last_read.items() if made[each] < cut <= last]
        shares_state = any(first_used[each] < cut <= last for each, last in last_used.items())
        if not shares_state and all(rows[made[each]] is RowSet.ALL for each in values):
            live[cut] = values
    live[len(graph)] = []
    return [Span(graph[start:end], live[start], live[end]) for start, end in pairwise(live)]


def joined(spans: list[Span]) -> Span:
    return Span([node for span in spans for node in span.nodes], spans[0].inputs, spans[-1].outputs)


def check_stages(segments: list[Span], stages: int) -> None:
    if stages > len(segments):
        raise StartupError(
            f"pipeline-parallel is {stages}, but this model's layers make at most {len(segments)} "
            + ("stages" if len(segments) > 1 else "stage")
        )
