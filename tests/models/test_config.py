import importlib
from dataclasses import replace

import pytest
import transformers

import rorqual.models
from rorqual.core.errors import StartupError
from rorqual.models import Checkpoint, load_model
from rorqual.models.rope import RopeConfig, build_rope
from tests.checkpoints import FAMILIES, FP8


def changed(folder, **changes):
    checkpoint = Checkpoint.open(str(folder))
    return replace(checkpoint, config=checkpoint.config | changes)


@pytest.mark.parametrize("kind", [name for name in FAMILIES if "-" not in name])
def test_defaults_are_those_of_transformers(tiny_dense, kind):
    family = importlib.import_module(rorqual.models.FAMILIES[kind].__module__)
    ours = family.Config.read(replace(changed(tiny_dense), config={}))
    theirs = transformers.AutoConfig.for_model(kind)
    given = {name for name in ours.__struct_fields__ if getattr(ours, name) is not None}
    for name in given - {"rope_theta", "rope_parameters"}:
        assert getattr(ours, name) == getattr(theirs, name, getattr(ours, name)), name
    assert ours.kv_heads == theirs.num_key_value_heads
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * theirs.num_hidden_layers
    for layer, kind in enumerate(kinds):
        window = getattr(theirs, "sliding_window", None) if kind == "sliding_attention" else None
        rope = theirs.rope_parameters.get(kind, theirs.rope_parameters)
        assert ours.window(layer) == window
        assert build_rope(ours.rope_of(layer), 64, 99) == build_rope(RopeConfig(**rope), 64, 99)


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
        ({"rope_type": "linear", "factor": 2.0, "attn_factor": 0.9}, "attn_factor needs"),
        ({"rope_type": "yarn", "attention_factor": 0.9, "attn_factor": 0.9}, "attn_factor needs"),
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


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("mistral", "attention_bias", True),
        ("mistral", "sliding_window", 0),
        ("qwen2", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen2", "dual_chunk_attention_config", {"chunk_size": 256}),
        ("qwen3", "layer_types", ["full_attention"]),
        ("qwen3", "layer_types", ["linear_attention"] * 2),
        ("qwen3_moe", "num_experts_per_tok", 9),
        ("qwen3_moe", "num_local_experts", 4),
        ("qwen3_moe", "shared_expert_intermediate_size", 64),
        ("gemma3_text", "hidden_activation", "gelu"),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "rope_parameters", {"rope_type": "linear", "factor": 2.0}),
        ("gemma3_text", "rope_local_base_freq", 1),
        ("gemma3", "text_config", "small"),
        ("gemma3", "quantization_config", {"quant_method": "awq"}),
        ("gpt_oss", "num_experts_per_tok", 9),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "swiglu_limit", 10.0),
        ("deepseek_v3", "num_key_value_heads", 2),
        ("deepseek_v3", "kv_lora_rank", 48),
        ("deepseek_v3", "n_group", 3),
        ("deepseek_v3", "n_group", 16),
        ("deepseek_v3", "topk_group", 5),
        ("deepseek_v3", "num_experts_per_tok", 9),
    ],
    ids=str,
)
def test_each_family_refuses_by_name_before_it_looks_at_weights(tiny_dense, family, name, value):
    config = FAMILIES.get(family, {}) | {"model_type": family, name: value}
    with pytest.raises(StartupError, match=rf"\A.*config\.json.*{name}.*\Z"):
        load_model(replace(changed(tiny_dense), config=config, find=None))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("quant_method", "compressed-tensors"),
        ("activation_scheme", "static"),
        ("fmt", "e5m2"),
        ("expert_dtype", "int4"),
        ("weight_block_size", None),
        ("weight_block_size", [1, 128]),
        ("kv_cache_scheme", {"num_bits": 8}),
    ],
    ids=str,
)
def test_other_kinds_of_fp8_are_refused_by_name(tiny_dense, name, value):
    with pytest.raises(StartupError, match=f"quantization_config: {name}"):
        load_model(changed(tiny_dense, quantization_config=FP8 | {name: value}))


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


@pytest.mark.parametrize(
    ("trained", "factor", "context"),
    [(1024, 4, 4096), (800, 4, 3200), (None, 4, 4096), (64, 4, 1024), (64, None, 1024)],
)
def test_yarn_lengthens_the_context(tiny_dense, trained, factor, context):
    """Qwen's instructions add it, and leave max_position_embeddings as it was."""
    yarn = {"type": "yarn", "factor": factor, "original_max_position_embeddings": trained}
    window = {"model_type": "mistral", "sliding_window": 2000}
    model = load_model(changed(tiny_dense, rope_scaling=yarn, **window))
    assert model.max_context == context
    assert model.layers[0].attention.attention.window == (2000 if context > 2000 else None)


def test_an_absurd_depth_ends_at_the_first_missing_layer(tiny_dense):
    with pytest.raises(StartupError, match=r"lack tensor model\.layers\.2\."):
        load_model(changed(tiny_dense, num_hidden_layers=10**9))


def test_a_tied_head_is_the_embedding_itself(tiny_dense, tiny_moe):
    untied, tied = (load_model(changed(folder)).vocabulary for folder in (tiny_dense, tiny_moe))
    assert tied.head is tied.table
    assert untied.head is not untied.table
