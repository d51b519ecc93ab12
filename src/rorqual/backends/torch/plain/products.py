"""Matrix products, and the routing of rows to experts."""

import math

import torch
from torch import Tensor

from rorqual.backends.torch.operands import PADDING, Epilogue, Groups, Router, Weight
from rorqual.backends.torch.plain.rows import widened
from rorqual.backends.torch.planes import Part

_SLAB_WEIGHTS = 1 << 24  # Of a packed map, so many are widened at once.


def product(x: Tensor, w: Weight, epilogue: Epilogue) -> Tensor:
    shares = x.unflatten(1, (w.maps, -1)).transpose(0, 1)
    y = _mapped(shares, w, slice(None), epilogue).transpose(0, 1).flatten(1)
    y = y if epilogue.scale == 1 else y * epilogue.scale
    return y if epilogue.residual is None else epilogue.residual + y


def route(logits: Tensor, router: Router, image_rows: Tensor) -> tuple[Tensor, Tensor]:
    routing = router.routing
    if routing.scores == "SOFTMAX":
        scores, ranks = logits.softmax(-1), logits
    else:
        sigmoid = routing.scores == "SIGMOID"
        scores = logits.sigmoid() if sigmoid else torch.nn.functional.softplus(logits).sqrt()
        ranks = scores + router.biases[(image_rows >= 0).int()]
    if routing.top_groups < routing.groups:
        grouped = ranks.unflatten(1, (routing.groups, -1))
        worst = falling(grouped.topk(2).values.sum(-1))[:, routing.top_groups :]
        ranks = grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -math.inf)
    experts = falling(ranks.flatten(1))[:, : router.top_k]
    shares = scores.gather(1, experts)
    if routing.normalised:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    if router.scales is not None:
        shares = shares * router.scales[experts]
    return experts.int().masked_fill(image_rows[:, None] == PADDING, -1), shares


def falling(values: Tensor) -> Tensor:
    """Sort places by falling value, the earliest among equals."""
    return values.argsort(dim=-1, descending=True, stable=True)


def group(experts: Tensor, count: int) -> Groups:
    experts = experts.flatten()
    loads = (experts == torch.arange(count, device=experts.device)[:, None]).sum(-1)
    return Groups(experts.where(experts >= 0, count).argsort(stable=True).int(), loads.int())


def grouped_product(x: Tensor, w: Weight, groups: Groups, epilogue: Epilogue) -> Tensor:
    pairs, loads = len(groups.order), groups.loads.tolist()
    outputs = w.outputs // 2 if epilogue.gated else w.outputs
    out = widened(x.new_zeros(pairs, outputs, dtype=w.parts[0].dtype))
    for expert, mine in enumerate(torch.split(groups.order[: sum(loads)], loads)):
        if len(mine):
            out[mine] = _mapped(x[mine // (pairs // len(x))], w, expert, epilogue)
    return out


def combine(outputs: Tensor, shares: Tensor, scale: float, residual: Tensor | None) -> Tensor:
    y = scale * (outputs.unflatten(0, shares.shape) * shares[..., None]).sum(1)
    return y if residual is None else residual + y


def _mapped(x: Tensor, w: Weight, maps: int | slice, epilogue: Epilogue) -> Tensor:
    pieces = [
        widened(x.to(part.dtype) @ part.floats(maps, outputs).to(part.dtype).mT)
        for part in w.parts
        for outputs in _slabs(part)
    ]
    y = torch.cat(pieces, -1) if pieces[1:] else pieces[0]
    if w.bias is not None:
        y = y + w.bias[maps, None]
    if not epilogue.activation:
        return y
    slope, cubic, limit, shift, squared_relu = epilogue.activation
    gate, *up = y.chunk(2 if epilogue.gated else 1, -1)
    gate = gate.clamp(max=limit) if up else gate
    y = gate * (gate.relu() if squared_relu else (gate * (slope + cubic * gate * gate)).sigmoid())
    return y * (up[0].clamp(-limit, limit) + shift) if up else y


def _slabs(part: Part) -> list[slice]:
    rows = -(-_SLAB_WEIGHTS // part.inputs) if part.is_packed else part.outputs
    return [slice(first, first + rows) for first in range(0, part.outputs, rows)]
