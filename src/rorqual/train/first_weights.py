"""Where training starts: a Markov head that is fitted already, and layers that add little to it.

A step for the head alone costs a fiftieth of one for the whole drafter.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from rorqual.train.network import Drafter, Layer, MarkovHead
from rorqual.train.objective import CandidateSampler, markov_loss
from rorqual.train.replies import Reply

_PASSES, _PAIRS, _MOST_STEPS = 2, 1024, 2000
_RATE = 0.03
_FAST_PAIRS = 8  # Of a head's rotating channels: those that tell neighbours apart.


def initialise(
    drafter: Drafter, replies: Sequence[Reply], vocabulary: CandidateSampler, features: Tensor
) -> None:
    """Set the drafter's first weights. `features` is a sample of those that training will give."""
    head = drafter.lm_head.weight
    centred = head - head.mean(0)
    inputs, outputs = drafter.markov_head.markov_w1.weight, drafter.markov_head.markov_w2.weight
    with torch.no_grad():
        for weight in drafter.confidence_head.parameters():
            weight.zero_()
        drafter.norm.weight.fill_(0.3 / centred.norm(dim=1).mean())
        # Tokens that the target finds alike begin alike.
        outputs.copy_(centred @ torch.randn(head.shape[1], outputs.shape[1]))
        outputs.mul_(0.3 / outputs.std())
        # The first channel holds how common a token is, which is all that follows an unseen one.
        inputs.zero_()
        inputs[:, 0] = 2
        outputs[:, 0] = (vocabulary.counts + 0.05).log() / 2
        _look_back(drafter, features, vocabulary.counts)
    _fit_markov(drafter.markov_head, replies, vocabulary)


def _look_back(drafter: Drafter, features: Tensor, counts: Tensor) -> None:
    """Point some heads at the last token of the context, whose states know most of what follows.

    Attention goes by distance alone where queries and keys are constant.
    """
    shape, layer = drafter.shape, drafter.layers[0]
    assert isinstance(layer, Layer)
    sampled = counts.float().multinomial(len(features), replacement=True)
    sampled[::4] = shape.mask_token_id
    rows = layer.input_layernorm(drafter.embed_tokens(sampled))
    context = drafter.hidden_norm(drafter.fc(features))
    back, half = -drafter.angles(torch.tensor([1]))[0, 0], shape.head_dim // 2
    fast = 4.0 * (torch.arange(half) < _FAST_PAIRS).repeat(2)
    key, query = fast * (torch.arange(2 * half) < half), fast * torch.cat([back.cos(), back.sin()])
    groups = (shape.num_key_value_heads, -1, shape.head_dim, shape.hidden_size)
    attention = layer.self_attn
    attention.k_proj.weight.view(groups)[:, 0] += key.outer(_constant_of(context))
    attention.q_proj.weight.view(groups)[:, 0] += query.outer(_constant_of(rows))
    attention.q_norm.weight.fill_(1.5)


def _constant_of(rows: Tensor) -> Tensor:
    """Find the weights whose product with every row is nearest to 1. They stand in for a bias."""
    moments = rows.T @ rows / len(rows) + torch.eye(rows.shape[1])
    return torch.linalg.solve(moments, rows.mean(0))


def _fit_markov(markov: MarkovHead, replies: Sequence[Reply], vocabulary: CandidateSampler) -> None:
    pairs = torch.tensor([pair for each in replies for pair in pairwise(each.tokens[each.start :])])
    order = torch.cat([torch.randperm(len(pairs)) for _ in range(_PASSES)])
    batches = torch.split(order, _PAIRS)[:_MOST_STEPS]
    optimiser = torch.optim.Adam(markov.parameters(), betas=(0.9, 0.98), fused=True)
    for step, batch in enumerate(batches):
        optimiser.param_groups[0]["lr"] = _RATE * (1 - step / len(batches))
        torch.autograd.backward(markov_loss(markov, pairs[batch], vocabulary))
        optimiser.step()
        optimiser.zero_grad(set_to_none=False)
