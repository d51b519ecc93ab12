"""Tiny checkpoints of every GGUF architecture, with only the settings that such a file can hold."""

import itertools
import json
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np

from benchmarks.quality import prompt_logits
from rorqual.backends.opening import open_backend
from rorqual.backends.step import Anchor, Chunk, Step
from rorqual.core.options import EngineOptions
from rorqual.core.request import Sampling
from rorqual.engine import Engine
from rorqual.models import Checkpoint, load_model
from rorqual.models.mtp import DEEPSEEK, QWEN, Names
from tests.checkpoints import FAMILIES, MINISTRAL_ROPE, write_tiny
from tests.converting import text_tensors, tower_tensors
from tests.driving import random_tokens
from tests.ggufs import random_blocks, text_settings
from tests.pictures import drawn, write_tiny_vlm

# By case, the settings that the real converter wrote: into the model's file, and into its mmproj.
RECORDED = Path(__file__).with_name("gguf_settings.jsonl")
PROMPT = random_tokens(70)
OPTIONS = {"weights": "stored", "threads": 1, "memory": 2**25}
# The K types need rows of 256 weights.
WIDE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "shared_intermediate_size": 256,
}
# A block of a K type then spans all the value heads, which the converter reorders.
DELTA_NET = {"linear_num_value_heads": 8}
YARN = {key: value for key, value in MINISTRAL_ROPE.items() if key != "llama_4_scaling_beta"}
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
GRANITE_4 = {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
# The family of each, and its settings.
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "smollm3": ("smollm3", {}),
    "mistral3": ("ministral3", {}),
    "granite": ("granite", {}),
    "granite 4": ("granitemoehybrid", GRANITE_4 | NO_EXPERTS),
    "granitemoe": ("granitemoe", {}),
    "granitemoe 4": ("granitemoehybrid", GRANITE_4),
    "granitehybrid": ("granitemoehybrid", {}),
    "granitehybrid dense": ("granitemoehybrid", NO_EXPERTS),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3moe": ("qwen3_moe", {}),
    "qwen3next": ("qwen3_next", DELTA_NET),
    "qwen35": ("qwen3_5_text", DELTA_NET),
    "qwen35moe": ("qwen3_5_moe_text", DELTA_NET),
    "qwen4exp": ("qwen4_exp_text", DELTA_NET | {"partial_rotary_factor": 0.25}),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 32},
    ),
    "gemma4": ("gemma4_text", {}),
    "gemma4 moe": ("gemma4_text", GEMMA_EXPERTS),
    "gpt-oss": ("gpt_oss", {"swiglu_limit": 7.0}),
    "gpt-oss mxfp4": ("gpt_oss-mxfp4", {"swiglu_limit": 7.0}),
    "deepseek2": ("deepseek_v3", {"kv_lora_rank": 256, "rope_parameters": YARN}),
    "deepseek2 glm": ("glm4_moe_lite", {}),
    "glm4moe": ("glm4_moe", {}),
    "nemotron_h": ("nemotron_h", {"hybrid_override_pattern": "M-*-M"}),
    "nemotron_h_moe": ("nemotron_h", {"hybrid_override_pattern": "ME*EM", "moe_latent_size": 64}),
    "lfm2": ("lfm2", {}),
    "lfm2moe": ("lfm2_moe", {}),
    "lfm3": ("lfm3", {}),
}
# With the changes to their towers. Rows of 32 weights can be quantised.
_TOWER = {"hidden_size": 64, "intermediate_size": 96}
VISION_CASES = {
    "idefics3": {},
    "qwen3_5": _TOWER,
    "qwen3_5_moe": _TOWER,
    "gemma4 small": _TOWER | {"position_embedding_size": 840},
    "gemma4 large": _TOWER | {"position_embedding_size": 840},
    "gemma4_unified": {"mm_posemb_size": 280, "mm_embed_dim": 64, "output_proj_dims": 64},
}
MTP_HEADS = dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), QWEN) | dict.fromkeys(
    ("deepseek2 glm", "glm4moe"), DEEPSEEK
)


def write_case(folder, case, *, wide=False):
    family, settings = CASES[case]
    widths = {name: size for name, size in WIDE.items() if wide and name in FAMILIES[family]}
    write_tiny(folder, family, **widths | settings)
    if case in MTP_HEADS:
        _add_mtp_head(folder, MTP_HEADS[case])
    if family == "granitemoehybrid":  # The converter only knows the published names of layers.
        config = (folder / "config.json").read_text().replace("linear_attention", "mamba")
        (folder / "config.json").write_text(config.replace("full_attention", "attention"))
    return folder


