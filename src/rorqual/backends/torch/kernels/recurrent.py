"""The causal convolution, the gated delta rule and Mamba-2's scan.

One loop takes a chunk's pending tokens from their logged inputs, and then its own. So every token
meets the same instructions, whether it is read in a prompt, decoded, or applied a step late.

The inputs are logged by a second kernel, since all the programs of the first read the old log.
"""

import torch
import triton.language as tl
from torch import Tensor

from rorqual.backends.torch.kernels.launching import (
    INTERPRETED,
    Kernel,
    await_inputs,
    blocks,
    inline,
    padded,
)
from rorqual.backends.torch.kernels.routing import softplus
from rorqual.backends.torch.kernels.rows import swish
from rorqual.backends.torch.operands import Filter, Rule, Span, Spans

_SPAN_FIELDS = tl.constexpr(len(Span._fields))
_CHANNELS = 512  # Of one program's inputs.
# A program keeps so many rows of a head's state in the registers of one warp, so it needs no
# barrier. The interpreter's time goes with the count of programs.
_VALUES = 32 if INTERPRETED else 4


def convolve(x: Tensor, taps: Filter, log: Tensor, spans: Spans) -> Tensor:
    x, (rows, width) = x.float(), x.shape
    out = torch.empty_like(x)
    _convolve(
        (rows, blocks(width, _CHANNELS)),
        *(out, x, log, *spans, taps.weight, taps.bias),
        SILU=taps.silu,
        TAPS=taps.weight.shape[1],
        WIDTH=width,
        STRIDE=log.stride(0),
        BLOCK=_CHANNELS,
    )
    _write_log(x, log, spans, back=taps.weight.shape[1] - 1)
    return out


def recur(x: Tensor, rule: Rule, states: Tensor, log: Tensor, spans: Spans) -> Tensor:
    x, (_, heads, value_dim, key_dim) = x.float(), states.shape
    out = x.new_empty(len(x), heads * value_dim)
    _recur(
        (len(spans.table), heads, blocks(value_dim, _VALUES)),
        *(out, x, states, log, spans.table, spans.order, spans.snapshots),
        *(rule.log_rates, rule.step_bias, rule.skip, *map(float, rule.step_limits), key_dim**-0.5),
        HEADS=heads,
        KEY_HEADS=rule.key_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        WIDTH=x.shape[1],
        STATE_STRIDE=states.stride(0),
        LOG_STRIDE=log.stride(0),
        KEYS=padded(key_dim),
        VALUES=_VALUES,
        num_warps=1,
    )
    _write_log(x, log, spans, back=0)
    return out


def _write_log(x: Tensor, log: Tensor, spans: Spans, back: int) -> None:
    _log_inputs(
        (len(spans.table), blocks(x.shape[1], _CHANNELS)),
        *(x, log, spans.table, spans.order),
        BACK=back,
        HEIGHT=padded(log.shape[1]),
        WIDTH=x.shape[1],
        STRIDE=log.stride(0),
        BLOCK=_CHANNELS,
    )


