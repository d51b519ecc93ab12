"""Every Triton kernel under the interpreter. That proves its indexing, not a GPU's rounding."""

import gc
import math
from functools import cache

import ml_dtypes
import numpy as np
import pytest
import torch

from rorqual.backends.torch import formats
from rorqual.backends.torch.kernels import attention, products
from rorqual.backends.torch.kernels.launching import Kernel
from rorqual.tools.bench.verify.kernels import RAGGED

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
    kernels = {each for each in gc.get_objects() if type(each) is Kernel}
    assert set().union(*(checked(name)[1] for name in RAGGED)) == kernels


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("BF16 product in stretches", products),
        ("MXFP4 gated product", products),
        ("Q4_K beside Q6_K", products),
        ("attention", attention),
        ("attention with a window and sinks", attention),
    ],
)
def test_splitting_a_sum_between_programs_changes_no_bit(name, module, interpreter, monkeypatch):
    grids, launch = [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *a, **k: grids.append(launch(*a, **k) or a[1]))
    [apart] = RAGGED[name].run(interpreter)
    count = len(grids)
    monkeypatch.setattr(module, "BUSY", 1)
    [together] = RAGGED[name].run(interpreter)
    assert math.prod(grids[count]) < math.prod(grids[0])
    assert torch.equal(apart, together)


@pytest.mark.parametrize(
    ("form", "dtype"),
    [(formats.WINDOW, ml_dtypes.float8_e4m3fn), (formats.INDEX, ml_dtypes.float4_e2m1fn)],
)
def test_the_reference_rounds_as_ml_dtypes_does(form, dtype):
    """Every value of the type, every midpoint, and their neighbours."""
    values = np.unique(np.arange(2**form.bits, dtype=np.uint8).view(dtype).astype(np.float32))
    values = values[np.isfinite(values)]
    middles = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, middles, *(np.nextafter(middles, to) for to in (-999, 999))])
    rows = torch.full((len(x), form.block), form.top)  # So that every scale is 1.
    rows[:, 1] = torch.from_numpy(x.astype(np.float32))
    rounded = formats.unpack(formats.pack(rows, form), form.block, form)
    assert rounded[:, 1].tolist() == rows[:, 1].numpy().astype(dtype).astype(np.float32).tolist()
