"""Every family and option, against transformers in float32, on tiny random checkpoints."""

import json
import math
import random
import re
import shutil
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import rorqual.models
from benchmarks.quality import prompt_logits
from rorqual.backends.tracer import RowSet, row_sets, trace
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions
from rorqual.engine import Engine
from rorqual.models import Checkpoint, load_model
from rorqual.models.loaders.safetensors import INDEX
from rorqual.tools.bench.limits import step_cost
from rorqual.tools.bench.workloads import WORKLOADS, Workload
from tests.checkpoints import (
    FAMILIES,
    FP8,
    MINISTRAL_ROPE,
    MODELOPT,
    WINDOW,
    WRAPPERS,
    write_multimodal,
    write_tiny,
)
from tests.driving import open_backend
from tests.quantising import dequantise, quantise

# Several windows long, and past the first span of keys.
PROMPT = random.Random(0).choices(range(300), k=270)
# Now and then float32 noise tips a key or value to its other 16-bit neighbour, up to 1e-3 away.
TOLERANCE = 1e-3
TOWERS = re.compile("visual|vision_tower|multi_modal")

LINEAR = {"rope_type": "linear", "factor": 4.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ODD = {"vocab_size": 301, "hidden_size": 90, "intermediate_size": 77, "num_attention_heads": 5}
SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
GEMMA_ROPES = {
    "full_attention": LINEAR | {"rope_theta": 5e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 2e3},
}
DEEPSEEK_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}
PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 1e3, "partial_rotary_factor": 0.5}
GEMMA4_ROPES = GEMMA_ROPES | {"full_attention": PROPORTIONAL | {"factor": 2.0}}
GEMMA4_EXPERTS = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 64,
}
# As Qwen3.5 and Ministral 3 are published.
QWEN_FP8 = FP8 | {"weight_per_tensor": False, "act_per_tensor": False}
WHOLE_FP8 = FP8 | {"activation_scheme": "static", "weight_block_size": None, "dequantize": False}
CASES = {
    "llama": {},
    "llama F32": {"dtype": "float32"},
    "llama F16": {"dtype": "float16"},
    "llama sharded": {"sharded": True},
    "llama tied": {"tie_word_embeddings": True},
    "llama attention bias": {"attention_bias": True},
    "llama MLP bias": {"mlp_bias": True},
    "llama wide heads": {"head_dim": 80, "num_key_value_heads": 4},
    "llama odd widths": ODD | {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
    "llama large epsilon": {"rms_norm_eps": 0.01},
    "llama linear RoPE": {"rope_parameters": LINEAR},
    "llama dynamic RoPE": {"rope_parameters": DYNAMIC},
    "llama llama3 RoPE": {"rope_parameters": LLAMA3},
    "llama YaRN": {"rope_parameters": YARN},
    "smollm3": {},
    "smollm3 window, biases": {
        "no_rope_layers": [0, 1],
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "granite": {},
    "granite biases": {"attention_bias": True, "mlp_bias": True},
    "granitemoe": {},
    "granitemoe F32 sharded": {"dtype": "float32", "sharded": True},
    "granitemoe F16 untied": {"dtype": "float16", "tie_word_embeddings": False},
    "granitemoe bias YaRN": {"attention_bias": True, "rope_parameters": YARN},
    "granitemoe one expert a token": {"num_experts_per_tok": 1},
    "granitemoe every expert": {"num_experts_per_tok": 8},
    "granitemoe odd widths": ODD | {"num_key_value_heads": 5, "num_local_experts": 5},
    "granitemoehybrid": {},
    "granitemoehybrid dense, RoPE, odd widths": ODD
    | {
        "num_key_value_heads": 1,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "position_embedding_type": "rope",
        "mamba_expand": 2,
        "mamba_n_heads": 6,
        "mamba_n_groups": 3,
        "mamba_d_state": 20,
        "mamba_d_conv": 3,
        "mamba_conv_bias": False,
        "mamba_proj_bias": True,
        "time_step_limit": (0.3, 1.2),
    },
    "granitemoehybrid FP8": {
        "mamba_n_heads": 32,
        "quantization_config": FP8,
    },
    "ministral3": {},
    "ministral3 FP8 with one scale a tensor": {"quantization_config": WHOLE_FP8},
    "mistral": {},
    "mistral no window": {"sliding_window": None, "head_dim": 48},
    "mistral window of two": {"sliding_window": 2},
    "qwen2": {},
    "qwen2 window, tied, YaRN": SLIDING | {"tie_word_embeddings": True, "rope_parameters": YARN},
    "qwen3": {},
    "qwen3 window, bias, odd widths": SLIDING
    | ODD
    | {"num_key_value_heads": 1, "head_dim": 26, "attention_bias": True},
    "qwen3 FP8": {
        "intermediate_size": 384,
        "quantization_config": FP8 | {"fmt": "e4m3", "weight_block_size": [128, 128]},
    },
    "qwen3_moe": {},
    "qwen3_moe weights not normalised, fused": {"norm_topk_prob": False, "fused": True},
    "qwen3_moe dense layers, window": {
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [1],
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "sharded": True,
    },
    "qwen3_moe FP8, fused": {"fused": True, "quantization_config": FP8},
    "qwen3_next": {},
    "qwen3_next FP8, dense layers, not normalised": {
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
        "linear_value_head_dim": 64,
        "quantization_config": FP8,
    },
    "qwen3_5_text": {},
    "qwen3_5_text FP8, tied": {"tie_word_embeddings": True, "quantization_config": QWEN_FP8},
    "qwen3_5_text odd widths, bias": ODD
    | {
        "num_key_value_heads": 1,
        "head_dim": 24,
        "attention_bias": True,
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 3,
        "linear_key_head_dim": 20,
        "linear_value_head_dim": 40,
        "linear_conv_kernel_dim": 3,
    },
    "qwen3_5_moe_text": {},
    "qwen3_5_moe_text fused": {"fused": True},
    "qwen3_5_moe_text FP8": {"quantization_config": QWEN_FP8},
    "qwen4_exp_text": {},
    "qwen4_exp_text two tables, two spans of keys": {
        "dtype": "float32",
        "fused": True,
        "output_gate_type": None,
        "norm_topk_prob": False,
        "attention_bias": True,
        "hc_count": 3,
        "hc_lowrank": 20,
        "head_dim": 24,
        "indexer_head_dim": 40,
        "indexer_budget": 260,
        "indexer_compress_ratio": 2,
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5},
        "ple_layer_ids": [1, 3],
        "ple_embed_dim": 60,
        "ngram_size": 4,
        "seed": 7,
        "eos_token_id": [PROMPT[20], 2],
    },
    "gemma3_text": {},
    "gemma3_text two RoPEs": {"rope_parameters": GEMMA_ROPES},
    "gemma3_text untied, own layer types": {
        "tie_word_embeddings": False,
        "attention_bias": True,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
    },
    "gemma4_text": {},
    "gemma4_text experts": GEMMA4_EXPERTS,
    "gemma4_text experts, FP8": GEMMA4_EXPERTS | {"quantization_config": FP8},
    "gemma4_text odd widths, bias, RoPEs": ODD
    | {
        "num_key_value_heads": 1,
        "head_dim": 20,
        "global_head_dim": 44,
        "hidden_size_per_layer_input": 12,
        "attention_bias": True,
        "attention_k_eq_v": True,
        "final_logit_softcapping": None,
        "rope_parameters": GEMMA4_ROPES,
    },
    "gemma4_unified_text": {},
    "glm4_moe": {},
    "glm4_moe FP8, groups, no norms": {
        "use_qk_norm": False,
        "n_group": 2,
        "quantization_config": FP8,
    },
    "glm4_moe_lite": {},
    "glm4_moe_lite experts first, fused": {"mlp_layer_types": ["sparse", "dense"], "fused": True},
    "nemotron_h": {},
    "nemotron_h latent, biases, fused": {
        "moe_latent_size": 40,
        "mlp_bias": True,
        "use_bias": True,
        "use_conv_bias": False,
        "layer_norm_epsilon": 0.01,
        "fused": True,
    },
    "nemotron_h latent, FP8": {
        "moe_latent_size": 64,
        "mamba_num_heads": 32,
        "mamba_head_dim": 4,
        "quantization_config": FP8,
    },
    "nemotron_h ModelOpt's FP8": {
        "mamba_num_heads": 32,
        "mamba_head_dim": 4,
        "quantization_config": MODELOPT,
    },
    "lfm2": {},
    "lfm2 odd widths, bias": ODD
    | {
        "num_key_value_heads": 1,
        "conv_bias": True,
        "conv_L_cache": 4,
        "block_auto_adjust_ff_dim": False,
        "norm_eps": 0.01,
    },
    "lfm2_moe": {},
    "lfm2_moe FP8, fused, no bias": {
        "use_expert_bias": False,
        "norm_topk_prob": False,
        "routed_scaling_factor": 0.5,
        "fused": True,
        "quantization_config": FP8,
    },
    "lfm3": {},
    "lfm3 newer names, two RoPEs": {"fused": True, "rope_parameters": GEMMA4_ROPES},
    "gpt_oss": {},
    "gpt_oss odd widths": ODD | {"num_key_value_heads": 1, "head_dim": 20, "swiglu_alpha": 1.2},
    "deepseek_v3": {},
    "deepseek_v3 YaRN": {"rope_parameters": DEEPSEEK_YARN},
    "deepseek_v3 plain queries, many heads": {
        "q_lora_rank": None,
        "num_attention_heads": 40,
        "num_key_value_heads": 40,
        "qk_rope_head_dim": 8,
        "rope_interleave": False,
    },
    "deepseek_v3 one group, bias": {
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "routed_scaling_factor": 0.5,
        "n_shared_experts": 2,
        "attention_bias": True,
        "rms_norm_eps": 0.01,
    },
    "deepseek_v3-fp8": {},
    "deepseek_v3-fp8 scales in E8M0": {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}},
}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, change):
    file = folder / "model.safetensors"
    weights = change(safetensors.torch.load(file.read_bytes()))
    safetensors.torch.save_file(weights, file, {"format": "pt"})