@Kernel
def _convolve(
    out: tl.tensor,
    x: tl.tensor,
    log: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    chunks: tl.tensor,
    positions: tl.tensor,
    snapshots: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    SILU: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    block, first, base, start, _, _ = _span(table, tl.load(chunks + row))
    inside, snapshot = at < WIDTH, tl.load(snapshots + row).to(tl.int64)
    earliest = tl.load(positions + row) - (TAPS - 1)
    y = tl.zeros((BLOCK,), tl.float32) if bias is None else tl.load(bias + at, inside, 0.0)
    for tap in tl.static_range(TAPS):
        position = earliest + tap
        logged = log + block * STRIDE + (position - base + TAPS - 1) * WIDTH
        source = _row_of(order + first, position - start, position >= start)
        inputs = tl.where(position >= start, x + source * WIDTH, logged)
        u = tl.load(inputs + at, inside & (position >= 0), 0.0)
        y += u * tl.load(weight + at * TAPS + tap, inside, 0.0)
        if tap > 0:
            tl.store(log + snapshot * STRIDE + (tap - 1) * WIDTH + at, u, inside & (snapshot >= 0))
    tl.store(out + row * WIDTH + at, swish(y, 1.0, 0.0) if SILU else y, inside)


@Kernel
def _recur(
    out: tl.tensor,
    x: tl.tensor,
    states: tl.tensor,
    log: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    snapshots: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    least_step: tl.float32,
    most_step: tl.float32,
    query_scale: tl.float32,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    LOG_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    await_inputs()
    ALL_KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    ALL_VALUES: tl.constexpr = HEADS * VALUE_DIM
    block, first, base, start, settled, end = _span(table, tl.program_id(0))
    head, across = tl.program_id(1), tl.arange(0, KEYS)
    down = tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    is_key, is_value = across < KEY_DIM, down < VALUE_DIM
    keys, values = head // (HEADS // KEY_HEADS) * KEY_DIM + across, head * VALUE_DIM + down
    cells, inside = states + values[:, None] * KEY_DIM + across[None, :], is_value[:, None] & is_key
    rate, bias = tl.exp(tl.load(log_rates + head)), tl.load(step_bias + head)

    if start >= end:
        return
    # Where a token's query, key, value and gates lie in its row.
    if skip is None:
        places = (keys, ALL_KEYS + keys, 2 * ALL_KEYS + values, WIDTH - HEADS + head)
    else:
        places = (ALL_VALUES + ALL_KEYS + keys, ALL_VALUES + keys, values, WIDTH - HEADS + head)
    order, logged = order + first - start, log + block * LOG_STRIDE - base.to(tl.int64) * WIDTH
    sources = (x, logged, snapshots, start, places, is_key, is_value)

    # Each token is loaded a turn early, and its row's number two.
    state = tl.load(cells + block * STATE_STRIDE, inside & (base > 0), 0.0)
    row, next_row = _row_of(order, base, start <= base), _next_row(order, base, start, end)
    token = _token(sources, base, row, HEADS, WIDTH)
    for position in range(base, end):
        query, key, value, step, beta, snapshot = token
        token = _token(sources, tl.minimum(position + 1, end - 1), next_row, HEADS, WIDTH)
        later_row = _next_row(order, position + 1, start, end)
        step = softplus(step + bias)
        if skip is None:
            query, key = _unit(query) * query_scale, _unit(key)
            state *= tl.exp(-rate * step)
            update = tl.sigmoid(beta) * (value - tl.sum(state * key[None, :], 1))
        else:
            step = tl.minimum(tl.maximum(step, least_step), most_step)
            state *= tl.exp(-rate * step)
            update = step * value
        state = tl.fma(update[:, None], key[None, :], state)

        y = tl.sum(state * query[None, :], 1)
        if skip is not None:
            y += tl.load(skip + head) * value
        tl.store(out + row * ALL_VALUES + values, y, is_value & (start <= position))
        if snapshot >= 0:
            tl.store(cells + snapshot.to(tl.int64) * STATE_STRIDE, state, inside)
        row, next_row = next_row, later_row
        if settled == position + 1:
            tl.store(cells + block * STATE_STRIDE, state, inside)


@Kernel
def _log_inputs(
    x: tl.tensor,
    log: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    BACK: tl.constexpr,  # A log starts so many tokens before its state's position.
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    block, first, base, start, settled, end = _span(table, tl.program_id(0))
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    slot = tl.arange(0, HEIGHT)[:, None]
    position, log = settled - BACK + slot, log + block * STRIDE + at
    live, fresh = (position < end) & (at < WIDTH) & (start < end), position >= start
    row = _row_of(order + first, position - start, fresh & (position < end))
    new = tl.load(x + row * WIDTH + at, live & fresh, 0.0)
    old = tl.load(log + (slot + settled - base) * WIDTH, live & ~fresh & (position >= 0), 0.0)
    tl.debug_barrier()  # The rows move up, over those that other threads read.
    tl.store(log + slot * WIDTH, tl.where(fresh, new, old), live)


@inline
def _span(table: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, ...]:
    """Load the fields of a `Span`."""
    at = table + chunk * _SPAN_FIELDS
    block, first = tl.load(at).to(tl.int64), tl.load(at + 1)
    return block, first, tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)


@inline
def _row_of(rows: tl.tensor, index: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(rows + index, live, 0).to(tl.int64)


@inline
def _next_row(rows: tl.tensor, position: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    return _row_of(rows, position + 1, (start <= position + 1) & (position + 1 < end))


@inline
def _token(
    sources: tl.tuple, position: tl.tensor, row: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Load a token's query, key, value, step and beta, and the block for a snapshot after it."""
    x, logged, snapshots, start, places, is_key, is_value = sources
    at = tl.where(start <= position, x + row * WIDTH, logged + position.to(tl.int64) * WIDTH)
    query, key = tl.load(at + places[0], is_key, 0.0), tl.load(at + places[1], is_key, 0.0)
    value, step = tl.load(at + places[2], is_value, 0.0), tl.load(at + places[3])
    snapshot = tl.load(snapshots + row, start <= position, -1)
    return query, key, value, step, tl.load(at + places[3] - HEADS), snapshot


@inline
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)
