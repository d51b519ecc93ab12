"""Whole quantised models on both back ends, against the same values as floats."""

import shutil
from contextlib import closing
from functools import cache, partial

import numpy as np
import pytest

from rorqual import LLM
from tests.backends.torch.opening import distances, on_cpu, on_torch
from tests.checkpoints import WRAPPERS, write_multimodal, write_tiny
from tests.driving import alone, random_tokens, request_for
from tests.models.quantised.writing import (
    awq,
    compressed,
    configure,
    gptq,
    rewritten,
    to_awq,
    to_bytes,
    to_fp8_rows,
    to_gptq,
    to_nvfp4,
    to_packed,
)
from tests.pictures import drawn, parts

pytestmark = pytest.mark.slow

REQUEST = request_for(random_tokens(12), 0, score_prompt=True)
MIXED = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        "*.self_attn.*": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        "*.mlp.*": {"quant_algo": "NVFP4", "group_size": 16},
    },
}
ACT_ORDER = gptq(group_size=32, sym=True, desc_act=True)
to_act_order = partial(to_gptq, symmetric=True, seed=1)
# Each is a family, its quantization_config, how its modules are stored, and the types in use.
CASES = {
    "AWQ with biases": ("qwen2", awq(), {"_proj": to_awq}, "INT4_32"),
    "GPTQ with its head": (
        "qwen2",
        gptq(sym=True, lm_head=True, dynamic={"+:.*(v|up)_proj": {"bits": 8}}),
        {
            "(v|up)_proj": partial(to_gptq, bits=8, symmetric=True),
            "_proj|lm_head": partial(to_gptq, symmetric=True),
        },
        "Q4_0 INT8_32",
    ),
    "act-order": ("qwen2", ACT_ORDER, {"_proj": to_act_order}, "Q4_0"),
    "act-order in experts and split rows": (
        "deepseek_v3",
        ACT_ORDER,
        {"_proj": to_act_order},
        "Q4_0 F16",
    ),
    "experts and MLA in two schemes": (
        "deepseek_v3",
        compressed({"num_bits": 4, "group_size": 32, "symmetric": False}, {"strategy": "channel"}),
        {"mlp.*_proj": partial(to_packed, symmetric=False), "_proj|embed": to_bytes},
        "INT4_32_BF16 INT8_128 INT8_32",
    ),
    "GLM's FP8 by rows": (
        "glm4_moe_lite",
        compressed({"type": "float", "strategy": "channel"}, format="float-quantized"),
        {"_proj": to_fp8_rows},
        "FP8_ROWS",
    ),
    "a hybrid in NVFP4 and FP8": (
        "qwen3_5_text",
        MIXED,
        {"mlp|lm_head": to_nvfp4, "_proj(?!_[ab])": to_fp8_rows},
        "NVFP4 FP8_ROWS",
    ),
}


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return cache(lambda family: write_tiny(tmp_path_factory.mktemp("floats"), family))


@pytest.fixture(scope="module")
def written(floats, tmp_path_factory):
    @cache
    def write(case):
        family, settings, modules, _ = CASES[case]
        ours, same = rewritten(floats(family), tmp_path_factory.mktemp("case"), settings, modules)
        return ours, same, scores(on_cpu(same))

    return write


def scores(backend, **options):
    with closing(backend):
        return alone(backend, REQUEST, **options).scores


def types_of(backend):
    return set(backend.summary.split()[1].split("/"))


@pytest.mark.parametrize("case", CASES)
def test_the_torch_back_end_gives_the_logits_of_the_floats(case, written):
    folder, _, expected = written(case)
    backend = on_torch(folder)
    assert types_of(backend) - {"BF16", "F32"} == set(CASES[case][3].split())
    assert distances(scores(backend), expected).max() < 1e-3


@pytest.mark.parametrize("case", CASES)
def test_the_cpu_back_end_differs_only_by_8_bit_activations(case, written):
    """They err about as much as `q8` does. Either may tip a choice of experts."""
    folder, same, expected = written(case)
    whole, in_chunks = (scores(on_cpu(folder, weights=None), step_tokens=n) for n in (64, 5))
    bound = 1.5 * np.median(distances(scores(on_cpu(same, weights="q8")), expected))
    assert np.median(distances(whole, expected)) < (1e-3 if "GLM" in case else bound) < 0.1
    assert whole == in_chunks


def test_weights_are_packed_again_if_the_config_gives_them_another_meaning(written, tmp_path):
    folder = shutil.copytree(written("act-order")[0], tmp_path / "model")
    settings = ACT_ORDER | {"sym": False}
    configure(folder, quantization_config=settings)
    first = scores(on_cpu(folder))
    configure(folder, quantization_config=settings | {"checkpoint_format": "gptq_v2"})
    assert distances(scores(on_cpu(folder)), first).min() > 0.1


def test_a_multimodal_checkpoint_may_be_packed(floats, tmp_path):
    whole = write_multimodal(tmp_path / "whole", "mistral3", floats(WRAPPERS["mistral3"][0]))
    settings = compressed({"num_bits": 4, "group_size": 32}, ignore=["re:vision_tower.*"])
    ours, same = rewritten(whole, tmp_path, settings, {"language_model.*_proj": to_packed})
    assert "INT4_32_BF16" in types_of(backend := on_torch(ours))
    assert distances(scores(backend), scores(on_cpu(same))).max() < 1e-3


def test_a_vision_tower_may_be_quantised_too(tiny_vlm, tmp_path):
    def logprobs(folder):
        chat = [{"role": "user", "content": parts("a", drawn(), "?")}]
        with LLM(folder, weights="stored", store="none", memory="16M", threads=1) as llm:
            return dict(llm.chat(chat, max_tokens=1, temperature=0, logprobs=5).top_logprobs[0])

    settings = compressed({"type": "float", "strategy": "channel"}, format="float-quantized")
    folders = rewritten(tiny_vlm, tmp_path, settings, {"[qkv]_proj|fc1": to_fp8_rows})
    ours, expected = map(logprobs, folders)
    assert ours == pytest.approx(expected, abs=1e-3)
    assert ours != pytest.approx(logprobs(tiny_vlm), abs=1e-3)
