"""Does to a checkpoint's tensors what llama.cpp's converter does, which the tests cannot run.

`benchmarks/gguf_families.py` checks that the two agree on every case, and records the settings that
the real one writes.
"""

import re

import gguf
import numpy as np

_LAYERS = 8  # More than any case has.
_INTERLEAVED = ("llama", "smollm3", "mistral3", "granite", "nemotron_h")
_DELTA_NETS = ("qwen3next", "qwen35", "qwen35moe", "qwen4exp")
# For architectures that the `gguf` package does not have yet, the nearest one that it has.
_NEAREST = {"lfm3": "lfm2", "qwen4exp": "qwen35moe"}
# From a checkpoint's names to those that the package's table knows, or to the file's own.
_RENAMED = {
    r"^(model\.)(language_model|text_model)\.": r"\1",
    r"^mtp\.layers\.0": "model.layers.LAST",
    r"^mtp\.fc": "blk.LAST.eh_proj",
    r"^mtp\.pre_fc_norm_(.)\w+": r"blk.LAST.\1norm",
    r"^mtp\.norm": "blk.LAST.shared_head.norm",
    r"shared_head\.norm": "nextn.shared_head_norm",
    r"\.(eh_proj|enorm|hnorm)": r".nextn.\1",
    r"^model\.layers(\.\d+\.nextn)": r"blk\1",
    r"dt_bias$": "dt_proj.bias",
    r"correction_bias$": "correction.bias",
    r"expert_bias$": "expert_bias.bias",
    r"_proj_bias$": "_proj.bias",
    r"(sinks|layer_scalar|experts\.\w+_proj)$": r"\1.weight",
    r"^model\.layers(\.\d+)\.router\.scale": r"blk\1.ffn_gate_inp.scale",
    r"^model\.layers(\.\d+)\.router\.per_expert_scale": r"blk\1.ffn_down_exps.scale",
    r"^model\.layers(\.\d+)\.post_operator_norm": r"blk\1.post_attention_norm",
    r"^model\.layers(\.\d+)\.post_ffn_norm": r"blk\1.post_ffw_norm",
    r"^model\.layers(\.\d+)\.self_attn\.gate_proj": r"blk\1.attn_gate",
    r"^model\.layers(\.\d+)\.attn_hyper_connection\.": r"blk\1.hc_attn_",
    r"^model\.layers(\.\d+)\.mlp_hyper_connection\.": r"blk\1.hc_ffn_",
    r"^model\.hyper_connection_mixer\.": "output_hc_",
    r"_(hc_(?=norm)|input_mix_weight_|block_(?=inject))([a-z]+)(_weight)?": r"_\2",
    r"^model\.layers(\.\d+)\.self_attn\.indexer\.(.)_layernorm": r"blk\1.indexer.\2_norm",
    r"^model\.layers(\.\d+)\.self_attn\.indexer\.index_": r"blk\1.indexer.",
    r".*ngram_embedding": "per_layer_token_embd",
    r"^model\.layers(\.\d+)\.ple\.(\w+?)(_proj)?\.": r"blk\1.ple_\2.",
}
_TOWERS = re.compile(r"vision|visual|connector")


def text_tensors(folder, settings):
    """Give a text model's tensors for a file with these settings, in float32 or as MXFP4."""
    kind = settings["general.architecture"]
    own = {key.removeprefix(f"{kind}."): value for key, value in settings.items()}
    stored = {name: each for name, each in _read(folder).items() if not _TOWERS.search(name)}
    tensors, table = {}, _name_table(_NEAREST.get(kind, kind))
    for name, array in _merged(stored).items():
        for pattern, new in _RENAMED.items():
            name = re.sub(pattern, new, name)
        name = name.replace("LAST", str(own["block_count"] - 1))
        for part, rows in _parts(name, array, kind, own).items():
            ours = table.get_name(part, try_suffixes=(".weight", ".bias")) or part
            tensors[ours] = rows if isinstance(rows, tuple) else _changed(ours, rows, kind, own)
    if kind == "lfm3":
        tensors["output_norm.weight"] = tensors.pop("token_embd_norm.weight")
    if kind in ("qwen35", "qwen4exp"):
        _fuse(tensors, "attn_qkv", "attn_gate", "attn_qkv_gate")
        _fuse(tensors, "ssm_beta", "ssm_alpha", "ssm_beta_alpha")
        for each in ("hc_attn", "hc_ffn"):
            _fuse(tensors, f"{each}_down", f"{each}_inject", f"{each}_down_inject")
    if kind in ("gemma4", "lfm3"):
        pairs = own["attention.key_length"] // 2
        turning = pairs // (4 if kind == "gemma4" else 2)
        tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < turning, 1, 1e30).astype("f4")
    return tensors


