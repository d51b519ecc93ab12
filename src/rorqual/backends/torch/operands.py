"""What kernels take, besides rows of floats. Every index is an int32."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from rorqual.backends.ops import Activation, Routing
from rorqual.backends.torch.planes import Part

PADDING = -2  # In place of a row's number among those of images, which for a token is -1.
IN_PROMPT = 1 << 24  # A token's uses are this, if the prompt has it, plus its count in the output.
SCALE_BLOCK = 32  # The channels of a quantised weight, key or value that share a scale.


@dataclass(frozen=True)
class Weight:
    """A stack of matrices on a device, in as many parts as its outputs have types."""

    parts: tuple[Part, ...]
    bias: Tensor | None = None  # [maps, outputs]

    @property
    def maps(self) -> int:
        return len(self.parts[0].planes.codes)

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    @property
    def inputs(self) -> int:
        return self.parts[0].inputs

    def look_up(self, rows: Tensor) -> Tensor:
        """Give rows of a table, which has one map of one type, in float32."""
        [part] = self.parts
        return part.floats(0, rows).float()


class Epilogue(NamedTuple):
    """What follows a product and its bias: residual + scale * activation(the product)."""

    activation: Activation | None = None
    gated: bool = False
    scale: float = 1.0
    residual: Tensor | None = None


class Norm(NamedTuple):
    gain: Tensor
    epsilon: float
    bias: Tensor | None = None  # With one, the mean is taken out first.


class HeadNorms(NamedTuple):
    query: Norm | None = None
    key: Norm | None = None
    value: Norm | None = None


class Sinkhorn(NamedTuple):
    """The parameters of a `HyperConnection`, without its map."""

    base: Tensor
    scale: Tensor
    rounds: int
    floor: float
    epsilon: float


class Router(NamedTuple):
    routing: Routing
    top_k: int
    biases: Tensor  # [2, experts]: for tokens, and for the rows of images.
    scales: Tensor | None = None  # Of each expert's weight.


class Groups(NamedTuple):
    """(Row, expert) pairs, by expert."""

    order: Tensor  # The pairs' numbers.
    loads: Tensor  # How many of them each expert has.


class Slots(NamedTuple):
    """The slot mapping: where each row is cached. Rows that cache nothing have the spare page."""

    pages: Tensor
    offsets: Tensor


class Heads(NamedTuple):
    """A layer's cache. Its planes are each KV head's keys and then the values, or one for both."""

    rows: Tensor  # [pages, planes, PAGE_TOKENS, dim], in float16 or int8.
    scales: Tensor | None  # For int8: a float16 for each SCALE_BLOCK channels.

    @property
    def kv_heads(self) -> int:
        return max(self.rows.shape[1] // 2, 1)


class KeyRanges(NamedTuple):
    """The positions that each row attends to, and the block tables that hold them."""

    block_tables: Tensor  # [chunks, pages]
    chunks: Tensor  # Each row's.
    begins: Tensor
    ends: Tensor
    # With these, begins and ends count within each row's own positions, and a tile is one row.
    selected: Tensor | None = None


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    value_dim: int


class PlanLimits(NamedTuple):
    """What a kernel for attention wants of its `Plan`."""

    tokens: int  # Of a tile, at most.
    items: int = 0  # So many would keep the device busy.
    slots: int = 0


class WorkItem(NamedTuple):
    """A tile of one chunk's tokens, with some or all of their keys. An empty one is all zeros."""

    place: Any  # Its first, in `Plan.order`.
    count: Any
    chunk: Any
    first_key: Any
    end_key: Any
    span_size: Any  # Of its first span.
    slot: Any  # For that span's result for its first token, if the tile is split.
    spans: Any  # Those of the whole tile if it is split, and otherwise 0.


class Plan(NamedTuple):
    """How attention's work is dealt to programs."""

    order: Tensor  # The rows in the order of their chunks and positions.
    work: Tensor  # `WorkItem`s.
    slots: Tensor  # [rows, 2]: the first of each row's partial results, and their count.
    capacity: int  # No more slots are used.


class Span(NamedTuple):
    """A chunk, as recurrent layers see it. The last four are positions."""

    block: int
    first: int  # Its first place in `Spans.order`.
    base: int  # Where its state stands. The tokens from here to its start are in the log.
    start: int
    settled: int  # Where its state is to stand. The tokens from here on are to be logged.
    end: int


class Spans(NamedTuple):
    """A step's chunks, as recurrent layers see them."""

    table: Tensor  # A `Span` for each chunk, and then any number of empty ones.
    order: Tensor  # The rows in the order of their chunks and positions.
    chunks: Tensor  # Each row's, like the next two.
    positions: Tensor
    snapshots: Tensor  # The block that gets the state after the row, or -1.


class Filter(NamedTuple):
    """The parameters of a `Convolution`."""

    weight: Tensor
    bias: Tensor | None
    silu: bool


class Rule(NamedTuple):
    """The parameters of a `DeltaNet`, or with a `skip`, of a `Mamba`."""

    key_heads: int
    log_rates: Tensor
    step_bias: Tensor
    skip: Tensor | None = None
    step_limits: tuple[float, float] = (0.0, math.inf)


class Paged(NamedTuple):
    """Rows in pages. Number i of a sequence is in its page i // rows.shape[1]."""

    rows: Tensor  # [pages, rows in a page, a row]
    block_tables: Tensor
    chunks: Tensor


class Uses(NamedTuple):
    """The tokens that each row's sequence has used, as `IN_PROMPT` counts them."""

    table: Tensor  # [sequences, vocabulary]
    rows: Tensor  # Each row's place in the table.
    recent: Tensor  # [rows, any]: tokens that the table still lacks,
    amounts: Tensor  # and what each adds to it.


class SamplingTensors(NamedTuple):
    """Each row's sampling parameters."""

    temperatures: Tensor  # 0 takes the likeliest.
    top_k: Tensor  # 0 keeps all.
    top_p: Tensor
    min_p: Tensor
    keys: Tensor  # [rows, 2]: the halves of the noise's key, the low one first.
