"""Records small matrices as each format's own library packs them, and how it decodes them.

It takes compressed-tensors 0.21.0, autoawq 0.2.9, auto-round 0.16.1 (for GPTQ) and nvidia-modelopt
0.49.0, which the tests do without. Run it as `python -m tests.models.quantised.record`.
"""

import importlib
import importlib.util
import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import safetensors.torch
import torch

from tests.models.quantised.recorded import FILE, digest_of

ROWS = 32


def alone(name):
    """Import a module without its packages' own start-up, which needs much else."""
    top, *inner = name.split(".")
    spec = importlib.util.find_spec(top) if top not in sys.modules else sys.modules[top].__spec__
    [root] = spec.submodule_search_locations
    for depth in range(len(inner)):
        package = importlib.util.spec_from_loader(".".join([top, *inner[:depth]]), None)
        package.submodule_search_locations = [str(Path(root, *inner[:depth]))]
        sys.modules.setdefault(package.name, importlib.util.module_from_spec(package))
    return importlib.import_module(name)


def rounded(inputs, bits, group, symmetric):
    """A linear module whose weights lie on a random grid, with that grid's scales and zeros."""
    group = inputs if group < 0 else group
    scales = (0.01 + 0.1 * torch.rand(ROWS, -(-inputs // group))).half().float()
    zeros = torch.randint(1, 2**bits, scales.shape)
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    each = torch.arange(inputs) // group
    linear = torch.nn.Linear(inputs, ROWS, bias=False)
    linear.weight.data = (torch.randint(2**bits, (ROWS, inputs)) - zeros[:, each]) * scales[:, each]
    return linear, scales, zeros


def gptq(bits, group, inputs=256, sym=False, desc_act=False, format="gptq"):
    module = "qlinear_torch_zp" if format == "gptq" else "qlinear_torch"
    kind = importlib.import_module(f"auto_round_extension.torch.{module}").QuantLinear
    layer = kind(bits, group, inputs, ROWS, False)
    layer.device = "cpu"
    layer.pack(*rounded(inputs, bits, group, sym), device="cpu")
    g_idx = (torch.randperm(inputs) if desc_act else torch.arange(inputs)) // layer.group_size
    layer.register_buffer("g_idx", g_idx.int())
    settings = {"bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}
    settings |= {"quant_method": "gptq", "checkpoint_format": format}
    return settings, layer.state_dict(), layer(torch.eye(inputs).half()).T


def awq(group, inputs=256):
    gemm = alone("awq.modules.linear.gemm")
    linear, scales, zeros = rounded(inputs, 4, group, False)
    layer = gemm.WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
    floats = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, group).T
    settings = {"bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return {"quant_method": "awq"} | settings, layer.state_dict(), floats


def compressed(format, dtype=torch.bfloat16, shape=(ROWS, 256), **weights):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    weight = (torch.randn(shape) * torch.rand(shape[0], 1) + 0.2).to(dtype)
    rows = shape[0] if args.strategy == "tensor" else 1
    sides = args.block_structure or (rows, args.group_size or shape[1])
    least, most = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], sides, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    least, most = (each[0] if args.strategy == "tensor" else each for each in (least, most))
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(least, most, args, state.get("weight_global_scale"))
    state |= {"weight_scale": scales, "weight_zero_point": zeros}
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, scheme)
    groups = {"group_0": scheme.model_dump(mode="json")}
    settings = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    return settings, stored, compressor.decompress(stored, scheme)["weight"]


def modelopt(algorithm):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    weight, described = torch.randn(64, 128) * torch.rand(64, 1), {"quant_algo": algorithm}
    if algorithm == "NVFP4":
        codes, scales, scale = NVFP4QTensor.quantize(weight.bfloat16(), 16)
        floats = codes.dequantize(scale=scales, double_scale=scale, block_sizes={-1: 16})
        stored = {"weight_scale": scales, "weight_scale_2": scale}
    else:
        blocks = {-1: 32, -2: 32} if algorithm == "FP8_PB_WO" else None
        axis = 0 if algorithm == "FP8_PER_CHANNEL_PER_TOKEN" else None
        codes, scales = FP8QTensor.quantize(weight, axis=axis, block_sizes=blocks)
        floats = codes.dequantize(scale=scales, block_sizes=blocks)
        stored = {"weight_scale": scales[:, None, :, None] if blocks else scales.squeeze()}
        described |= {"group_size": 32} if blocks else {}
    settings = convert_hf_quant_config_format({"quantization": described})
    return settings, stored | {"weight": codes._quantized_data}, floats


def cases():
    """Each name ends with the type that we give it."""
    packed, fp8 = "pack-quantized", {"format": "float-quantized", "type": "float"}
    fp4 = {"num_bits": 4, "type": "float"}
    yield "AWQ INT4_128", awq(128)
    yield "AWQ in groups of 64 INT4_32", awq(64, 192)
    yield "GPTQ INT4_128", gptq(4, 128)
    yield "GPTQ version 2 INT4_32", gptq(4, 32, format="gptq_v2")
    yield "GPTQ symmetric Q4_0", gptq(4, 32, sym=True)
    yield "GPTQ with a short last group INT4_32", gptq(4, 128, 192)
    yield "GPTQ by rows INT8_128", gptq(8, -1, 128, desc_act=True)
    yield "GPTQ act-order F16", gptq(4, 128, 320, desc_act=True)
    yield "GPTQ act-order of 8 bits F16", gptq(8, 32, 128, sym=True, desc_act=True)
    yield "W4A16 INT4_128", compressed(packed, num_bits=4, group_size=128)
    yield "W4A16 INT4_32_BF16", compressed(packed, num_bits=4, group_size=32)
    yield "W4A16 Q4_0", compressed(packed, torch.float16, num_bits=4, group_size=64)
    yield (
        "W4A16 with zero points INT4_32",
        compressed(packed, torch.float16, (21, 256), num_bits=4, group_size=32, symmetric=False),
    )
    yield (
        "W8A16 with zero points INT8_32",
        compressed(packed, shape=(21, 96), strategy="channel", symmetric=False),
    )
    yield "W8A8 INT8_128", compressed("int-quantized", shape=(8, 256), strategy="channel")
    yield (
        "naive with one zero point INT8_32",
        compressed("naive-quantized", shape=(8, 96), num_bits=4, symmetric=False),
    )
    yield "one scale FP8", compressed(**fp8, shape=(32, 64))
    yield "one scale and odd rows FP8_ROWS", compressed(**fp8, shape=(21, 64))
    yield "a scale a row FP8_ROWS", compressed(**fp8, shape=(32, 64), strategy="channel")
    yield (
        "blocks FP8",
        compressed(**fp8, shape=(96, 96), strategy="block", block_structure=[64, 64]),
    )
    yield (
        "compressed NVFP4",
        compressed(
            "nvfp4-pack-quantized",
            **fp4 | {"group_size": 16, "strategy": "tensor_group"},
            scale_dtype=torch.float8_e4m3fn,
        ),
    )
    yield (
        "compressed MXFP4",
        compressed("mxfp4-pack-quantized", **fp4, group_size=32, scale_dtype=torch.uint8),
    )
    yield "ModelOpt NVFP4", modelopt("NVFP4")
    yield "ModelOpt FP8", modelopt("FP8")
    yield "ModelOpt FP8_ROWS", modelopt("FP8_PER_CHANNEL_PER_TOKEN")
    yield "ModelOpt blocks FP8", modelopt("FP8_PB_WO")


if __name__ == "__main__":
    # Only auto-round's calibration needs this large package.
    sys.modules["datasets"] = MagicMock(__spec__=ModuleSpec("datasets", None), __version__="4.0")
    torch.manual_seed(0)
    tensors, notes = {}, {}
    for name, (settings, stored, floats) in cases():
        tensors |= {f"{name}.{part}": each.contiguous() for part, each in stored.items()}
        dtype = str(floats.dtype).removeprefix("torch.")
        notes[name] = [settings, list(floats.shape), dtype, digest_of(floats.float().numpy())]
    safetensors.torch.save_file(tensors, FILE, {"cases": json.dumps(notes)})
