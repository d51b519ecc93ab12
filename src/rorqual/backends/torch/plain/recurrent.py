"""The causal convolution, the gated delta rule and Mamba-2's scan, a chunk at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from rorqual.backends.torch.operands import Filter, Rule, Span, Spans

_Writes = list[tuple[Tensor, Tensor]]  # Places in the blocks, with their new contents.


class _Token(NamedTuple):
    """What a token brings to each head. Every field has an axis for the heads."""

    query: Tensor
    key: Tensor
    value: Tensor
    strength: Tensor
    decay: Tensor


def convolve(x: Tensor, taps: Filter, log: Tensor, spans: Spans) -> Tensor:
    out, back = torch.empty_like(x, dtype=torch.float32), taps.weight.shape[1] - 1
    writes: _Writes = []
    for span, rows, snapshots in _chunks(spans):
        inputs = _inputs(x[rows], log, span, back)
        y = (inputs[span.start - span.base :].unfold(0, back + 1, 1) * taps.weight).sum(-1)
        y = y if taps.bias is None else y + taps.bias
        out[rows] = silu(y) if taps.silu else y
        kept = inputs[span.settled - span.base :]
        writes.append((log[span.block, : len(kept)], kept))
        writes += [(log[b, :back], inputs[at - span.base :][:back]) for at, b in snapshots.items()]
    _apply(writes)
    return out


def recur(x: Tensor, rule: Rule, states: Tensor, log: Tensor, spans: Spans) -> Tensor:
    out = states.new_empty(len(x), *states.shape[1:3])
    writes: _Writes = []
    for span, rows, snapshots in _chunks(spans):
        inputs, results = _inputs(x[rows], log, span, 0), []
        state = states[span.block] if span.base else torch.zeros_like(states[0])
        for end, token in enumerate(_tokens(inputs, rule, *states.shape[1:]), span.base + 1):
            state = state * token.decay[:, None, None]
            error = token.value - _read(state, token.key) if rule.skip is None else token.value
            state = state + (token.strength[:, None] * error)[..., None] * token.key[:, None]
            y = _read(state, token.query)
            results.append(y if rule.skip is None else y + rule.skip[:, None] * token.value)
            if end in snapshots:
                writes.append((states[snapshots[end]], state))
            if end == span.settled:
                writes.append((states[span.block], state))
        out[rows] = torch.stack(results[span.start - span.base :])
        kept = inputs[span.settled - span.base :]
        writes.append((log[span.block, : len(kept)], kept))
    _apply(writes)
    return out.flatten(1)


def _chunks(spans: Spans) -> Iterator[tuple[Span, Tensor, dict[int, int]]]:
    """Give each chunk with its rows, and the blocks of its snapshots by position."""
    for span in map(Span._make, spans.table.tolist()):
        if span.start < span.end:
            rows = spans.order[span.first :][: span.end - span.start]
            ends = enumerate(spans.snapshots[rows].tolist(), span.start + 1)
            yield span, rows, {end: block for end, block in ends if block >= 0}


def _inputs(own: Tensor, log: Tensor, span: Span, back: int) -> Tensor:
    """Give the inputs from `back` tokens before the chunk's state to its end."""
    inputs = torch.cat([log[span.block, : back + span.start - span.base], own])
    inputs[: max(back - span.base, 0)] = 0
    return inputs


def _tokens(x: Tensor, rule: Rule, heads: int, value_dim: int, key_dim: int) -> Iterator[_Token]:
    def for_each_head(shared: Tensor) -> Tensor:
        return shared.unflatten(1, (-1, key_dim)).repeat_interleave(heads // rule.key_heads, 1)

    keys, values = rule.key_heads * key_dim, heads * value_dim
    if rule.skip is None:
        query, key, value, b, a = x.split_with_sizes([keys, keys, values, heads, heads], 1)
        query, key = _unit(for_each_head(query)) * key_dim**-0.5, _unit(for_each_head(key))
        strength, step = b.sigmoid(), softplus(a + rule.step_bias)
    else:
        value, key, query, dt = x.split_with_sizes([values, keys, keys, heads], 1)
        query, key = for_each_head(query), for_each_head(key)
        strength = step = softplus(dt + rule.step_bias).clamp(*rule.step_limits)
    decay = (-rule.log_rates.exp() * step).exp()
    return map(_Token, query, key, value.unflatten(1, (heads, -1)), strength, decay)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _read(state: Tensor, key: Tensor) -> Tensor:
    return (state * key[:, None]).sum(-1)


def _apply(writes: _Writes) -> None:
    for place, content in writes:
        place.copy_(content)
