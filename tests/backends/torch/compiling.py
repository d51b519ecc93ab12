"""Compiles the kernels for a GPU that is not there, and prints what came of each.

It needs a process of its own, since Triton is set up once: to compile, or to interpret.
"""

import json
import re
import sys

import torch
import triton
from triton.compiler import ASTSource, make_backend

from benchmarks.compiling import Absent, Driver, run_cases, stack_bytes
from rorqual.backends.torch import kernels
from rorqual.backends.torch.backend import TorchBackend
from rorqual.backends.torch.kernels import tiling
from rorqual.backends.torch.kernels.launching import Kernel, options
from rorqual.backends.torch.operands import Epilogue, Weight
from rorqual.backends.torch.packing import Packing
from rorqual.core.options import EngineOptions
from rorqual.models import Checkpoint, load_model
from rorqual.tools.bench.verify.kernels import REAL


def compile_real_shapes():
    def launch(kernel, grid, *arguments, **named):
        compiled = kernel.compiled.warmup(*arguments, grid=grid, **named, **options())
        seen[case, compiled.hash] = {
            "case": case,
            "kernel": compiled.name,
            "binary": len(compiled.asm["cubin"]),
            "shared": compiled.metadata.shared,
            "tensor memory": compiled.metadata.tmem_size or 0,
            "products": sorted(
                set(
                    re.findall(
                        r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)\S*", compiled.asm["ptx"]
                    )
                )
            ),
            "stack": stack_bytes(compiled),
            "atomic": bool(re.search(r"\b(atom|red)\.", compiled.asm["ptx"])),
        }

    seen, Kernel.__call__ = {}, launch
    for case, each in REAL.items():  # noqa: B007 (`launch` reads it)
        run_cases(each)
    return list(seen.values())


def additions_of_a_bias():
    """Count those outside the tensor cores, for a tile that is too shallow and one that is not."""

    def launch(kernel, grid, *arguments, **named):
        compiled = kernel.compiled.warmup(*arguments, grid=grid, **named, **options())
        counts.append(len(re.findall(r"arith\.addf|math\.fma", compiled.asm["ttir"])))

    counts, Kernel.__call__ = [], launch
    with torch.device("meta"):
        w = Weight((Packing("BF16", 64, Absent()).empty(1, 16),), torch.empty(1, 16))
        for depth in (32, 64):
            tile = tiling.ProductTile(16, 16, depth, 2, 3)
            tiling.run_with(tile, lambda: kernels.product(torch.empty(1, 64), w, Epilogue()))
    return counts


def type_check_models(folders):
    """The largest step and the smallest, as far as the compiler's front end."""

    def lower(self, key, signature, device, constants, options, attributes, warmup):
        target = triton.runtime.driver.active.get_current_target()
        backend, context = make_backend(target), triton._C.libtriton.ir.context()
        triton._C.libtriton.ir.load_dialects(context)
        backend.load_dialects(context)
        parts = (backend.get_codegen_implementation(options), backend.get_module_map(), context)
        if (self, key) not in seen:
            ASTSource(self, signature, constants, attributes).make_ir(target, options, *parts)
            seen.add((self, key))

    seen, triton.JITFunction._do_compile = set(), lower
    for folder in folders:
        model = load_model(Checkpoint.open(folder))
        settings = EngineOptions(backend="torch", memory=1 << 24)
        TorchBackend(model, settings, getattr(model, "drafter", None), device=Absent())
    return sorted({kernel.__name__ for kernel, _ in seen})


if __name__ == "__main__":
    torch.set_num_threads(1)
    capability, *folders = sys.argv[1:]
    triton.runtime.driver.set_active(Driver(int(capability)))
    if folders == ["--bias"]:
        print(json.dumps(additions_of_a_bias()))
    else:
        print(json.dumps(type_check_models(folders) if folders else compile_real_shapes()))
