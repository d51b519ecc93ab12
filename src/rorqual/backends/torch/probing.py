"""Readies the choice of tiles for a GPU: rejects any that changes bits there, and loads tunings."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor

from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.torch import planning
from rorqual.backends.torch.buffers import upload
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.kernels import tiling
from rorqual.backends.torch.operands import Epilogue, Heads, HeadShape, KeyRanges, Plan, Weight
from rorqual.backends.torch.packing import Packing
from rorqual.backends.torch.splitting import SPLITS
from rorqual.util import host

log = logging.getLogger(__name__)

_SIDE = 256
_SHAPES = {HeadShape(4, 1, 64, 64), HeadShape(4, 1, 128, 128)}
_Tunings = list[tuple[tiling.Product, tiling.ProductTile]]

_probed: set[str | HeadShape] = set()


def prepare_tiles(device: Device, kinds: Iterable[str]) -> None:
    """Probe attention, and products with weights of these types, once in a process."""
    new = {"BF16", *SPLITS}.intersection(kinds) - _probed  # The others have one tile.
    noise = torch.Generator(device.where).manual_seed(0)
    probes: list[tuple[Callable[[], Tensor], Sequence[tiling.Tile]]] = [
        (_product(device, noise, kind), tiling.product_tiles("packed" if kind in SPLITS else kind))
        for kind in new
    ]
    probes += [(_attention(device, noise, s), tiling.attention_tiles(s)) for s in _SHAPES - _probed]
    with device.compiling():
        for probe, tiles in probes:
            _results(probe, tiles)
    for probe, tiles in probes:
        results = _results(probe, tiles)
        for tile, result in zip(tiles, results, strict=True):
            if not torch.equal(result, results[0]):
                log.info("%s gives other bits with %s, which is left out", device.name, tile)
                tiling.rejected.add(tile)
    if probes:
        _probed.update(new, _SHAPES)
        _load_tunings(device)


def save_tunings(device: Device) -> Path:
    (path := _tunings_file(device)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.encode(list(tiling.tuned.items())))
    return path


def _load_tunings(device: Device) -> None:
    try:
        saved = msgspec.json.decode(_tunings_file(device).read_bytes(), type=_Tunings)
        tiling.tuned = {p: tile for p, tile in saved if tile in tiling.product_tiles(p.operands)}
    except FileNotFoundError:
        pass
    except (OSError, KeyError, msgspec.DecodeError) as error:
        log.warning("%s is left out (%s); run `rorqual bench --tune`", _tunings_file(device), error)


def _tunings_file(device: Device) -> Path:
    return host.cache_folder() / "tiles" / f"{device.name.replace('/', ' ')}.json"


def _results(probe: Callable[[], Tensor], tiles: Sequence[tiling.Tile]) -> list[Tensor]:
    results = []
    for tile in tiles:
        with tiling.forcing(tile):
            results.append(probe())
    return results


def _product(device: Device, noise: torch.Generator, kind: str) -> Callable[[], Tensor]:
    part = Packing(kind, 2 * _SIDE, device).empty(1, _SIDE)
    for plane, layout in zip(part.planes, part.layouts, strict=True):
        if plane is not None and layout is not None:
            drawn = torch.rand(plane.shape, generator=noise, device=device.where)
            low, high = (118, 123) if layout.kind == "E8M0" else (0, 127)  # As FP8, 127 is NaN.
            plane.copy_(drawn - 0.5 if plane.is_floating_point() else low + (high - low) * drawn)
    x = torch.randn(_SIDE, 2 * _SIDE, generator=noise, device=device.where)
    return partial(device.kernels.product, x, Weight((part,)), Epilogue())


def _attention(device: Device, noise: torch.Generator, shape: HeadShape) -> Callable[[], Tensor]:
    randn = partial(torch.randn, generator=noise, device=device.where)
    pages, rows = _SIDE // PAGE_TOKENS, np.arange(_SIDE)
    cache = Heads(randn(pages, 2, PAGE_TOKENS, shape.dim).half(), None)
    queries = randn(_SIDE, shape.heads, shape.dim).to(
        torch.float32 if device.is_host else torch.half
    )

    def probe() -> Tensor:
        limits = device.kernels.plan_limits(shape, _SIDE)
        work, slots = planning.plan([_SIDE], 0 * rows, rows + 1, limits)
        arrays: tuple[planning.Integers, ...] = (
            rows[None, :pages],
            0 * rows,
            0 * rows,
            rows + 1,
            rows,
            work,
            slots,
        )
        sent = [
            *upload(device, {str(i): a.astype(np.int32) for i, a in enumerate(arrays)}).values()
        ]
        ranges, plan = (
            KeyRanges(sent[0], sent[1], sent[2], sent[3]),
            Plan(sent[4], sent[5], sent[6], 0),
        )
        return device.kernels.attend(queries, cache, ranges, plan, 0.2, None, shape.dim)

    return probe
