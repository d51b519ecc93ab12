"""Measures a device's roofline, and our kernels' speed beside PyTorch's own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch

from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.operands import Epilogue
from rorqual.tools.bench.limits import Roofline
from rorqual.tools.bench.verify.inputs import Inputs, pages_for

_SCANNED_BYTES = 1 << 30  # Far beyond any cache, as a model's weights are.
_HEADS, _HEAD_DIM = 32, 64
_PAIRS = 7


@dataclass(frozen=True)
class Comparison:
    name: str
    seconds: float
    rival: str
    rival_seconds: float


def measure_limits(device: Device) -> Roofline:
    """Measure the device's roofline. All arithmetic counts at the rate of `torch.matmul`."""
    side, dtype = 1024 if device.is_host else 8192, device.operand(torch.bfloat16)
    with device.active():
        memory = torch.ones(min(_SCANNED_BYTES, device.free_bytes() // 4) // 4, device=device.where)
        square = torch.randn(side, side, dtype=dtype, device=device.where)
        reading, multiplying = _alternate(device, memory.sum, lambda: square @ square.T)
    return Roofline(memory.nbytes / reading, *[2 * side**3 / multiplying] * 2)


def races(device: Device) -> list[Comparison]:
    """Compare kernels at the shapes of SmolLM2-1.7B, or on the host at an eighth of its lengths."""
    length = 256 if device.is_host else 2048
    with device.active():
        return [
            *(_products(device, rows) for rows in (1, 64, length)),
            _attention(device, range(length)),
            _attention(device, range(2 * length - 1, 2 * length)),
        ]


def _products(device: Device, rows: int, inputs: int = 2048, outputs: int = 8192) -> Comparison:
    make = Inputs(device, rows, slice(None))
    w = make.weight("BF16", 1, outputs, inputs)
    values = w.parts[0].floats(0)
    x = make.rows(inputs).to(values.dtype)
    ours = partial(device.kernels.product, x, w, Epilogue())
    seconds, theirs = _alternate(device, ours, partial(torch.matmul, x, values.T))
    return Comparison(f"product of {rows} x {inputs} x {outputs}", seconds, "torch.matmul", theirs)


def _attention(device: Device, chunk: range) -> Comparison:
    """Compare attention. PyTorch's has the easier task, since its keys are not in pages."""
    make = Inputs(device, len(chunk), slice(None))
    cache = make.heads(pages_for([chunk]), 2 * _HEADS, _HEAD_DIM, "f16")
    queries = make.rows(_HEADS, _HEAD_DIM).to(make.half)
    paging = (cache, make.ranges([chunk], None), make.tiles([chunk]))
    ours = partial(device.kernels.attend, queries, *paging, _HEAD_DIM**-0.5, None, _HEAD_DIM)
    planes = cache.rows.transpose(0, 1).reshape(1, 2 * _HEADS, len(cache.rows) * PAGE_TOKENS, -1)
    keys, values = planes.to(make.half).chunk(2, 1)
    theirs = partial(
        torch.nn.functional.scaled_dot_product_attention,
        queries.transpose(0, 1)[None],
        keys,
        values,
        is_causal=len(chunk) > 1,
    )
    seconds, rival_seconds = _alternate(device, ours, theirs)
    name = f"attention of {len(chunk)} to {chunk.stop} keys"
    return Comparison(name, seconds, "PyTorch's attention", rival_seconds)


def _alternate(device: Device, *works: Callable[[], object]) -> list[float]:
    """Give each one's median seconds, as a CUDA graph so that none waits for Python."""
    repeats, capture = 1 if device.is_host else 20, device.capturing()

    def repeated(work: Callable[[], object]) -> Callable[[], object]:
        def run() -> None:
            for _ in range(repeats):
                work()

        work()
        return capture(run) if capture else run

    def seconds(run: Callable[[], object]) -> float:
        start = device.record_event()
        run()
        (end := device.record_event()).synchronize()
        return start.elapsed_time(end) / 1000 / repeats

    runs = [repeated(work) for work in works]
    rounds = [[seconds(run) for run in runs] for _ in range(_PAIRS)]
    return [median(each) for each in zip(*rounds, strict=True)]
