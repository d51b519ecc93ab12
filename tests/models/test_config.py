from dataclasses import replace

import pytest
import transformers

from rorqual.errors import StartupError
from rorqual.models import Checkpoint, granite_moe, llama, load_model


def changed(folder, **changes):
    checkpoint = Checkpoint.open(str(folder))
    return replace(checkpoint, config=checkpoint.config | changes)


@pytest.mark.parametrize(("family", "kind"), [(llama, "llama"), (granite_moe, "granitemoe")])
def test_defaults_are_those_of_transformers(family, kind):
    ours, theirs = family.Config(), transformers.AutoConfig.for_model(kind)
    given = {name for name in ours.__struct_fields__ if getattr(ours, name) is not None}
    for name in given - {"rope_theta"}:
        assert getattr(ours, name) == getattr(theirs, name), name
    assert ours.kv_heads == theirs.num_key_value_heads
    assert ours.rope.rope_theta == theirs.rope_parameters["rope_theta"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model_type", "mamba"),
        ("model_type", ["llama"]),
        ("architectures", ["LlamaForSequenceClassification"]),
        ("hidden_act", "gelu"),
        ("quantization_config", {"quant_method": "gptq", "bits": 4}),
        ("partial_rotary_factor", 0.5),
        ("rope_interleaved", True),
        ("sliding_window", 64),
        ("layer_types", ["full_attention", "sliding_attention"]),
        ("final_logit_softcapping", 30.0),
        ("hidden_size", "128"),
        ("hidden_size", 1.5),
        ("num_hidden_layers", 0),
        ("num_hidden_layers", True),
        ("num_attention_heads", -4),
        ("num_key_value_heads", 3),
        ("head_dim", 31),
        ("head_dim", 2**30),
        ("vocab_size", None),
        ("max_position_embeddings", 10**30),
        ("rms_norm_eps", float("nan")),
        ("rms_norm_eps", -1e-6),
        ("rope_theta", 1),
        ("rope_theta", float("inf")),
        ("rope_scaling", "linear"),
        ("tie_word_embeddings", "false"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(tiny_dense, name, value):
    with pytest.raises(StartupError, match=rf"\A.*config\.json.*{name}.*\Z"):
        load_model(changed(tiny_dense, **{name: value}))


@pytest.mark.parametrize("field", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("rope", "message"),
    [
        ({"rope_type": "longrope", "factor": 2.0}, "longrope"),
        ({"type": "su"}, "'su'"),
        ({"rope_type": "linear"}, "needs factor"),
        ({"rope_type": "linear", "factor": 0}, "factor"),
        ({"factor": 2.0}, "needs a rope_type"),
        ({"rope_type": "llama3", "factor": 8.0}, "low_freq_factor"),
        ({"rope_type": "default", "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_type": "default", "mrope_section": [4, 6, 6]}, "mrope_section"),
    ],
)
def test_an_unknown_rope_is_refused(tiny_dense, field, rope, message):
    with pytest.raises(StartupError, match=message):
        load_model(changed(tiny_dense, **{field: rope}))


@pytest.mark.parametrize(
    ("name", "value"), [("num_experts_per_tok", 9), ("logits_scaling", 0), ("mlp_bias", True)]
)
def test_granite_checks_its_own_settings(tiny_moe, name, value):
    with pytest.raises(StartupError, match=name):
        load_model(changed(tiny_moe, **{name: value}))


def test_settings_that_change_nothing_are_accepted(tiny_dense):
    harmless = {
        "sliding_window": 64,
        "use_sliding_window": False,
        "partial_rotary_factor": 1.0,
        "quantization_config": None,
        "rope_interleaved": False,
        "rope_scaling": None,
        "is_llama_config": True,
    }
    assert load_model(changed(tiny_dense, **harmless)).max_context == 1024


def test_an_absurd_depth_ends_at_the_first_missing_layer(tiny_dense):
    with pytest.raises(StartupError, match=r"lack tensor model\.layers\.2\."):
        load_model(changed(tiny_dense, num_hidden_layers=10**9))


def test_a_tied_head_is_the_embedding_itself(tiny_dense, tiny_moe):
    untied, tied = (load_model(changed(folder)).vocabulary for folder in (tiny_dense, tiny_moe))
    assert tied.head is tied.table
    assert untied.head is not untied.table