def tower_tensors(folder):
    """Give the tensors of a checkpoint's mmproj file."""
    tensors, table = {}, _name_table("clip")
    renamed = {
        r"^model\.visual\.merger\.linear_fc1": "mm.0",
        r"^model\.visual\.merger\.linear_fc2": "mm.2",
        r"^model\.visual\.merger\.norm": "v.post_ln",
        r"^model\.visual\.": "visual.",
        r"^model\.vision_tower\.encoder\.": "vision_model.model.",
        r"\.linear\.weight$": ".weight",
        r".*\.(position_embedding_table|pos_embedding)$": "v.position_embd.weight",
        r".*\.patch_dense": "v.patch_embd",
        r".*\.patch_ln": "v.patch_norm.",
        r".*\.pos_norm": "v.patch_norm.3",
    }
    suffixes = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
    for stored, array in _read(folder).items():
        if not _TOWERS.search(name := stored):
            continue
        for pattern, new in renamed.items():
            name = re.sub(pattern, new, name)
        name = table.get_name(name, try_suffixes=suffixes) or name
        if array.ndim == 5:
            array, tensors[f"{name}.1"] = array[:, :, 0], array[:, :, 1].copy()
        elif "input_proj" in stored:
            array = array.reshape(len(array), 2, 2, 3).transpose(0, 3, 1, 2)
        elif "patch_dense.weight" in stored or "patch_ln1" in stored:
            array = array.reshape(*array.shape[:-1], -1, 3).swapaxes(-1, -2).reshape(array.shape)
        elif stored.endswith("pos_embedding"):
            array = array.swapaxes(0, 1)
        tensors[name] = np.ascontiguousarray(array)
    return tensors


def _read(folder):
    import safetensors.torch

    stored = safetensors.torch.load_file(folder / "model.safetensors")
    return {n: (t.float() if t.is_floating_point() else t).numpy() for n, t in stored.items()}


def _name_table(kind):
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    return gguf.get_tensor_name_map(architecture, _LAYERS)


def _merged(stored):
    """Stack experts, join shards of n-grams, and join MXFP4's codes with their scales."""
    merged, groups = {}, {}
    for name in sorted(stored, key=len):  # So that number 10 follows number 9.
        if re.search(r"experts\.\d+\.|\.shard_\d+", name):
            groups.setdefault(re.sub(r"(?<=experts)\.\d+|\.shard_\d+", "", name), []).append(name)
        elif name.endswith("_blocks"):
            codes = np.stack([stored[name] & 15, stored[name] >> 4], -1)
            codes = codes.reshape(*codes.shape[:3], 32)
            scales = stored[name.replace("_blocks", "_scales")][..., None]
            blocks = np.concatenate([scales, codes[..., :16] | codes[..., 16:] << 4], -1)
            merged[name.removesuffix("_blocks")] = blocks.reshape(*blocks.shape[:2], -1)
        elif stored[name].dtype == np.float32:
            merged[name] = stored[name]
    for name, members in groups.items():
        join = np.stack if "experts" in name else np.concatenate
        usual = re.sub(r"^\w+(\.layers\.\d+)\.mixer\.experts", r"model\1.mlp.experts", name)
        merged[usual.replace("model.", "") if "feed_forward" in name else usual] = join(
            [stored[each] for each in members]
        )
    return merged


