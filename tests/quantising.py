"""Rewrites a checkpoint of floats in FP8 or MXFP4, laid out as their publishers do."""

import json

import safetensors.torch
import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def quantise(folder, settings):
    file, stored = folder / "model.safetensors", {}
    for name, weight in safetensors.torch.load_file(file).items():
        is_map = ("_proj" in name or ".feed_forward." in name) and weight.ndim > 1
        if settings["quant_method"] == "fp8" and is_map and weight.shape[-2] % 32 == 0:
            stored[name], stored[f"{name}_scale_inv"] = to_fp8(weight.float(), settings)
            if settings["activation_scheme"] == "static":
                stored[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
        elif settings["quant_method"] == "modelopt" and is_map:
            stored[name], scale = to_fp8(weight.float(), {"weight_block_size": None})
            stored[f"{name}_scale"] = scale.float()
            for unused in ["input_scale", "k_scale"] if "k_proj" in name else ["input_scale"]:
                stored[name.replace("weight", unused)] = torch.tensor([0.1])
        elif settings["quant_method"] == "mxfp4" and weight.ndim == 3:
            stored[f"{name}_blocks"], stored[f"{name}_scales"] = to_mxfp4(weight.float().mT)
        else:
            stored[name] = weight
    safetensors.torch.save_file(stored, file, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def dequantise(folder, copy):
    """The same weights in float32, by transformers' own decoding."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored = safetensors.torch.load_file(folder / "model.safetensors")
    for name in list(stored):
        if (base := name.removesuffix("_scale_inv")) != name:
            parts = stored[base], stored.pop(name).float()
            stored[base] = Fp8Dequantize(None)._dequantize_one(*parts, torch.float32)
        elif (base := name.removesuffix("_blocks")) != name:
            parts = stored.pop(name), stored.pop(f"{base}_scales")
            stored[base] = convert_moe_packed_tensors(*parts, dtype=torch.float32)
        elif name.endswith(".weight_scale"):
            base = name.removesuffix("_scale")
            stored[base] = stored[base].float() * stored.pop(name)
        elif name.endswith((".activation_scale", ".input_scale", ".k_scale")):
            del stored[name]
    copy.mkdir(exist_ok=True)
    safetensors.torch.save_file(stored, copy / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def to_fp8(weight, settings):
    """Neighbouring blocks get unlike scales, so that a wrong one shows."""
    if not (block := settings["weight_block_size"]):
        scale = (weight.abs().max() / 400).bfloat16()
        return (weight / scale).to(torch.float8_e4m3fn), scale
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    scales = peaks / 448 * (1 + torch.arange(peaks.numel()).reshape(peaks.shape) % 5)
    if settings.get("scale_fmt") == "ue8m0":
        scales = scales.log2().ceil().exp2().to(torch.float8_e8m0fnu)
    each = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    values = weight / each[..., : weight.shape[-2], : weight.shape[-1]]
    return values.to(torch.float8_e4m3fn), scales


def to_mxfp4(weight):
    blocks = weight.reshape(*weight.shape[:-1], -1, 32)
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    sizes = (blocks / exponents.exp2()).abs()
    codes = ((sizes[..., None] - E2M1).abs().argmin(-1) + 8 * (blocks < 0)).byte()
    pairs = codes[..., 0::2] | codes[..., 1::2] << 4
    return pairs.contiguous(), (exponents[..., 0] + 127).byte().contiguous()
