"""Rewrites a checkpoint of floats in integers, NVFP4 or FP8 by rows, as its publishers would."""

import json
import re
import shutil

import numpy as np
import safetensors.torch
import torch

from tests.quantising import E2M1


def gptq(bits=4, group_size=32, sym=False, desc_act=False, **more):
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return {"quant_method": "gptq", "damp_percent": 0.01} | settings | more


def awq(**more):
    return {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"} | more


def compressed(*groups, format="pack-quantized", **more):
    """Each group is the settings of its weights, and perhaps its `targets`."""
    groups = [{"targets": each.pop("targets", ["Linear"]), "weights": each} for each in groups]
    named = {f"group_{index}": each for index, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": named} | more


def rewritten(source, folder, settings, modules):
    """Give a quantised copy of a checkpoint, and a copy with the same values as floats.

    `modules` maps patterns of names to functions, which give a matrix's tensors and values.
    """
    stored, floats = ({**safetensors.torch.load_file(source / "model.safetensors")} for _ in "12")
    for name, weight in floats.items():
        module = name.removesuffix(".weight")
        convert = next((modules[each] for each in modules if re.search(each, module)), None)
        if convert and weight.ndim == 2:
            parts, floats[name] = convert(stored.pop(name).float())
            stored = {f"{module}.{part}": each for part, each in parts.items()} | stored
    for name, tensors in (("quantised", stored), ("floats", floats)):
        shutil.copytree(source, folder / name)
        save(tensors, folder / name)
    configure(folder / "quantised", quantization_config=settings)
    return folder / "quantised", folder / "floats"


def save(tensors, folder):
    contiguous = {name: each.contiguous().clone() for name, each in tensors.items()}
    safetensors.torch.save_file(contiguous, folder / "model.safetensors")


def configure(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | settings))


def to_gptq(weight, bits=4, group=32, symmetric=False, seed=None):
    """With a seed it is in act-order, which is the same for all matrices of a width."""
    codes, scales, zeros, groups, floats = _rounded(weight, bits, group, symmetric, seed)
    ones = words(torch.ones_like(zeros.T), bits)
    parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - ones}
    bias = torch.zeros(len(weight)).half()
    return parts | {"scales": scales.T.half(), "g_idx": groups.int(), "bias": bias}, floats


def to_awq(weight, group=64):
    codes, scales, zeros, _, floats = _rounded(weight, 4, group, False, None)
    order = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    parts = {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4)}
    return parts | {"scales": scales.T.half()}, floats


def to_packed(weight, bits=4, group=32, symmetric=True, seed=None):
    codes, scales, zeros, groups, floats = _rounded(weight, bits, group, symmetric, seed)
    parts = {"weight_packed": words(codes, bits), "weight_scale": scales.bfloat16()}
    parts |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
    parts |= {} if seed is None else {"weight_g_idx": groups.int()}
    return parts | {"weight_shape": torch.tensor(weight.shape)}, floats


def to_bytes(weight):
    codes, scales, _, _, floats = _rounded(weight, 8, weight.shape[1], True, None)
    inputs = {"input_scale": torch.ones(1), "input_zero_point": torch.ones(1, dtype=torch.int8)}
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales} | inputs, floats


def to_fp8_rows(weight):
    scales = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales


def to_nvfp4(weight):
    blocks, scale = weight.unflatten(1, (-1, 16)), weight.abs().max() / 6 / 448
    steps = (blocks.abs().amax(-1, keepdim=True) / 6 / scale).to(torch.float8_e4m3fn)
    units = steps.float() * scale
    sizes = ((blocks / units).abs()[..., None] - E2M1).abs().argmin(-1)
    pairs = words((sizes + 8 * (blocks < 0)).flatten(1), 4).view(torch.uint8)
    parts = {"weight": pairs, "weight_scale": steps[..., 0], "weight_scale_2": scale}
    return parts | {"input_scale": torch.ones(())}, (E2M1[sizes] * blocks.sign() * units).flatten(1)


def words(codes, bits):
    """Pack each row's codes into 32-bit words, from their lowest bits up."""
    each = codes.numpy().astype(np.uint32).reshape(len(codes), -1, 32 // bits)
    shifted = each << np.arange(0, 32, bits, dtype=np.uint32)
    return torch.from_numpy(np.ascontiguousarray(shifted.sum(-1, np.uint32)).view(np.int32))


def _rounded(weight, bits, group, symmetric, seed):
    """Scales have three significant bits, so that 16-bit floats hold the weights exactly."""
    rows, inputs = weight.shape
    order = np.arange(inputs) if seed is None else np.random.default_rng(seed).permutation(inputs)
    groups = torch.from_numpy(order) // group
    peaks = torch.stack([weight[:, groups == g].abs().amax(1) for g in groups.unique()], 1)
    digits, powers = torch.frexp(peaks / 2 ** (bits - 1))
    scales = torch.ldexp((8 * digits).ceil() / 8, powers)
    shifts = torch.arange(scales.numel()).view(rows, -1) % 3 - 1
    zeros = 2 ** (bits - 1) + shifts * (not symmetric)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups]
