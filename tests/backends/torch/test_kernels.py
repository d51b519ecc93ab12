"""Every Triton kernel under the interpreter. That proves its indexing, not a GPU's rounding."""

import math
from functools import cache

import ml_dtypes
import numpy as np
import pytest
import torch

from rorqual.backends.torch import formats, probing
from rorqual.backends.torch.kernels import attention, tiling
from rorqual.backends.torch.kernels.launching import Kernel
from rorqual.tools.bench.verify.kernels import RAGGED
from tests.backends.torch.opening import all_kernels

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def checked(interpreter):
    """A case's finding, and the kernels that it launched."""
    launch = Kernel.__call__

    @cache
    def check(name):
        def noting(kernel, *arguments, **named):
            launched.add(kernel)
            launch(kernel, *arguments, **named)

        launched = set()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Kernel, "__call__", noting)
            return RAGGED[name].check(name, interpreter), launched

    return check


@pytest.mark.parametrize("name", RAGGED)
def test_a_kernel_agrees_with_its_reference_and_ignores_its_batch(name, checked):
    finding, _ = checked(name)
    assert finding.error <= finding.tolerance <= 2e-3
    assert finding.same_bits


def test_every_kernel_is_checked(checked):
    assert set().union(*(checked(name)[1] for name in RAGGED)) == all_kernels()


@pytest.mark.parametrize(
    "name", ["attention", "attention with a window and sinks", "attention where spans grow"]
)
def test_splitting_keys_between_programs_changes_no_bit(name, interpreter, monkeypatch):
    grids, launch = [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *a, **k: grids.append(launch(*a, **k) or a[1]))
    [apart] = RAGGED[name].run(interpreter)
    count = len(grids)
    monkeypatch.setattr(attention, "BUSY", 1)
    [together] = RAGGED[name].run(interpreter)
    assert math.prod(grids[count]) < math.prod(grids[0])
    assert torch.equal(apart, together)


@pytest.mark.parametrize("name", ["BF16 product", "BF16 gated product", "FP8 experts"])
def test_every_tile_gives_a_product_the_same_bits(name, interpreter):
    results = []
    for tile in tiling.product_tiles("BF16" if "BF16" in name else "packed"):
        results += tiling.run_with(tile, lambda: RAGGED[name].run(interpreter))
    assert len(results) > 2
    assert all(torch.equal(each, results[0]) for each in results)


def test_a_tile_that_changes_bits_on_a_device_is_left_out(interpreter, monkeypatch):
    """The interpreter sums a tile's depth at once, so there the depth changes bits."""
    sound, odd = (tiling.ProductTile(256, 256, depth, 4, 4) for depth in (16, 8))
    tall = tiling.AttentionTile(128, 64, 128, 4, 3)
    monkeypatch.setattr(tiling, "product_tiles", lambda _: [sound, sound._replace(rows=128), odd])
    monkeypatch.setattr(tiling, "attention_tiles", lambda _: [tall, tall._replace(keys=32)])
    monkeypatch.setattr(tiling, "rejected", set())
    monkeypatch.setattr(probing, "_probed", set())
    monkeypatch.setattr(probing, "_SIDE", 64)
    probing.prepare_tiles(interpreter, ["F16", "FP8"])
    assert tiling.rejected == {odd, tall._replace(keys=32)}


def test_a_tile_that_changes_bits_only_with_quantised_kv_is_left_out(interpreter, monkeypatch):
    def attend(queries, cache, *_):
        height = tiling.for_attention(None, 0).height
        return torch.tensor(0 if cache.scales is None else height)

    monkeypatch.setattr(interpreter.kernels, "attend", attend)
    monkeypatch.setattr(tiling, "rejected", set())
    monkeypatch.setattr(probing, "_probed", set())
    probing.prepare_tiles(interpreter, [])
    assert [tile.height for tile in tiling.rejected] == [128]


@pytest.mark.parametrize(
    ("form", "dtype"),
    [(formats.WINDOW, ml_dtypes.float8_e4m3fn), (formats.INDEX, ml_dtypes.float4_e2m1fn)],
)
def test_the_reference_and_the_kernel_round_as_ml_dtypes_does(form, dtype, interpreter):
    """Every value of the type, every midpoint, and their neighbours."""
    values = np.unique(np.arange(2**form.bits, dtype=np.uint8).view(dtype).astype(np.float32))
    values = values[np.isfinite(values)]
    middles = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, middles, *(np.nextafter(middles, to) for to in (-999, 999))])
    rows = torch.full((len(x), form.block), form.top)  # So that every scale is 1.
    rows[:, 1] = torch.from_numpy(x.astype(np.float32))
    rounded = formats.unpack(formats.pack(rows, form), form.block, form)
    assert rounded[:, 1].tolist() == rows[:, 1].numpy().astype(dtype).astype(np.float32).tolist()
    unturned = torch.tensor([[1.0, 0.0]])
    packed = interpreter.kernels.pack(rows[None], unturned, form)[0]
    assert torch.equal(formats.unpack(packed, form.block, form), rounded)
