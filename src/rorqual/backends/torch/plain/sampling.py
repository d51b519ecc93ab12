"""From logits to tokens, with the noise of the CPU back end."""

import math

import torch
from torch import Tensor

from rorqual.backends.torch.operands import IN_PROMPT, SamplingTensors, Uses

_WORD = 2**32 - 1


def penalise(logits: Tensor, uses: Uses, rates: Tensor) -> Tensor:
    used = uses.table[uses.rows].scatter_add_(1, uses.recent.long(), uses.amounts)
    used = used[:, : logits.shape[1]]  # A pooling model has other outputs in their place.
    (repetition, presence, frequency), count = rates.chunk(3, 1), used % IN_PROMPT
    damped = torch.where(logits > 0, logits / repetition, logits * repetition)
    damped = torch.where(count > 0, damped - (presence + frequency * count), damped)
    return torch.where(used > 0, damped, logits)


def sample_tokens(logits: Tensor, params: SamplingTensors, masks: Tensor | None) -> Tensor:
    tokens = torch.arange(logits.shape[1], device=logits.device)
    if masks is not None:
        logits = logits.masked_fill(masks[:, tokens // 8] >> tokens % 8 & 1 == 0, -math.inf)
    best = logits.argmax(-1)
    if not params.temperatures.any():
        return best.int()
    # The best token has weight 1, and every filter is a floor under the weights. Ties are kept.
    weights = ((logits - logits.amax(-1, keepdim=True)) / params.temperatures[:, None]).exp()
    floors = params.min_p
    if params.top_k.any() or (params.top_p < 1).any():
        floors = floors.maximum(_floors(weights, params))
    scores = (weights / _noise(tokens, params.keys)).where(weights >= floors[:, None], 0)
    return scores.argmax(-1).where(params.temperatures > 0, best).int()


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1)


def _floors(weights: Tensor, params: SamplingTensors) -> Tensor:
    ranked = weights.sort(descending=True).values
    by_count = ranked.gather(1, (params.top_k[:, None].long() - 1) % ranked.shape[1])
    sums = ranked.where(ranked >= by_count, 0).cumsum(-1)
    short = (sums < params.top_p[:, None] * sums[:, -1:]).sum(-1, keepdim=True)
    return ranked.gather(1, short).where(params.top_p[:, None] < 1, by_count)[:, 0]


def _noise(tokens: Tensor, keys: Tensor) -> Tensor:
    """Give exponentially distributed noise."""
    low, high = (keys.long() & _WORD).chunk(2, -1)
    bits = _scramble(_scramble(tokens ^ low) + high & _WORD)
    uniform = (((bits >> 1).float() + 0.5) * 2**-31).clamp(max=1 - 2**-24)
    return -(-uniform).log1p()


def _scramble(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x7FEB352D & _WORD
    x = (x ^ x >> 15) * (0x846CA68B - 2**32) & _WORD  # The same low bits, without an overflow.
    return x ^ x >> 16
