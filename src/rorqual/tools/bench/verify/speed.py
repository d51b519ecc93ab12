"""Measures a device's roofline, and our kernels' speed beside PyTorch's own."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch

from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.torch.device import Device, open_device
from rorqual.backends.torch.operands import Epilogue, HeadShape
from rorqual.tools.bench.limits import Roofline
from rorqual.tools.bench.verify.inputs import Inputs, pages_for
from rorqual.tools.bench.verify.jobs import Finding

_SCANNED_BYTES = 1 << 30  # Far beyond any cache, as a model's weights are.
_HEADS, _KV_HEADS, _HEAD_DIM = 32, 8, 128
_PAIRS = 7


def measure_limits(device: Device) -> Roofline:
    """Measure the device's roofline. All arithmetic counts at the rate of `torch.matmul`."""
    side, dtype = 1024 if device.is_host else 8192, device.operand(torch.bfloat16)
    with device.active():
        memory = torch.ones(min(_SCANNED_BYTES, device.free_bytes() // 4) // 4, device=device.where)
        square = torch.randn(side, side, dtype=dtype, device=device.where)
        reading, multiplying = alternate(device, memory.sum, lambda: square @ square.T)
    return Roofline(memory.nbytes / reading, *[2 * side**3 / multiplying] * 2)


def races(device_name: str | None) -> Iterator[Finding]:
    """Compare kernels at the shapes of Qwen3-8B, or on the host at an eighth of its sizes."""
    device = open_device(device_name)
    length = 256 if device.is_host else 2048
    with device.active():
        for rows in (1, length // 32, length // 4, length):
            yield _products(device, rows, 2 * length, 12 * length)
        for chunk in (
            range(length),
            range(7 * length, 8 * length),
            range(16 * length - 1, 16 * length),
        ):
            yield _attention(device, chunk)


def _products(device: Device, rows: int, inputs: int, outputs: int) -> Finding:
    make = Inputs(device, rows, slice(None))
    w = make.weight("BF16", 1, outputs, inputs)
    values = w.parts[0].floats(0)
    x = make.rows(inputs).to(values.dtype)
    ours = partial(device.kernels.product, x, w, Epilogue())
    seconds = alternate(device, ours, partial(torch.matmul, x, values.T))
    return _finding(f"product of {rows} x {inputs} x {outputs}", "torch.matmul", *seconds)


def _attention(device: Device, chunk: range) -> Finding:
    """Compare attention. PyTorch's has the easier task, since its keys are not in pages."""
    make = Inputs(device, len(chunk), slice(None))
    cache = make.heads(pages_for([chunk]), 2 * _KV_HEADS, _HEAD_DIM, "f16")
    queries, ranges = make.rows(_HEADS, _HEAD_DIM).to(make.half), make.ranges([chunk], None)
    plan = make.plan([chunk], None, HeadShape(_HEADS, _KV_HEADS, _HEAD_DIM, _HEAD_DIM))
    settings = (_HEAD_DIM**-0.5, None, _HEAD_DIM)
    ours = partial(device.kernels.attend, queries, cache, ranges, plan, *settings)
    planes = cache.rows.transpose(0, 1).reshape(1, 2 * _KV_HEADS, len(cache.rows) * PAGE_TOKENS, -1)
    keys, values = planes.to(make.half).chunk(2, 1)
    if (
        chunk.start
    ):  # It has no quick mask for this, so it gets as many keys as ours sees on average.
        keys, values = (each[:, :, : chunk.stop - len(chunk) // 2] for each in (keys, values))
    theirs = partial(
        torch.nn.functional.scaled_dot_product_attention,
        *(queries.transpose(0, 1)[None], keys, values),
        is_causal=not chunk.start,
        enable_gqa=True,
    )
    name = f"attention of {len(chunk)} to {chunk.stop} keys"
    return _finding(name, "PyTorch's attention", *alternate(device, ours, theirs))


def _finding(name: str, rival: str, seconds: float, rival_seconds: float) -> Finding:
    detail = f"{seconds * 1e6:.1f} µs, {rival_seconds / seconds:.0%} of {rival}"
    return Finding(name, None, detail, {"seconds": seconds, "rival_seconds": rival_seconds})


def alternate(device: Device, *works: Callable[[], object], repeats: int = 20) -> list[float]:
    """Give each one's median seconds, as a CUDA graph so that none waits for Python."""
    repeats, capture = 1 if device.is_host else repeats, device.capturing()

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
