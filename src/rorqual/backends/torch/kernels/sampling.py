"""From logits to tokens, with the noise of the CPU back end.

A program has a row, and passes over the vocabulary three times at most. For top-k and top-p it
lists the tokens that may be among them, and then bisects that list for a floor; it never sorts.
"""

import torch
import triton.language as tl
from torch import Tensor

from rorqual.backends.torch import operands
from rorqual.backends.torch.kernels.launching import Kernel, await_inputs, blocks, inline, padded
from rorqual.backends.torch.operands import SamplingTensors, Uses

NEVER = tl.constexpr(float("-inf"))
IN_PROMPT = tl.constexpr(operands.IN_PROMPT)
_MOST_AT_ONCE, _PENALISED_AT_ONCE = 4096, 1024


def penalise(logits: Tensor, uses: Uses, rates: Tensor) -> Tensor:
    out, (rows, size) = torch.empty_like(logits), logits.shape
    _penalise(
        (rows, blocks(size, _PENALISED_AT_ONCE)),
        *(out, logits, *uses, uses.recent.shape[1], rates),
        SIZE=size,
        STRIDE=uses.table.stride(0),
        BLOCK=_PENALISED_AT_ONCE,
    )
    return out


def sample_tokens(logits: Tensor, params: SamplingTensors, masks: Tensor | None) -> Tensor:
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    lists = (torch.empty_like(logits), torch.empty_like(logits, dtype=torch.int32))
    _sample((len(logits),), tokens, *lists, logits, masks, *params, **_shape(logits))
    return tokens


def log_softmax(logits: Tensor) -> Tensor:
    out = torch.empty_like(logits)
    _log_softmax((len(logits),), out, logits, **_shape(logits))
    return out


def _shape(logits: Tensor) -> dict[str, int]:
    size = logits.shape[1]
    return {"SIZE": size, "BLOCK": min(padded(size), _MOST_AT_ONCE), "num_warps": 16}


@Kernel
def _penalise(
    out: tl.tensor,
    logits: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    recent: tl.tensor,
    amounts: tl.tensor,
    width: tl.int32,
    rates: tl.tensor,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, token = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * SIZE + token, token < SIZE)
    used = tl.load(table + tl.load(rows + row) * STRIDE + token, token < SIZE, 0)
    for at in range(row * width, (row + 1) * width):
        used += tl.where(token == tl.load(recent + at), tl.load(amounts + at), 0)
    rates += 3 * row
    repetition, presence, frequency = tl.load(rates), tl.load(rates + 1), tl.load(rates + 2)
    damped, count = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), used % IN_PROMPT
    damped = tl.where(count > 0, damped - (presence + frequency * count), damped)
    tl.store(out + row * SIZE + token, tl.where(used > 0, damped, x), token < SIZE)


