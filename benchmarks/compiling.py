"""Compiles the kernels of `rorqual bench --verify` for a GPU that is not there.

It prints how many variants each part needs, the time to compile them, and those that spill.
"""

import argparse
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from benchmarks.report import Row, markdown
from rorqual.backends.torch import kernels, probing
from rorqual.backends.torch.backend import TorchBackend
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.kernels.launching import Kernel, options
from rorqual.backends.torch.packing import Packing
from rorqual.backends.torch.runner import Runner
from rorqual.backends.torch.weights import Weights
from rorqual.core.options import EngineOptions
from rorqual.models import load_generator
from rorqual.tools.bench.verify import models
from rorqual.tools.bench.verify.kernels import RAGGED, REAL, Case

# Bytes that a block may have. Cards of sm_86 and sm_89 run sm_80's code with less than an A100.
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10}


class Driver:
    """What Triton asks of a GPU's driver in order to compile."""

    def __init__(self, capability: int) -> None:
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0
        facts = {"multiprocessor_count": 132, "max_shared_mem": SHARED_MEMORY[capability]}
        self.utils = SimpleNamespace(get_device_properties=lambda device: facts)


class Absent(Device):
    """Its tensors have a GPU's types but no values, so the host cannot read one."""

    def __init__(self) -> None:
        super().__init__(torch.device("meta"), kernels)
        self.narrow = torch.bfloat16

    def free_bytes(self):
        return 80 << 30

    def release(self):
        pass

    def copy(self, source, target):
        target.zero_()

    def record_event(self):
        return Device(torch.device("cpu")).record_event()


class Starting(Absent):
    """It also goes through the probes and the shapes of graphs, as a GPU does at start."""

    def prepare_kernels(self, kinds):
        with patch("torch.equal", lambda *_: True):
            probing.prepare_tiles(self, kinds)

    def capturing(self):
        return lambda work: work


def stack_bytes(kernel: CompiledKernel) -> int:
    """Give the bytes that a thread spills."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.findall(rb"STACK:(\d+)", subprocess.check_output(command))[0])


def run_cases(*cases: Case) -> None:
    for each in cases:
        for rows in (slice(None), slice(1)):
            with torch.device("meta"):
                each.run(Absent(), rows)


def start_model(name: str, shallow: bool) -> None:
    """Start a back end on a random model, without drawing its matrices."""
    config = models.config_of(name, shallow=shallow, tiny=False)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(patch.object(Weights, "_pieces", zeros_if_small))
        stack.enter_context(patch.object(Weights, "digest", lambda *_: ""))
        stack.enter_context(patch.object(Packing, "fill", lambda *_: None))
        stack.enter_context(patch.object(Runner, "capture", lambda _: None))
        model = load_generator(models.RandomCheckpoint.create(name, config, folder))
        settings = EngineOptions(backend="torch", memory=1 << 30, replay="off")
        TorchBackend(model, settings, device=Starting())


def zeros_if_small(_weights, tensor, maps):
    return [tensor.read()] if torch.Size(tensor.shape).numel() < 1 << 18 else []


def cpu_seconds() -> float:
    """Give this process's, with those of the assembler."""
    return sum(os.times()[:4])


def compile_part(work: Callable[[], None], seen: set[str]) -> Row:
    """Compile the variants that some work launches, and that are not yet `seen`."""
    seconds, spills = [], []

    def launch(kernel, grid, *arguments, **named):
        began = cpu_seconds()
        compiled = kernel.compiled.warmup(*arguments, grid=grid, **named, **options())
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            seconds.append(cpu_seconds() - began)
            if size := stack_bytes(compiled):
                spills.append(f"`{compiled.name}`: {size}")

    with patch.object(Kernel, "__call__", launch):
        work()
    return {
        "Variants": str(len(seconds)),
        "Seconds": f"{sum(seconds):.0f}",
        "Bytes spilled": ", ".join(spills) or "none",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=SHARED_MEMORY)
    capability, seen = parser.parse_args().capability, set[str]()
    triton.runtime.driver.set_active(Driver(capability))
    parts = {
        f"{name}, {'a few layers' if shallow else 'whole'}": partial(start_model, name, shallow)
        for shallow in (True, False)
        for name in models.MODELS
    }
    parts["Kernels at real shapes"] = partial(run_cases, *REAL.values())
    parts["Kernels at ragged shapes"] = partial(run_cases, *RAGGED.values())
    with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
        rows = [{"Part": name} | compile_part(work, seen) for name, work in parts.items()]
    print(markdown(f"sm_{capability}", "CPU time, with an empty cache.", rows))


if __name__ == "__main__":
    main()