class HalfCache(transformers.DynamicCache):
    """Rounds as our cache does. Otherwise that rounding would be most of the difference."""

    def update(self, keys, values, *args, **kwargs):
        return super().update(keys.half().float(), values.half().float(), *args, **kwargs)


class CloseCalls(torch.overrides.TorchFunctionMode):
    """Notes the positions at which float32 noise could change a router's or indexer's choice."""

    def __init__(self):
        self.positions = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.__name__ == "topk" and math.prod(args[0].shape[:-2]) == 1:
            scores, k = args[0].flatten(0, -2), result.indices.shape[-1]
            ranked = scores.sort(descending=True).values
            close = ranked[:, k - 1 : k] - ranked[:, k : k + 1] < 2e-4
            self.positions += close.nonzero()[:, 0].tolist()
        return result


@cache
@torch.inference_mode()
def reference(folder):
    """A prompt without close calls, and its logits."""
    if "quantization_config" in read_config(folder):
        folder = dequantise(folder, folder / "floats")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        experts_implementation="eager",  # The default cannot take odd widths.
    )
    prompt = list(PROMPT)
    for _ in range(50):
        with CloseCalls() as close:
            logits = model(torch.tensor([prompt]), cache=HalfCache(config=model.config)).logits
        if not close.positions:
            return prompt, logits[0, :-1].numpy()
        for position in close.positions:
            prompt[position] = (prompt[position] + 1) % 300
    raise AssertionError("the routers are never sure")


