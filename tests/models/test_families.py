"""Every family and option, against transformers in float32, on tiny random checkpoints."""

import copy
import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from benchmarks.quality import prompt_logits
from rorqual.engine import Engine
from rorqual.models import Checkpoint, load_model
from rorqual.options import EngineOptions
from tests.checkpoints import write_tiny

PROMPT = random.Random(0).choices(range(300), k=150)
# Now and then float32 noise tips a key or value to its other 16-bit neighbour, up to 1e-3 away.
TOLERANCE = 1e-3

LINEAR = {"rope_type": "linear", "factor": 4.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ODD = {"vocab_size": 301, "hidden_size": 90, "intermediate_size": 77, "num_attention_heads": 5}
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
    "granitemoe": {},
    "granitemoe F32 sharded": {"dtype": "float32", "sharded": True},
    "granitemoe F16 untied": {"dtype": "float16", "tie_word_embeddings": False},
    "granitemoe bias YaRN": {"attention_bias": True, "rope_parameters": YARN},
    "granitemoe one expert a token": {"num_experts_per_tok": 1},
    "granitemoe every expert": {"num_experts_per_tok": 8},
    "granitemoe odd widths": ODD | {"num_key_value_heads": 5, "num_local_experts": 5},
}


class HalfCache(transformers.DynamicCache):
    """Rounds as our cache does. Otherwise that rounding would be most of the difference."""

    def update(self, keys, values, *args, **kwargs):
        return super().update(keys.half().float(), values.half().float(), *args, **kwargs)


@torch.inference_mode()
def reference_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        experts_implementation="eager",  # The default cannot take odd widths.
    )
    return model(torch.tensor([PROMPT]), cache=HalfCache()).logits[0, :-1].numpy()


def error(folder, **mistakes):
    """The worst position's relative error, when only our side is given the mistakes."""
    checkpoint = Checkpoint.open(str(folder))
    model = load_model(replace(checkpoint, config=checkpoint.config | mistakes))
    with closing(Engine.open(model, EngineOptions(weights="stored", memory=2**24))) as engine:
        ours = prompt_logits(engine, PROMPT)
    theirs = reference_logits(folder)
    return (np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)).max()


@pytest.mark.parametrize("case", CASES)
def test_logits_agree_with_transformers(case, tmp_path):
    assert error(write_tiny(tmp_path, case.split()[0], **copy.deepcopy(CASES[case]))) < TOLERANCE


@pytest.mark.parametrize(
    ("model", "mistake"),
    [
        ("tiny_dense", {"rope_parameters": LINEAR | {"factor": 1.01}}),  # Positions 1% off.
        ("tiny_dense", {"rope_parameters": {"rope_theta": 11000.0}}),
        ("tiny_dense", {"rms_norm_eps": 0.01}),
        ("tiny_moe", {"attention_multiplier": 0.26}),
        ("tiny_moe", {"embedding_multiplier": 6.3}),
        ("tiny_moe", {"residual_multiplier": 0.63}),
        ("tiny_moe", {"logits_scaling": 1.55}),
        ("tiny_moe", {"num_experts_per_tok": 4}),
    ],
    ids=str,
)
def test_the_comparison_notices_a_slightly_wrong_model(model, mistake, request):
    assert error(request.getfixturevalue(model), **mistake) > 15 * TOLERANCE
