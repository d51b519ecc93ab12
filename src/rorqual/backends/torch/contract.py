"""The kernels that `plain` and `kernels` both offer.

They are all the operations that add up more than a few numbers, the gates and the penalties. The
rest work element by element, which PyTorch does alike in any batch. A result may be narrower than
float32.
"""

from typing import Protocol

from torch import Tensor

from rorqual.backends.ops import Function
from rorqual.backends.torch.formats import Form
from rorqual.backends.torch.operands import (
    Epilogue,
    Filter,
    Groups,
    HeadNorms,
    Heads,
    HeadShape,
    KeyRanges,
    Norm,
    Paged,
    Plan,
    PlanLimits,
    Router,
    Rule,
    SamplingTensors,
    Sinkhorn,
    Slots,
    Spans,
    Uses,
    Weight,
)


class Kernels(Protocol):
    def normalise(self, x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
        """Normalise the last axis. With [rows, groups, size], the gain may have a row for each."""

    def gate(self, x: Tensor, gates: Tensor, function: Function, residual: Tensor | None) -> Tensor:
        """Do as `Ops.gate` does."""

    def product(self, x: Tensor, w: Weight, epilogue: Epilogue) -> Tensor:
        """Multiply x by a weight. Each map of a stack has its own share of x and of the result."""

    def route(self, logits: Tensor, router: Router, image_rows: Tensor) -> tuple[Tensor, Tensor]:
        """Give each row's experts, best first, and their weights. Those of padding are -1."""

    def group(self, experts: Tensor, count: int) -> Groups:
        """Sort pairs by their experts. Those outside range(count) are left out."""

    def grouped_product(self, x: Tensor, w: Weight, groups: Groups, epilogue: Epilogue) -> Tensor:
        """Multiply each (row, expert) pair of a group. Consecutive pairs share a row of x."""

    def combine(
        self, outputs: Tensor, shares: Tensor, scale: float, residual: Tensor | None
    ) -> Tensor:
        """residual + scale * the sum of a row's outputs times their shares, in that order."""

    def cache_heads(
        self,
        qkv: Tensor,
        heads: int,
        angles: Tensor | None,
        norms: HeadNorms,
        cache: Heads,
        slots: Slots,
    ) -> Tensor:
        """Apply norms and RoPE, cache keys and values, and give the queries as [rows, heads, dim].

        After `heads` queries, a row has keys and values, or keys that serve as both, or nothing.
        A row of `angles` is cosines and then sines, one for each of a head's first channels.
        """

    def cache_mla(
        self,
        rows: tuple[Tensor, Tensor, Tensor],
        angles: Tensor,
        norm: Norm,
        interleaved: bool,
        cache: Heads,
        slots: Slots,
    ) -> Tensor:
        """Do the same for the three rows of `Ops.attend_mla`."""

    def plan_limits(self, shape: HeadShape, rows: int) -> PlanLimits:
        """Say how `attend` wants its work cut, in a pass of so many rows."""

    def attend(
        self,
        queries: Tensor,
        cache: Heads,
        ranges: KeyRanges,
        plan: Plan,
        scale: float,
        sinks: Tensor | None,
        value_dim: int,
    ) -> Tensor: ...

    def convolve(self, x: Tensor, taps: Filter, log: Tensor, spans: Spans) -> Tensor:
        """Convolve each chunk. A block's log starts with its state: the last `taps - 1` inputs.

        Like `recur`, it allocates nothing once it has written to a block. So if memory runs out,
        all are as they were.
        """

    def recur(self, x: Tensor, rule: Rule, states: Tensor, log: Tensor, spans: Spans) -> Tensor:
        """Run the delta rule or Mamba-2's scan. A row of x is both of that operation's rows.

        `states` is [blocks, heads, value_dim, key_dim], and `log` is [blocks, tokens, x's width].
        """

    def pack(self, x: Tensor, angles: Tensor, form: Form) -> Tensor:
        """Apply RoPE to the end of each of [rows, heads, dim], and quantise it to bytes."""

    def score(self, queries: Tensor, weights: Tensor, keys: Paged, entries: Tensor) -> Tensor:
        """Score each row's `entries` against its packed queries. Entry -1 scores -infinity."""

    def score_blocks(self, queries: Tensor, keys: Paged, counts: Tensor) -> Tensor:
        """Score each row's first `counts` blocks against its heads. The rest score -infinity."""

    def highest(self, scores: Tensor, count: int) -> Tensor:
        """Give the places of the `count` best scores above -infinity, rising, and then -1."""

    def attend_sparse(
        self,
        queries: Tensor,
        angles: Tensor,
        window: Tensor,
        ranges: KeyRanges,
        chosen: tuple[Paged, Tensor] | None,
        scale: float,
        sinks: Tensor,
    ) -> Tensor: ...

    def weigh_streams(self, streams: Tensor, raw: Tensor, sinkhorn: Sinkhorn) -> Tensor:
        """Give a hyper-connection's weights. `raw` is its map of the streams, before their norm."""

    def inject(self, streams: Tensor, keys_and_value: Tensor, norm: Norm) -> Tensor:
        """Give the value for each stream, as far as that matches its key."""

    def penalise(self, logits: Tensor, uses: Uses, rates: Tensor) -> Tensor:
        """Lower the logits of used tokens. A row's rates are repetition, presence and frequency."""

    def sample_tokens(
        self, logits: Tensor, params: SamplingTensors, masks: Tensor | None
    ) -> Tensor:
        """Sample a token for each row. A mask has a bit for each token that is allowed."""

    def log_softmax(self, logits: Tensor) -> Tensor: ...