def _parts(name, array, kind, own):
    """Split a tensor as the converter does."""
    layer = name.split(".")[2:3]
    if kind == "gpt-oss" and "experts" in name:
        if array.dtype != np.uint8 and array.ndim == 3:
            array = array.swapaxes(1, 2)
        halves = {"gate": array[:, ::2], "up": array[:, 1::2]} if "gate_up" in name else {"": array}
        parts = {name.replace("gate_up", part): rows.copy() for part, rows in halves.items()}
        return {k: ("MXFP4", v) if v.dtype == np.uint8 else v for k, v in parts.items()}
    if "shared_mlp" in name or "input_linear" in name or ("gate_up" in name and kind != "gemma4"):
        suffix = "_exps" if array.ndim == 3 else "_shexp" if own.get("expert_count") else ""
        parts = ("down",) if "output_linear" in name else ("gate", "up")
        halves = zip(parts, np.split(array, len(parts), axis=-2), strict=True)
        return {f"blk.{layer[0]}.ffn_{part}{suffix}.weight": rows for part, rows in halves}
    if "kv_b_proj" in name:
        heads = array.reshape(own["attention.head_count"], -1, array.shape[1])
        keys, values = np.split(heads, [-own["attention.value_length_mla"]], axis=1)
        return {
            name.replace("kv_b", "k_b"): keys.swapaxes(1, 2),
            name.replace("kv_b", "v_b"): values,
        }
    if "in_proj_qkvz" in name:
        key, values = own["ssm.state_size"], own["ssm.inner_size"] // own["ssm.group_count"]
        groups = array.reshape(own["ssm.group_count"], -1, array.shape[1])
        *qkv, z = map(np.concatenate, np.split(groups, [key, 2 * key, -values], axis=1))
        prefix = f"blk.{layer[0]}"
        return {f"{prefix}.attn_qkv.weight": np.concatenate(qkv), f"{prefix}.attn_gate.weight": z}
    if "indexer.qk_proj" in name:
        halves = np.split(array, [-own["attention.indexer.key_length"]])
        return {name.replace("qk", side): rows for side, rows in zip("qk", halves, strict=True)}
    return {name: array}


def _changed(name, array, kind, own):
    module = name.split(".")[2] if name.startswith("blk.") else ""
    if "norm" in name and module != "ssm_norm" and kind in ("gemma3", *_DELTA_NETS):
        array = array + 1
    if module in ("attn_q", "attn_k") and kind.startswith(_INTERLEAVED):
        size = own.get(
            "attention.key_length", own["embedding_length"] // own["attention.head_count"]
        )
        array = array.reshape(-1, 2, size // 2, array[0].size).swapaxes(1, 2).reshape(array.shape)
    if module == "ssm_a":
        array = -np.exp(array)
    if "conv" in name and array.ndim == 3:
        array = array[:, 0]
    if kind in _DELTA_NETS[1:]:
        array = _tiled(module, array, own)
    elif kind not in _DELTA_NETS and module in ("ssm_a", "ssm_d", "ssm_norm"):
        array = array.reshape((own["ssm.group_count"], -1) if module == "ssm_norm" else (-1, 1))
    return np.ascontiguousarray(array)


def _tiled(module, array, own):
    """Put every key head's first value head first, then every one's second, and so on."""
    heads, values = own["ssm.time_step_rank"], own["ssm.inner_size"]
    order = np.arange(heads).reshape(own["ssm.group_count"], -1).T.ravel()
    channels = np.arange(values).reshape(heads, -1)[order].ravel()
    if module in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        return array[order]
    if module in ("attn_qkv", "attn_gate", "ssm_conv1d"):
        return np.concatenate([array[:-values], array[-values:][channels]])
    return array[:, channels] if module == "ssm_out" else array


def _fuse(tensors, first, second, fused):
    for name in [name for name in tensors if name.endswith(f".{first}.weight")]:
        parts = [tensors.pop(name), tensors.pop(name.replace(first, second))]
        tensors[name.replace(first, fused)] = np.concatenate(parts)
