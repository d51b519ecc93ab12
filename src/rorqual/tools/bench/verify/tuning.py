"""`rorqual bench --tune`: times every tile on a model's products, and saves the quickest."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from rorqual.backends.ops import Model
from rorqual.backends.torch import probing
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.kernels import products, tiling
from rorqual.backends.torch.operands import Epilogue, Weight
from rorqual.backends.torch.weights import Weights
from rorqual.backends.tracer import Graph, trace
from rorqual.tools.bench.verify.jobs import Finding
from rorqual.tools.bench.verify.speed import alternate

ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 768, 1024, 1536, 2048)
_BEYOND_CACHES = 200 << 20  # Bytes of weights that take turns.
_WORTH_KEEPING = 0.97  # Of the default's time. Less is noise.

Call = Callable[[], Tensor]


def tune(name: str, model: Model, device: Device) -> Iterator[Finding]:
    graph, weights = trace(model.forward)[0], Weights(device)
    weights.load(graph)
    uses: dict[tuple[tiling.Product, Epilogue, int], list[Weight]] = defaultdict(list)
    for w, epilogue, top_k in _products(graph, weights):
        if len(w.parts) == 1:  # Otherwise its parts could not be timed apart.
            uses[products.describe(w.parts[0], w.maps, top_k > 0, 1), epilogue, top_k].append(w)
    with device.compiling():
        for (product, epilogue, top_k), alike in uses.items():
            for tile in tiling.product_tiles(product.operands):
                tiling.run_with(tile, _calls(device, alike[:1], epilogue, top_k, 1)[0])
    for (product, epilogue, top_k), alike in uses.items():
        gains, times = {}, {}
        for rows in ROWS:
            sized = product._replace(pairs=tiling.round_pairs(rows * (top_k or product.maps)))
            seconds = _race(device, sized, _calls(device, alike, epilogue, top_k, rows))
            tiling.tuned.pop(sized, None)
            default, best = tiling.for_product(sized), min(seconds, key=seconds.__getitem__)
            if seconds[best] < _WORTH_KEEPING * seconds.get(default, 0):
                tiling.tuned[sized], gains[rows] = best, seconds[default] / seconds[best]
            times[str(rows)] = [(*tile, spent) for tile, spent in seconds.items()]
        detail = ", ".join(f"{gain:.2f}x at {rows} rows" for rows, gain in gains.items())
        label = f"{name}, {product.kind} {product.maps} x {product.inputs} x {product.outputs}"
        yield Finding(label, None, detail or "the default tiles are the quickest", times)
    yield Finding(name, None, f"its tiles are saved in {probing.save_tunings(device)}")


def _products(graph: Graph, weights: Weights) -> Iterator[tuple[Weight, Epilogue, int]]:
    """Give each product's weights and epilogue, and for experts, how many a row takes."""
    for node in graph:
        match node.name, node.arguments:
            case "linear", (_, w, *_):
                yield weights[w], Epilogue(), 0
            case "activate" | "swiglu", (_, w, activation):
                yield weights[w], Epilogue(activation, node.name == "swiglu"), 0
            case "mix_experts", (_, experts, *_):
                yield weights[experts.router], Epilogue(), 0
                epilogue = Epilogue(experts.activation, experts.gated)
                yield weights[experts.gate_up], epilogue, experts.top_k
                yield weights[experts.down], Epilogue(), experts.top_k


def _calls(
    device: Device, alike: list[Weight], epilogue: Epilogue, top_k: int, rows: int
) -> list[Call]:
    kernels, w = device.kernels, alike[0]
    size = sum(plane.nbytes for plane in w.parts[0].planes if plane is not None)
    x = torch.randn(rows, w.inputs * (1 if top_k else w.maps), device=device.where).to(
        device.narrow
    )
    if not top_k:
        return [
            partial(kernels.product, x, each, epilogue)
            for each in alike[: _BEYOND_CACHES // size + 1]
        ]
    ranks = (torch.rand(rows, w.maps, device=device.where).argsort() for _ in range(4))
    groups = [kernels.group(each[:, :top_k].int().contiguous(), w.maps) for each in ranks]
    return [partial(kernels.grouped_product, x, w, each, epilogue) for each in groups]


def _race(
    device: Device, product: tiling.Product, calls: list[Call]
) -> dict[tiling.ProductTile, float]:
    """Give the seconds of each tile that has the bits of the first, and is not hopeless."""
    first, *others = tiling.product_tiles(product.operands)
    rows, expected = product.pairs / product.maps, tiling.run_with(first, calls[0])
    hopeful = (tile for tile in others if rows <= 32 * tile.rows)
    tiles = [first, *(t for t in hopeful if torch.equal(tiling.run_with(t, calls[0]), expected))]

    def call_all() -> None:
        for call in calls:
            call()

    seconds = alternate(device, *(partial(tiling.run_with, t, call_all) for t in tiles), repeats=2)
    return {tile: spent / len(calls) for tile, spent in zip(tiles, seconds, strict=True)}