@Kernel
def _sample(
    tokens: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    logits: tl.tensor,
    masks: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    keys: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    weights, ids, logits = weights + row * SIZE, ids + row * SIZE, logits + row * SIZE
    peaks, places = tl.full((BLOCK,), NEVER, tl.float32), lane
    for first in tl.range(0, SIZE, BLOCK, loop_unroll_factor=4):
        x = _allowed(logits, masks, first + lane, SIZE)
        peaks, places = _higher(peaks, places, x, first + lane)
    peak, token = tl.max(peaks), _best(peaks, places)

    temperature = tl.load(temperatures + row)
    if temperature > 0:
        # The best token has weight 1, and every filter is a floor under the weights. Ties are kept.
        floor, top_k, top_p = 0.0, tl.load(top_ks + row), tl.load(top_ps + row)
        count, is_listed, total = SIZE, (top_k > 0) | (top_p < 1), 0.0
        if is_listed:
            if top_k > 0:  # The k best of the lanes' peaks are no better than the k best of all.
                tl.store(weights + lane, tl.exp((peaks - peak) / temperature), lane < SIZE)
                tl.debug_barrier()
                floor = _highest_floor(weights, min(SIZE, BLOCK), 0.0, top_k * 1.0, True, BLOCK)
            else:  # Those below this floor are together less than half of what top-p drops.
                sums = tl.zeros((BLOCK,), tl.float32)
                for first in tl.range(0, SIZE, BLOCK, loop_unroll_factor=4):
                    x = _allowed(logits, masks, first + lane, SIZE)
                    sums += tl.exp((x - peak) / temperature)
                total = tl.sum(sums)
                floor = (1 - top_p) * total / (2 * SIZE)
            tl.debug_barrier()
            count = 0
            for first in range(0, SIZE, BLOCK):
                weight = tl.exp((_allowed(logits, masks, first + lane, SIZE) - peak) / temperature)
                kept = ((weight >= floor) & (weight > 0)).to(tl.int32)
                place = count + tl.cumsum(kept, 0) - 1
                tl.store(weights + place, weight, kept > 0)
                tl.store(ids + place, first + lane, kept > 0)
                count += tl.sum(kept)
            tl.debug_barrier()
            if top_k > 0:
                floor = _highest_floor(weights, count, floor, top_k * 1.0, True, BLOCK)
                total = _tally(weights, count, floor, False, BLOCK)
            if top_p < 1:
                floor = _highest_floor(weights, count, floor, top_p * total, False, BLOCK)
        floor = tl.maximum(floor, tl.load(min_ps + row))

        # The Gumbel-max rule, exponentiated: the greatest weight / noise wins.
        best, winners = tl.zeros((BLOCK,), tl.float32), tl.full((BLOCK,), token, tl.int32)
        for first in range(0, count, BLOCK):
            at = first + lane
            if is_listed:
                weight, at = (
                    tl.load(weights + at, at < count, 0.0),
                    tl.load(ids + at, at < count, 0),
                )
            else:
                weight = tl.exp((_allowed(logits, masks, at, SIZE) - peak) / temperature)
            scores = tl.where(weight < floor, 0.0, weight / _noise(at, keys + 2 * row))
            best, winners = _higher(best, winners, scores, at)
        token = _best(best, winners)
    tl.store(tokens + row, tl.minimum(token, SIZE - 1))


@Kernel
def _log_softmax(
    out: tl.tensor, logits: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    await_inputs()
    out, logits = out + tl.program_id(0) * SIZE, logits + tl.program_id(0) * SIZE
    peaks, sums = tl.full((BLOCK,), NEVER, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, SIZE, BLOCK):
        peaks = tl.maximum(peaks, _allowed(logits, None, first + tl.arange(0, BLOCK), SIZE))
    peak = tl.max(peaks)
    for first in range(0, SIZE, BLOCK):
        sums += tl.exp(_allowed(logits, None, first + tl.arange(0, BLOCK), SIZE) - peak)
    log_total = tl.log(tl.sum(sums))
    for first in range(0, SIZE, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(out + at, _allowed(logits, None, at, SIZE) - peak - log_total, at < SIZE)


@inline
def _allowed(logits: tl.tensor, masks: tl.tensor, at: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    x = tl.load(logits + at, at < SIZE, NEVER)
    if masks is not None:
        bits = tl.load(masks + tl.program_id(0) * tl.cdiv(SIZE, 8) + at // 8, at < SIZE, 0)
        x = tl.where((bits.to(tl.int32) >> at % 8 & 1) != 0, x, NEVER)
    return x


@inline
def _higher(
    best: tl.tensor, tokens: tl.tensor, scores: tl.tensor, at: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Keep each lane's highest score so far, the earliest among equals."""
    return tl.maximum(best, scores), tl.where(scores > best, at, tokens)


@inline
def _best(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Give the token with the highest score, the lowest among equals."""
    return tl.min(tl.where(scores == tl.max(scores), tokens, 0x7FFFFFFF))


@inline
def _tally(
    weights: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    COUNTING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Count or sum the weights that reach the floor. The result never rises with the floor."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        weight = tl.load(weights + at, at < count, -1.0)
        sums += tl.where(weight < floor, 0.0, 1.0 if COUNTING else weight)
    return tl.sum(sums)


@inline
def _highest_floor(
    weights: tl.tensor,
    count: tl.tensor,
    least: tl.tensor,
    goal: tl.tensor,
    COUNTING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Bisect on a float's bits for the highest floor, up to 1, whose tally reaches the goal."""
    low, high = tl.cast(least, tl.int32, bitcast=True), tl.full((), 0x3F800000, tl.int32)
    while low < high:
        middle = (low + high + 1) // 2
        enough = (
            _tally(weights, count, middle.to(tl.float32, bitcast=True), COUNTING, BLOCK) >= goal
        )
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@inline
def _noise(token: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Give exponentially distributed noise, as -log(1 - u)."""
    low, high = tl.load(key).to(tl.uint32), tl.load(key + 1).to(tl.uint32)
    bits = _scramble(_scramble(token.to(tl.uint32) ^ low) + high)
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # Unlikely tokens win on its smallest values, so those avoid the rounding of 1 - u.
    z = u / (2 - u)
    w = z * z
    series = 2 * z * (1 + w * (1 / 3 + w * (1 / 5 + w * (1 / 7 + w / 9))))
    return tl.where(u < 0.25, series, -tl.log(1 - u))


@inline
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16
