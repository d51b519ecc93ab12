import importlib
from dataclasses import replace

import pytest
import transformers

import rorqual.models
from rorqual.core.errors import StartupError
from rorqual.models import Checkpoint, glm4_moe_lite, load_model
from rorqual.models.ngrams import prime_moduli
from rorqual.models.qwen4_exp.config import Config as Qwen4ExpConfig
from rorqual.models.qwen4_exp.ple import multipliers_of
from rorqual.models.rope import build_rope
from tests.checkpoints import FAMILIES, FP8


def changed(folder, **changes):
    checkpoint = Checkpoint.open(str(folder))
    return replace(checkpoint, config=checkpoint.config | changes)


@pytest.mark.parametrize("kind", [name for name in FAMILIES if "-" not in name])
def test_defaults_are_those_of_transformers(tiny_dense, kind):
    family = importlib.import_module(rorqual.models.FAMILIES[kind].__module__)
    variants = {"qwen3_5_moe_text": "Moe", "lfm2_moe": "Moe", "gemma4_unified_text": "Unified"}
    stated = {"head_dim": 128} if kind == "glm4_moe" else {}  # Its default heads do not fit.
    config = getattr(family, f"{variants.get(kind, '')}Config")
    ours = config.read(replace(changed(tiny_dense), config=stated))
    theirs = transformers.AutoConfig.for_model(kind, **stated)
    settings = theirs.to_dict()
    for field, name in zip(ours.__struct_fields__, ours.__struct_encode_fields__, strict=True):
        if name in settings.keys() - {"rope_parameters", "mamba_d_head", "time_step_limit"}:
            assert getattr(ours, field) in (None, settings[name]), name
    assert ours.kv_heads == settings["num_key_value_heads"]
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * theirs.num_hidden_layers
    for layer, kind in enumerate(kinds):
        window = settings.get("sliding_window") if kind == "sliding_attention" else None
        assert ours.window(layer) == window
        if "rope_parameters" in settings and kind.endswith("attention") and ours.rope_of(layer):
            rope = settings["rope_parameters"].get(kind, settings["rope_parameters"])
            if hasattr(ours, "partial_rotary_factor"):
                assert ours.partial_rotary_factor == rope.get("partial_rotary_factor", 1)
                rope = rope | {"partial_rotary_factor": None}
            wanted = type(ours.rope_of(layer))(**rope)
            assert build_rope(ours.rope_of(layer), 64, 99) == build_rope(wanted, 64, 99)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model_type", "mamba"),
        ("model_type", ["llama"]),
        ("architectures", ["LlamaForTokenClassification"]),
        ("hidden_act", "gelu"),
        ("quantization_config", {"quant_method": "gptq", "bits": 3}),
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
        ("gemma3", "quantization_config", {"quant_method": "hqq"}),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "num_kv_shared_layers", 3),
        ("gemma4_text", "num_kv_shared_layers", 9),
        ("gemma4_text", "global_head_dim", 33),
        ("gemma4_text", "per_layer_config", {"2": {"sliding_window": 8}}),
        ("gemma4_text", "per_layer_config", {"2": {"num_key_value_heads": 3}}),
        ("gemma4_text", "per_layer_config", {"last": {"head_dim": 64}}),
        ("gemma4_text", "vocab_size_per_layer_input", 300),
        ("gemma4_text", "enable_moe_block", True),
        ("smollm3", "no_rope_layers", [1]),
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "linear_num_key_heads", 3),
        ("qwen3_5_moe_text", "mlp_only_layers", [1]),
        ("qwen3_next", "output_gate_type", "sigmoid"),
        ("glm4_moe", "partial_rotary_factor", 0.3),
        ("glm4_moe", "scoring_func", "softmax"),
        ("glm4_moe_lite", "partial_rotary_factor", 0.5),
        ("glm4_moe_lite", "mlp_layer_types", ["dense"]),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("granitemoehybrid", "normalization_function", "layernorm"),
        ("granitemoehybrid", "mamba_n_groups", 3),
        ("granitemoehybrid", "mamba_d_head", 16),
        ("granitemoehybrid", "num_experts_per_tok", 0),
        ("granitemoehybrid", "time_step_limit", [1.0, 0.5]),
        ("nemotron_h", "hybrid_override_pattern", "MWM"),
        ("nemotron_h", "layer_types", "mamba"),
        ("nemotron_h", "mlp_hidden_act", "silu"),
        ("nemotron_h", "layer_norm_epsilon", 0),
        ("nemotron_h", "intermediate_size", [64, 96]),
        ("nemotron_h", "n_groups", 3),
        ("lfm2", "block_use_swiglu", False),
        ("lfm2", "conv_L_cache", 1),
        ("nemotron_h", "conv_kernel", 33),
        ("qwen3_5_text", "linear_key_head_dim", 2048),
        ("lfm2_moe", "num_experts_per_tok", 9),
        ("lfm3", "use_sandwich_norm", False),
        ("ministral3", "rope_parameters", {"llama_4_scaling_beta": 0.1}),
        ("mistral3", "text_config", {"model_type": "mistral4"}),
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
        ("quant_method", "hqq"),
        ("activation_scheme", "per_token"),
        ("weight_per_tensor", True),
        ("fmt", "e5m2"),
        ("expert_dtype", "int4"),
        ("weight_block_size", [1, 128]),
        ("weight_rotation", {"kind": "hadamard"}),
    ],
    ids=str,
)
def test_other_kinds_of_fp8_are_refused_by_name(tiny_dense, name, value):
    with pytest.raises(StartupError, match=f"quantization_config: {name}"):
        load_model(changed(tiny_dense, quantization_config=FP8 | {name: value}))


def test_flash_nexts_table_of_ngrams_has_the_published_hashes_and_rows(tiny_dense):
    config = Qwen4ExpConfig.read(replace(changed(tiny_dense), config={}))
    moduli = prime_moduli(config.ngram_vocab_size_base, config.ngram_heads, 0)
    assert multipliers_of(config, 0) == (23703573157769, 20109073645365, 8052911324071)
    assert sum(moduli) == 320_001_446


@pytest.mark.parametrize(
    ("family", "name"), [("nemotron_h", "backbone.embeddings"), ("lfm2", "model.embedding_norm")]
)
def test_a_missing_tensor_is_named_as_its_family_stores_it(tiny_dense, family, name):
    checkpoint = changed(tiny_dense, **FAMILIES[family], model_type=family)
    with pytest.raises(StartupError, match=f"lack tensor {name}.weight"):
        load_model(checkpoint)


def test_glms_latent_heads_need_not_divide_the_width(tiny_dense):
    """The published config has 20 heads, 2,048 channels and no head_dim."""
    config = {"hidden_size": 2048, "num_attention_heads": 20, "partial_rotary_factor": 1.0}
    assert glm4_moe_lite.Config.read(replace(changed(tiny_dense), config=config)).head_size == 64


def test_settings_that_change_nothing_are_accepted(tiny_dense):
    harmless = {
        "sliding_window": 64,
        "use_sliding_window": False,
        "partial_rotary_factor": 1.0,
        "quantization_config": None,
        "rope_interleaved": False,
        "rope_scaling": None,
        "is_llama_config": True,
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],  # Pruned text models keep it.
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