def write_vision_case(folder, case):
    """A file does not say how large an image may be, so the processors are the published ones."""
    from tests.models.multimodal import tiny

    if case == "idefics3":
        return write_tiny_vlm(folder)
    tiny.write_case(folder, case, **VISION_CASES[case])
    if case.startswith("qwen"):
        size = {"shortest_edge": 64 * 8**2, "longest_edge": 16384 * 8**2}
        settings = tiny.QWEN_PROCESSOR | {"size": size}
    else:
        settings = {"patch_size": 2, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    return folder


def converted(folder, case):
    """The settings and tensors of a case's file, and then those of its mmproj if it has one."""
    lines = map(json.loads, RECORDED.read_text().splitlines())
    text, *tower = next(settings for name, *settings in lines if name == case)
    files = [(text | text_settings(folder), text_tensors(folder, text))]
    return files + [(settings, tower_tensors(folder)) for settings in tower]


def quantised(tensors):
    """The tensors with each matrix in another type than the last, and the same in float32."""
    blocks, floats = dict(tensors), dict(tensors)
    narrow, wide = itertools.cycle(("Q8_0", "Q5_1", "Q4_0")), itertools.cycle(("Q4_K", "Q6_K"))
    for name, array in tensors.items():
        is_matrix = name.endswith(".weight") and array.ndim > 1 and array.shape[-1] % 32 == 0
        if is_matrix and "_norm" not in name:
            kind = next(narrow if array.shape[-1] % 256 else wide)
            if kind.endswith("K"):
                data = random_blocks(kind, array.shape, size=array.std())
            else:
                data = gguf.quantize(array, gguf.GGMLQuantizationType[kind])
            blocks[name] = kind, data
            floats[name] = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    return blocks, floats


def _add_mtp_head(folder, names):
    """Make the head's layer of the model's second, which attends, with its rows upside down."""
    import safetensors.torch
    import torch

    config = json.loads((folder / "config.json").read_text())
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    names = Names(*(each.format(f"model.layers.{config['num_hidden_layers']}") for each in names))
    for name, weight in list(weights.items()):
        if name.startswith("model.layers.1."):
            weights[name.replace("model.layers.1", names.layer)] = weight.flip(0)
    hidden, generator = config["hidden_size"], torch.Generator().manual_seed(2)
    own = [torch.randn(hidden, 2 * hidden, generator=generator) / 16]
    own += [0.3 * torch.randn(hidden, generator=generator) + 0.5 for _ in range(3)]
    weights |= {f"{name}.weight": w.bfloat16() for name, w in zip(names[1:], own, strict=True)}
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))


def logits(model, **options):
    options = EngineOptions(**OPTIONS | options)
    network = load_model(Checkpoint.open(str(model)), options.lora)
    with closing(Engine.open(network, options)) as engine:
        return prompt_logits(engine, PROMPT)


@patch("rorqual.backends.cpu.drafting._WEIGHTS", "stored")
def drafts(model):
    """The MTP head's first draft and its probability, after each of several tokens."""
    network, greedy, found = load_model(Checkpoint.open(str(model))), Sampling(temperature=0), []
    with closing(open_backend(network, EngineOptions(**OPTIONS), network.mtp_head())) as backend:
        for at in range(0, 24, 3):
            backend.launch(Step([Chunk(PROMPT[at : at + 3], at, [0])])).wait()
            [block] = backend.draft([Anchor(PROMPT[at + 3], at + 3, [0], greedy)])
            found += [np.eye(network.vocab_size)[block.tokens[0]] * block.confidences[0]]
    return np.array(found)


def image_rows(model, weights="stored"):
    """The tower's rows for an image."""
    from tests.models.multimodal.tiny import image_of

    network, pixels = load_model(Checkpoint.open(str(model))), drawn(70, 45)
    with closing(open_backend(network, EngineOptions(**OPTIONS))) as backend:
        tower = network.tower.load(backend, weights)
        return np.concatenate(list(tower.encode(image_of(pixels))))


def distance(ours, theirs):
    """The mean difference, as a share of the mean size."""
    return float(np.abs(ours - theirs).mean() / np.abs(theirs).mean())


def typical_distance(ours, theirs):
    """That of the median row, since rounding sends a few tokens to other experts."""
    return float(np.median(np.abs(ours - theirs).mean(axis=1)) / np.abs(theirs).mean())


def assert_only_rounded(run, packed, wide):
    """A quantised file's 8-bit activations must cost about what `q8` costs its values in floats."""
    exact = run(wide)
    assert 0 < distance(run(packed), exact) < 1.5 * distance(run(wide, weights="q8"), exact)