def error(folder, backend="cpu", *, served=None, kv=None, **mistakes):
    """The worst position's relative error, when only our side is given the mistakes.

    Our side reads the folder `served`, if that is another.
    """
    checkpoint = Checkpoint.open(str(served or folder))
    if mistakes:  # Some leave a tensor unused, for which a start would be refused.
        checkpoint = replace(checkpoint, config=checkpoint.config | mistakes, shards=None)
    model = load_model(checkpoint)
    prompt, theirs = reference(folder)
    options = EngineOptions(
        backend=backend, device="cpu", threads=1 if backend == "torch" else None
    )
    with closing(
        Engine.open(model, replace(options, weights="stored", kv=kv, memory=2**24))
    ) as engine:
        ours = prompt_logits(engine, prompt)
    return (np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)).max()


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """For models so small, more of torch's threads would only spin."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(
        lambda case: write_tiny(tmp_path_factory.mktemp("case"), case.split()[0], **CASES[case])
    )


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("case", CASES)
def test_logits_agree_with_transformers(case, backend, written):
    assert error(written(case), backend) < TOLERANCE


@pytest.mark.parametrize(("kv", "most"), [("k16v8", 0.08), ("q8", 0.15)])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"head_dim": 256}),
        ("gemma4_text", {"global_head_dim": 512}),  # With windows, and layers that share KV.
        ("gpt_oss", {"num_experts_per_tok": 8}),  # With sinks.
        ("deepseek_v3", {"first_k_dense_replace": 2}),
    ],
)
def test_integer_attention_differs_from_transformers_only_by_its_rounding(
    family, changes, kv, most, tmp_path
):
    """Random weights make sharp scores and magnify errors. With a mistake, they are near 1."""
    assert TOLERANCE < error(write_tiny(tmp_path, family, **changes), kv=kv) < most


def test_mxfp4_agrees_with_transformers_on_the_torch_back_end(tmp_path):
    assert error(write_tiny(tmp_path, "gpt_oss-mxfp4"), "torch") < TOLERANCE


def test_mxfp4_differs_from_transformers_only_by_8_bit_activations(tmp_path):
    """Every expert is taken, since that rounding could change the choice of a few."""
    assert error(write_tiny(tmp_path, "gpt_oss-mxfp4", num_experts_per_tok=8), kv="f16") < 0.03


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_multimodal_checkpoint_serves_its_text_model(wrapper, original_names, written, tmp_path):
    text = written(WRAPPERS[wrapper][0])
    write_multimodal(tmp_path, wrapper, text, save_original_format=original_names)
    assert read_config(tmp_path)["model_type"] == wrapper
    unused = {"mtp.fc.weight": torch.full((3, 3), torch.nan), "audio_tower.ids": torch.arange(3)}
    rewrite(tmp_path, lambda weights: weights | unused)
    assert error(text, served=tmp_path) < TOLERANCE


@pytest.mark.parametrize(
    ("wrapper", "case"),
    [
        ("mistral3", "ministral3 FP8 with one scale a tensor"),
        ("qwen3_5_moe", "qwen3_5_moe_text FP8"),
    ],
)
def test_a_multimodal_checkpoint_may_be_fp8(wrapper, case, written, tmp_path):
    write_multimodal(tmp_path, wrapper, written(case.split()[0]))
    rewrite(tmp_path, lambda weights: {n: w for n, w in weights.items() if not TOWERS.search(n)})
    quantise(tmp_path, CASES[case]["quantization_config"])
    assert error(written(case), served=tmp_path) < TOLERANCE


def test_a_text_model_may_keep_the_names_that_it_had_in_its_wrapper(written, tmp_path):
    folder = shutil.copytree(written("qwen3_5_text"), tmp_path / "model")
    inner = partial(re.sub, r"^model\.(?!language_model)", "model.language_model.")
    rewrite(folder, lambda weights: {inner(name): each for name, each in weights.items()})
    assert error(written("qwen3_5_text"), served=folder) < TOLERANCE


@pytest.mark.parametrize("stored", ["both", "a copy", "only the head"])
def test_a_tied_config_with_a_stored_head_means_the_same_to_both(stored, written, tmp_path):
    """Fine-tuning often trains a head of its own, and leaves the config as it was."""
    folder = shutil.copytree(written("llama"), tmp_path / "model")
    config = read_config(folder) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    if stored == "a copy":
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].float()
    elif stored == "only the head":
        del weights["model.embed_tokens.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert error(folder) < TOLERANCE
    vocabulary = load_model(Checkpoint.open(str(folder))).vocabulary
    assert (vocabulary.head is vocabulary.table) == (stored != "both")


def test_every_row_of_a_stored_head_is_compared_and_only_once(tmp_path, monkeypatch):
    def is_tied():
        vocabulary = load_model(Checkpoint.open(str(tmp_path))).vocabulary
        return vocabulary.head is vocabulary.table

    file = write_tiny(tmp_path, vocab_size=2100, tie_word_embeddings=True) / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    safetensors.torch.save_file(weights, file)
    assert is_tied()
    weights["lm_head.weight"][2099, 5] += 1  # As when only a new token was trained.
    safetensors.torch.save_file(weights, file)
    assert not is_tied()
    monkeypatch.setattr("rorqual.models.loaders.arrays._read_array", pytest.fail)
    assert not is_tied()


def test_a_tied_head_may_be_in_the_index_and_in_no_shard(tmp_path):
    index = write_tiny(tmp_path, sharded=True, tie_word_embeddings=True) / INDEX
    shards = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": shards | {"lm_head.weight": max(shards.values())}}))
    vocabulary = load_model(Checkpoint.open(str(tmp_path))).vocabulary
    assert vocabulary.head is vocabulary.table


def test_every_family_is_compared():
    compared = {case.split()[0] for case in CASES}
    assert compared == FAMILIES.keys() - {"gpt_oss-mxfp4"}
    others = {"idefics3", "deepseek_v41"}
    assert compared == rorqual.models.FAMILIES.keys() - others - WRAPPERS.keys() | {
        "deepseek_v3-fp8"
    }


@pytest.mark.parametrize(
    ("case", "older"),
    [
        ("mistral", {"rope_theta": 5e4}),
        (
            "qwen2 window, tied, YaRN",
            {
                "rope_theta": 1e6,
                "rope_scaling": {
                    "type": "yarn",
                    "factor": 16.0,
                    "original_max_position_embeddings": 64,
                },
            },
        ),
        (
            "qwen3",
            {
                "rope_theta": 1e6,
                "rope_scaling": None,
                "sliding_window": WINDOW,
                "max_window_layers": 0,
            },
        ),
        ("qwen3_moe", {"rope_theta": 1e6, "num_experts": 8}),
        ("smollm3", {"rope_theta": 5e6, "rope_scaling": None, "max_window_layers": 28}),
        (
            "qwen3_next",
            {"rope_theta": 1e7, "partial_rotary_factor": 0.5, "full_attention_interval": 2},
        ),
        ("glm4_moe", {"rope_theta": 1e6, "rope_scaling": None, "partial_rotary_factor": 0.25}),
        (
            "glm4_moe_lite",
            {"rope_theta": 1e6, "partial_rotary_factor": 1.0, "first_k_dense_replace": 1},
        ),
        (
            "granitemoehybrid",
            {
                "layer_types": ["mamba", "attention", "mamba"],
                "num_local_experts": 8,
                "mamba_d_head": "auto",
                "time_step_limit": [0.0, math.inf],
            },
        ),
        ("nemotron_h", {"hybrid_override_pattern": "M-*EM", "attention_head_dim": 32}),
        (
            "nemotron_h",
            {
                "layers_block_type": ["mamba", "mlp", "attention", "moe", "mamba"],
                "time_step_limit": [0.0, 1e30],
            },
        ),
        (
            "lfm2",
            {"full_attn_idxs": [1], "block_ff_dim": 200, "intermediate_size": 9, "rope_theta": 2e4},
        ),
        (
            "gemma4_unified_text",
            {
                "layer_types": ["sliding_attention"] * 2,
                "global_head_dim": 64,
                "num_global_key_value_heads": 1,
            },
        ),
        (
            "gemma3_text",
            {
                "rope_theta": 5e5,
                "rope_local_base_freq": 2e3,
                "rope_scaling": LINEAR,
                "sliding_window_pattern": 3,
            },
        ),
        (
            "gpt_oss",
            {"rope_theta": 1e5, "rope_scaling": YARN | {"truncate": False}, "num_local_experts": 8},
        ),
        (
            "deepseek_v3",
            {
                "rope_theta": 2e4,
                "rope_scaling": DEEPSEEK_YARN,
                "scoring_func": "sigmoid",
                "topk_method": "noaux_tc",
            },
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_of_transformers_4_means_the_same_to_both(case, older, written, tmp_path):
    folder = shutil.copytree(written(case), tmp_path / "model")
    newer = ("rope_parameters", "layer_types", "num_local_experts", "rope_interleave")
    newer += ("per_layer_config", "mlp_layer_types", "layers_block_type")
    config = {name: value for name, value in read_config(folder).items() if name not in newer}
    (folder / "config.json").write_text(json.dumps(config | older))
    assert error(folder) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "mistake"),
    [
        ("llama", {"rope_parameters": LINEAR | {"factor": 1.01}}),  # Positions 1% off.
        ("llama", {"rope_parameters": {"rope_theta": 11000.0}}),
        ("llama", {"rms_norm_eps": 0.01}),
        ("granite", {"residual_multiplier": 0.63}),
        ("granitemoe", {"attention_multiplier": 0.26}),
        ("granitemoe", {"embedding_multiplier": 6.3}),
        ("granitemoe", {"residual_multiplier": 0.63}),
        ("granitemoe", {"logits_scaling": 1.55}),
        ("granitemoe", {"num_experts_per_tok": 4}),
        *(
            (case, {"sliding_window": WINDOW + off})
            for case in ("mistral", "qwen2 window, tied, YaRN", "gemma3_text", "gpt_oss")
            for off in (-1, 1)
        ),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 3}),
        *(
            (case, {"rope_parameters": LINEAR | {"factor": 1.01}})
            for case in ("mistral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "deepseek_v3-fp8")
        ),
        *(
            ("gemma3_text two RoPEs", {"rope_parameters": GEMMA_ROPES | {kind: rope}})
            for kind, rope in [
                ("full_attention", GEMMA_ROPES["full_attention"] | {"factor": 4.04}),
                ("sliding_attention", LINEAR | {"rope_theta": 2e3, "factor": 1.01}),
            ]
        ),
        ("gpt_oss", {"rope_parameters": YARN}),  # Its ramp rounded to whole channels.
        ("deepseek_v3", {"rope_interleave": False}),
        ("gemma3_text", {"query_pre_attn_scalar": 26}),
        ("deepseek_v3 YaRN", {"rope_parameters": YARN | {"mscale": 1.07, "mscale_all_dim": 0.76}}),
        ("deepseek_v3", {"routed_scaling_factor": 2.6}),
        ("deepseek_v3", {"topk_group": 3}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("gpt_oss", {"swiglu_limit": 2.1}),
        ("gpt_oss", {"swiglu_alpha": 1.5}),
        ("smollm3", {"no_rope_layers": [1, 1]}),
        ("smollm3 window, biases", {"sliding_window": WINDOW + 1}),
        *(
            (case, {"rope_parameters": LINEAR | {"factor": 1.01}})
            for case in (
                "qwen3_next",
                "qwen3_5_text",
                "qwen3_5_moe_text",
                "glm4_moe",
                "glm4_moe_lite",
            )
        ),
        *(
            (case, {"rope_parameters": LINEAR | {"rope_theta": 1e6, "factor": 1.01}})
            for case in ("lfm2", "lfm2_moe")
        ),
        ("qwen3_5_text", {"rope_parameters": {"partial_rotary_factor": 0.5}}),
        ("qwen3_5_moe_text", {"num_experts_per_tok": 4}),
        ("qwen3_next", {"norm_topk_prob": False}),
        ("qwen4_exp_text", {"indexer_budget": 44}),
        ("qwen4_exp_text", {"indexer_compress_ratio": 2}),
        ("qwen4_exp_text", {"output_gate_type": "silu"}),
        ("qwen4_exp_text", {"eos_token_id": PROMPT[20]}),
        ("qwen3_next", {"linear_num_key_heads": 1, "linear_key_head_dim": 64}),
        ("qwen3_5_text", {"linear_num_key_heads": 4, "linear_key_head_dim": 16}),
        *((case, {"sliding_window": WINDOW - 1}) for case in ("gemma4_text", "lfm3")),
        ("gemma4_text", {"final_logit_softcapping": 3.3}),
        ("gemma4_text", {"hidden_size_per_layer_input": 0}),
        ("gemma4_text experts", {"top_k_experts": 4}),
        ("gemma4_text experts", {"enable_moe_block": False}),
        ("gemma4_unified_text", {"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}),
        ("glm4_moe", {"use_qk_norm": False}),
        ("glm4_moe_lite", {"routed_scaling_factor": 1.9}),
        ("granitemoehybrid", {"position_embedding_type": "rope"}),
        ("granitemoehybrid", {"residual_multiplier": 0.63}),
        ("granitemoehybrid", {"mamba_conv_bias": False}),
        ("granitemoehybrid dense, RoPE, odd widths", {"time_step_limit": [0.3, 1.5]}),
        ("nemotron_h", {"n_groups": 4, "ssm_state_size": 16}),
        ("nemotron_h latent, biases, fused", {"routed_scaling_factor": 1.9}),
        ("lfm2 odd widths, bias", {"conv_bias": False}),
        ("lfm2_moe", {"use_expert_bias": False}),
        ("lfm3", {"use_attention_gate": False}),
        ("ministral3", {"rope_parameters": MINISTRAL_ROPE | {"llama_4_scaling_beta": 0.12}}),
    ],
    ids=str,
)
def test_the_comparison_notices_a_slightly_wrong_model(case, mistake, written):
    assert error(written(case), **mistake) > 15 * TOLERANCE


@pytest.mark.parametrize("case", ["qwen3_5_text", "qwen3_next", "granitemoehybrid", "nemotron_h"])
def test_the_comparison_notices_a_state_that_lasts_only_a_hundred_tokens(case, written, tmp_path):
    def hasten(weights):
        return {n: w.clamp(min=-4.3) if n.endswith("A_log") else w for n, w in weights.items()}

    rewrite(folder := shutil.copytree(written(case), tmp_path / "model"), hasten)
    assert error(written(case), served=folder) > 15 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_table_of_ngrams_may_be_fp8_with_one_scale(backend, written, tmp_path):
    def changed(name, change, **more):
        def all_shards(weights):
            return {n: change(w) if ".shard_" in n else w for n, w in weights.items()} | more

        rewrite(folder := shutil.copytree(written("qwen4_exp_text"), tmp_path / name), all_shards)
        return folder

    def codes(weight):
        return (weight * 64).to(torch.float8_e4m3fn)

    scale = "model.layers.0.ple.ple_embedding.ngram_embedding.weight_scale"
    fp8 = changed("fp8", codes, **{scale: torch.tensor([1 / 64]).bfloat16()})
    floats = changed("floats", lambda weight: codes(weight).bfloat16() / 64)
    assert error(floats, backend, served=fp8) < TOLERANCE
    with pytest.raises(StartupError, match="weight_scale"):
        load_model(Checkpoint.open(str(changed("unscaled", codes))))


def test_stored_hashes_must_be_those_that_the_config_implies(written, tmp_path):
    with pytest.raises(StartupError, match="layer_multipliers differs"):
        error(written("qwen4_exp_text"), seed=1235)
    folder = shutil.copytree(written("qwen4_exp_text"), tmp_path / "model")
    rewrite(folder, lambda weights: {n: w for n, w in weights.items() if w.is_floating_point()})
    assert error(written("qwen4_exp_text"), served=folder) < TOLERANCE
    assert error(written("qwen4_exp_text"), served=folder, seed=1235) > 15 * TOLERANCE


def test_modelopts_fp8_needs_no_word_in_the_config(written):
    assert error(written("nemotron_h ModelOpt's FP8"), quantization_config=None) < TOLERANCE


def test_gemma_may_store_the_keys_and_values_of_layers_that_share_them(written, tmp_path):
    """The published E2B and E4B do."""
    modules = ("k_proj", "v_proj", "k_norm")
    unused = {f"model.layers.4.self_attn.{each}.weight": torch.ones(64) for each in modules}
    folder = shutil.copytree(written("gemma4_text"), tmp_path / "model")
    rewrite(folder, lambda weights: weights | unused)
    assert error(written("gemma4_text"), served=folder) < TOLERANCE


def test_lfm3s_partial_rope_is_proportional_whatever_its_config_calls_it(written):
    published = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
    assert error(written("lfm3"), rope_parameters={"full_attention": published}) < TOLERANCE


def test_a_step_limit_beyond_float32_is_none(written):
    """Nemotron 3 Ultra's config has this one, which transformers cannot run."""
    assert error(written("nemotron_h"), time_step_limit=[0.0, 1e308]) < TOLERANCE


def test_a_prompt_skips_the_layers_that_share_kv_and_the_bench_knows(written):
    model = load_model(Checkpoint.open(str(written("gemma4_text"))))
    graph, _ = trace(model.forward)
    first = [node.name for node in graph].index("attend_cached")
    assert set(row_sets(graph, decoder_replay=False)[first:]) == {RowSet.READ}
    prefill, decode = (
        step_cost(model, EngineOptions(kv="f16"), each)
        for each in (Workload(512), WORKLOADS["decode"])
    )
    assert prefill.int8 / prefill.tokens < 0.6 * decode.int8


def test_a_latent_cache_holds_one_row_a_token(written):
    with open_backend(written("deepseek_v3")) as backend:
        layers = [len(section) for section in backend.export_pages([0])]
        assert layers == [backend.limits.page_tokens * (64 + 32 + 3) * 2] * 2  # With three scales.
