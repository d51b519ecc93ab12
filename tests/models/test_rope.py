import copy
import decimal

import msgspec
import numpy as np
import pytest
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from rorqual.models.config import DecoderConfig
from rorqual.models.rope import build_rope

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
SCALINGS = {
    "default": None,
    "linear": {"type": "linear", "factor": 2.5},
    "dynamic": {"type": "dynamic", "factor": 2.0},
    "llama3": LLAMA3 | {"original_max_position_embeddings": 8192},
    "llama3 over the whole context": LLAMA3,
    "yarn": YARN,
    "yarn, implied factor": YARN | {"factor": None},
    "yarn, untruncated": YARN | {"truncate": False, "beta_fast": 24.0, "beta_slow": 2.0},
    "yarn, mscale": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
    "yarn, attention_factor": YARN | {"attention_factor": 1.3},
}


def rope_of(settings):
    config = msgspec.convert(settings, DecoderConfig)
    return build_rope.__wrapped__(config.rope, config.head_size, config.max_position_embeddings)


@pytest.mark.parametrize(
    ("head_dim", "theta"), [(64, 100000), (128, 500000.0), (32, 1.5e6), (96, 10000.0)]
)
@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
def test_frequencies_are_those_of_transformers(scaling, head_dim, theta):
    old_style = {
        "head_dim": head_dim,
        "max_position_embeddings": 131072,
        "rope_theta": theta,
        "rope_scaling": scaling,
    }
    config = transformers.LlamaConfig(**copy.deepcopy(old_style))
    theirs, ours = LlamaRotaryEmbedding(config), rope_of(old_style)
    frequencies = np.array(ours.frequencies, np.float32)
    assert tuple(frequencies.tolist()) == ours.frequencies
    np.testing.assert_array_max_ulp(frequencies, theirs.inv_freq.numpy(), 2)
    assert ours.amplitude == np.float32(theirs.attention_scaling)
    assert "rope_parameters" in config.to_dict()
    assert rope_of(config.to_dict()) == ours


def test_the_callers_decimal_context_changes_nothing():
    expected = rope_of({"rope_scaling": YARN})
    with decimal.localcontext(prec=3, rounding=decimal.ROUND_UP):
        assert rope_of({"rope_scaling": YARN}) == expected


def test_attn_factor_multiplies_yarns_own_gain():
    """DeepSeek-R1-0528-Qwen3-8B has this one, to cancel the gain."""
    assert rope_of({"rope_scaling": YARN | {"attn_factor": 0.8782488562869419}}).amplitude == 1


def test_scaling_added_to_a_config_of_transformers_5_keeps_its_theta():
    added = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_scaling": YARN}
    assert rope_of(added) == rope_of({"rope_theta": 1e6, "rope_scaling": YARN})
