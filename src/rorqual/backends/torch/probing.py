"""Readies the choice of tiles for a GPU: rejects any that changes bits there, and loads tunings."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor
from triton import TritonError

from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.torch import planning
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.kernels import tiling
from rorqual.backends.torch.kernels.launching import HALF
from rorqual.backends.torch.operands import (
    SCALE_BLOCK,
    Epilogue,
    Heads,
    HeadShape,
    KeyRanges,
    Plan,
    Weight,
)
from rorqual.backends.torch.packing import Packing
from rorqual.backends.torch.splitting import SPLITS
from rorqual.util import host

log = logging.getLogger(__name__)

Probe = Callable[[], Tensor]

_SIDE = 256
_SHAPES = {HeadShape(4, 1, 64, 64), HeadShape(4, 1, 128, 128)}
_Tunings = list[tuple[tiling.Product, tiling.ProductTile]]

_probed: set[str | HeadShape] = set()


def prepare_tiles(device: Device, kinds: Iterable[str]) -> None:
    """Probe attention, and products with weights of these types, once in a process."""
    new = {"BF16", *SPLITS}.intersection(kinds) - _probed  # The others have one tile.
    noise = torch.Generator().manual_seed(0)
    probes: list[tuple[Probe, Sequence[tiling.Tile]]] = [
        (_product(device, noise, kind), tiling.product_tiles("packed" if kind in SPLITS else kind))
        for kind in new
    ]
    probes += [
        (_attention(device, noise, shape, quantised), tiling.attention_tiles(shape))
        for shape in _SHAPES - _probed
        for quantised in (False, True)
    ]
    with device.compiling():
        for probe, tiles in probes:
            for tile in tiles:
                tiling.run_with(tile, probe)
    for probe, (first, *others) in probes:
        expected = tiling.run_with(first, probe)
        for tile in others:
            try:
                is_same = torch.equal(tiling.run_with(tile, probe), expected)
                fault = "" if is_same else "it gives other bits"
            except TritonError as error:  # It may want more of the device than there is.
                fault = str(error).partition("\n")[0]
            if fault:
                log.info("%s is left out on %s: %s", tile, device.name, fault)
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


def _product(device: Device, noise: torch.Generator, kind: str) -> Probe:
    part = Packing(kind, 2 * _SIDE, device).random(1, _SIDE, noise)
    x = torch.randn(_SIDE, 2 * _SIDE, generator=noise).to(device.where)
    return partial(device.kernels.product, x, Weight((part,)), Epilogue())


def _attention(device: Device, noise: torch.Generator, shape: HeadShape, quantised: bool) -> Probe:
    """Make a probe of one prompt, whose keys are all in one span."""

    def randn(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=noise).to(device.where)

    put = partial(torch.tensor, dtype=torch.int32, device=device.where)
    pages, rows = _SIDE // PAGE_TOKENS, np.arange(_SIDE)
    cache = Heads(randn(pages, 2, PAGE_TOKENS, shape.dim).half(), None)
    if quantised:  # That is another kernel, which takes fewer keys at a time.
        scales = cache.rows[..., ::SCALE_BLOCK].abs().contiguous() / 24
        cache = Heads((24 * cache.rows).clamp(-127, 127).to(torch.int8), scales)
    queries = randn(_SIDE, shape.heads, shape.dim).to(HALF)
    ranges = KeyRanges(put(rows[None, :pages]), put(0 * rows), put(0 * rows), put(rows + 1))

    def probe() -> Tensor:
        limits = device.kernels.plan_limits(shape, _SIDE)
        work, slots = planning.plan([_SIDE], 0 * rows, rows + 1, limits)
        plan = Plan(put(rows), put(work), put(slots), capacity=0)
        return device.kernels.attend(queries, cache, ranges, plan, 0.2, None, shape.dim)

    return probe
