"""Files as Ollama's converter writes them, against llama.cpp's of the same checkpoints."""

import numpy as np
import pytest

from tests.gguf_cases import converted, logits, write_case
from tests.ggufs import write

pytestmark = pytest.mark.slow

OTHERS = dict.fromkeys(("v.blk.0.ln1.weight", "mm.0.bias", "mtp.fc.weight"), np.ones(8, "f4"))
# By case: its architecture, settings (None if left out), and the parts of names that differ.
DIALECTS = {
    "gemma3": (
        "gemma3",
        {
            "vision.block_count": 1,
            "attention.layer_norm_rms_epsilon": None,
            "rope.scaling.factor": None,
            "rope.freq_base": None,
            "rope.global.freq_base": 5e4,
            "final_logit_softcapping": 30.0,
        },
        {},
    ),
    "gpt-oss mxfp4": (
        "gptoss",
        {"rope.scaling.type": None, "expert_feed_forward_length": None},
        {
            "attn_output": "attn_out",
            "attn_sinks.weight": "attn_sinks",
            "post_attention_norm": "ffn_norm",
        },
    ),
    "mistral3": (
        "mistral3",
        {
            "attention.temperature_scale": None,
            "rope.scaling_beta": 0.1,
            "rope.scaling.yarn_log_multiplier": None,
            "rope.scaling.mscale_all_dim": 1.0,
        },
        {},
    ),
    "deepseek2 glm": (
        "glm4moelite",
        {"attention.key_length": 64, "attention.key_length_mla": 96},
        {},
    ),
    "qwen3next": ("qwen35moe", {}, {"ssm_dt.bias": "ssm_dt"}),
    "gemma4 moe": ("gemma4", {}, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}),
    "nemotron_h_moe": (
        "nemotron_h_moe",
        {"moe_latent_size": None},
        {"latent_down": "latent_in", "latent_up": "latent_out"},
    ),
    "lfm2": ("lfm2", {"feed_forward_length": 288, "rope.scaling.type": ""}, {}),
}


@pytest.mark.parametrize("case", DIALECTS)
def test_a_file_gives_the_logits_of_llama_cpps(tmp_path, case):
    settings, tensors = converted(write_case(tmp_path / "model", case), case)[0]
    architecture, changes, spellings = DIALECTS[case]
    if case == "gemma3":
        settings |= {"gemma3.rope.scaling.factor": 8.0, "gemma3.rope.freq_base": 5e4}
    expected = logits(write(tmp_path / "theirs.gguf", settings, tensors))

    prefix = f"{settings['general.architecture']}."
    settings = {key.replace(prefix, f"{architecture}."): value for key, value in settings.items()}
    settings |= {f"{architecture}.{key}": value for key, value in changes.items()}
    settings = {key: value for key, value in settings.items() if value is not None}
    if case == "gemma3":
        settings["tokenizer.ggml.tokens"] += ["<image_soft_token>"]
        settings["tokenizer.ggml.token_type"] += [3]
    for usual, own in spellings.items():
        assert any(usual in name for name in tensors)
        tensors = {name.replace(usual, own): each for name, each in tensors.items()}
    settings["general.architecture"] = architecture
    assert np.array_equal(logits(write(tmp_path / "m.gguf", settings, tensors | OTHERS)), expected)
