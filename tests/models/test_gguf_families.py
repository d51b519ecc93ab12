"""Every architecture's GGUF file, against the checkpoint that it is made from."""

import itertools
from dataclasses import replace
from functools import cache

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from rorqual.backends.blocks import widen
from rorqual.core.errors import StartupError
from rorqual.models import Checkpoint, load_model
from rorqual.models.loaders.gguf.architectures import ARCHITECTURES
from rorqual.models.loaders.gguf.file import GgufFile
from rorqual.models.loaders.gguf.network import read_config, rename_tensors
from tests.blocks import random_array
from tests.gguf_cases import (
    CASES,
    MTP_HEADS,
    RECORDED,
    assert_only_rounded,
    converted,
    distance,
    drafts,
    logits,
    quantised,
    write_case,
)
from tests.ggufs import write

pytestmark = pytest.mark.slow

NONSENSE = (0, "many", [], [1.5, "x"], -1, 2**64 - 1, 0.25)


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    """A case's checkpoint, and copies of the settings and tensors of its file."""

    @cache
    def written(case):
        folder = write_case(tmp_path_factory.mktemp("case"), case)
        return folder, *converted(folder, case)[0]

    return lambda case: (written(case)[0], *map(dict, written(case)[1:]))


def assert_alike(ours, theirs):
    """Beyond the order of sums, the converter's exp(A_log) may cost a last bit."""
    assert distance(ours, theirs) < 1e-4


def test_every_architecture_has_a_case():
    assert all(
        f'"general.architecture": "{name}"' in RECORDED.read_text() for name in ARCHITECTURES
    )


@pytest.mark.parametrize("case", CASES)
def test_a_file_gives_the_logits_and_drafts_of_its_checkpoint(case_of, tmp_path, case):
    folder, settings, tensors = case_of(case)
    file = write(tmp_path / "m.gguf", settings, tensors)
    assert_alike(logits(file), logits(folder))
    if case in MTP_HEADS:
        assert_alike(drafts(file), drafts(folder))


@pytest.mark.parametrize(
    "case",
    [
        *("qwen35", "qwen35moe", "qwen3next", "qwen4exp", "gemma4", "gemma4 moe", "gpt-oss"),
        *("deepseek2", "glm4moe", "granitehybrid", "nemotron_h_moe", "lfm2moe"),
    ],
)
def test_any_matrix_may_have_any_type(case_of, tmp_path, case):
    """Neighbours differ, such as gate and up experts, and routers are quantised too."""
    _, settings, tensors = case_of(case)
    if key := next((key for key in settings if key.endswith("expert_used_count")), None):
        # Rounding must not change which experts are chosen.
        settings[key] = settings[key.replace("_used", "")]
        settings = {key: value for key, value in settings.items() if "expert_group" not in key}
    files = (write(tmp_path / f"{i}.gguf", settings, t) for i, t in enumerate(quantised(tensors)))
    assert_only_rounded(logits, *files)


@pytest.mark.parametrize(
    ("case", "ours", "stored"),
    [
        ("qwen35", lambda layer: layer.attention.out, ["ssm_out"]),
        ("deepseek2", lambda layer: layer.attention.to_latent, ["attn_k_b"]),
        ("deepseek2", lambda layer: layer.attention.from_latent, ["attn_v_b"]),
        ("granitemoe", lambda layer: layer.mlp.experts.gate_up, ["ffn_gate_exps", "ffn_up_exps"]),
    ],
)
def test_rearranged_matrices_keep_their_blocks(case_of, tmp_path, case, ours, stored):
    _, settings, tensors = case_of(case)
    blocks, _ = quantised(tensors)
    model = load_model(Checkpoint.open(str(write(tmp_path / "m.gguf", settings, blocks))))
    found = [(part.dtype, part.read().tobytes()) for part in ours(model.layers[0]).parts]
    expected = [blocks[f"blk.0.{name}.weight"] for name in stored]
    assert found == [(kind, data.tobytes()) for kind, data in expected]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("F16", {}), ("Q5_1", {}), ("IQ2_XXS", {}), ("Q5_1", {"backend": "torch", "device": "cpu"})],
)
def test_a_table_of_ngrams_may_have_any_type(case_of, tmp_path, kind, options):
    _, settings, tensors = case_of("qwen4exp")
    name, width = "per_layer_token_embd.weight", 256
    for side in ("key", "value"):
        narrow = tensors[f"blk.0.ple_{side}.weight"]
        tensors[f"blk.0.ple_{side}.weight"] = np.tile(narrow, 4 * width // narrow.shape[1]) / 4
    if kind == "F16":
        values = np.random.default_rng(0).normal(0, 0.01, (512, width)).astype("f2")
        data = values.view("u1")
    else:
        data = random_array(kind, (512, width)).view("u1")
        values = gguf.dequantize(data, Type[kind])
    stored, wide = (
        logits(write(tmp_path / f"{i}.gguf", settings, tensors | {name: each}), **options)
        for i, each in enumerate([(kind, data), values.astype("f4")])
    )
    assert np.array_equal(stored, wide)


def fuse(tensors, parts, fused, axis):
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        names = [name.replace(parts[0], part) for part in parts]
        if all(each in tensors for each in names):
            arrays = [tensors.pop(each) for each in names]
            tensors[name.replace(parts[0], fused)] = np.concatenate(arrays, axis)


@pytest.mark.parametrize("case", ["llama", "qwen35moe", "gemma4 moe", "granitemoe", "lfm2moe"])
def test_a_file_may_fuse_attentions_maps_and_the_experts(case_of, tmp_path, case):
    folder, settings, tensors = case_of(case)
    fuse(tensors, ("attn_q", "attn_k", "attn_v"), "attn_qkv", 0)
    fuse(tensors, ("ffn_gate_exps", "ffn_up_exps"), "ffn_gate_up_exps", 1)
    assert_alike(logits(write(tmp_path / "m.gguf", settings, tensors)), logits(folder))


def test_an_older_deepseek_has_one_map_for_keys_and_values(case_of, tmp_path):
    folder, settings, tensors = case_of("deepseek2")
    for layer in ("blk.0", "blk.1"):
        keys, values = (tensors.pop(f"{layer}.attn_{part}_b.weight") for part in "kv")
        both = np.concatenate([keys.swapaxes(1, 2), values], 1)
        tensors[f"{layer}.attn_kv_b.weight"] = np.concatenate(both)
    for part in ("key", "value"):
        name = f"deepseek2.attention.{part}_length"
        settings[name] = settings.pop(f"{name}_mla")
    assert_alike(logits(write(tmp_path / "m.gguf", settings, tensors)), logits(folder))
    maps = {name: each for name, each in tensors.items() if "kv_b" in name}
    both = enumerate(quantised(maps))
    files = (write(tmp_path / f"{i}.gguf", settings, tensors | each) for i, each in both)
    assert_only_rounded(logits, *files)


def test_an_older_qwen3_next_has_the_checkpoints_fused_map(case_of, tmp_path):
    folder, settings, tensors = case_of("qwen3next")
    for layer in (0, 2):
        del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
        fused = Checkpoint.open(str(folder)).find(
            f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"
        )
        tensors[f"blk.{layer}.ssm_in.weight"] = fused.read().astype("f4")
    assert_alike(logits(write(tmp_path / "m.gguf", settings, tensors)), logits(folder))


def test_an_older_gpt_oss_does_not_say_that_yarn_is_not_truncated(case_of, tmp_path):
    folder, settings, tensors = case_of("gpt-oss")
    del settings["gpt-oss.rope.scaling.yarn_truncate"]
    assert_alike(logits(write(tmp_path / "m.gguf", settings, tensors)), logits(folder))


@pytest.mark.parametrize(
    ("case", "changes", "drafting"),
    [
        ("glm4moe", {"blk.2.nextn.embed_tokens.weight": np.ones((320, 128), "f4")}, True),
        ("glm4moe", {"blk.2.ffn_up_exps.weight": None}, False),
        ("qwen35", {"blk.3.attn_qkv.weight": np.ones((3, 128), "f4")}, False),
    ],
)
def test_nothing_in_an_mtp_layer_refuses_a_file(case_of, tmp_path, case, changes, drafting):
    _, settings, tensors = case_of(case)
    tensors = {name: each for name, each in (tensors | changes).items() if each is not None}
    model = load_model(Checkpoint.open(str(write(tmp_path / "m.gguf", settings, tensors))))
    assert bool(model.mtp_head()) == drafting


def test_an_mtp_layer_that_the_family_lacks_is_left_out(case_of, tmp_path):
    folder, settings, tensors = case_of("nemotron_h_moe")
    settings |= {"nemotron_h_moe.block_count": 6, "nemotron_h_moe.nextn_predict_layers": 1}
    tensors["blk.5.nextn.eh_proj.weight"] = np.ones((128, 256), "f4")
    assert_alike(logits(write(tmp_path / "m.gguf", settings, tensors)), logits(folder))


@pytest.mark.parametrize("kind", ["NVFP4", "F8_E4M3"])
def test_a_matrix_takes_the_scale_that_lies_beside_it(case_of, tmp_path, kind):
    _, settings, tensors = case_of("qwen3moe")
    random, expected = np.random.default_rng(0), {}
    for name, ours in {
        "attn_output": "self_attn.o_proj.weight",
        "ffn_down_exps": "mlp.experts.down_proj",
    }.items():
        values = tensors[f"blk.0.{name}.weight"]
        scales = random.uniform(0.5, 2, values.shape[:-2] or 1).astype("f4")
        if kind == "NVFP4":
            data = random.integers(0, 256, (*values.shape[:-1], values.shape[-1] // 64, 36), "u1")
            data[..., :4] &= 63
            values = gguf.dequantize(data := data.reshape(*values.shape[:-1], -1), Type.NVFP4)
        else:
            values = values.astype(ml_dtypes.float8_e4m3fn)
            data, values = values.view("i1"), values.astype("f4")
        tensors[f"blk.0.{name}.weight"] = kind, data
        tensors[f"blk.0.{name}.scale"] = tensors[f"blk.0.{name}.input_scale"] = scales
        expected[f"model.layers.0.{ours}"] = values * scales.reshape(*values.shape[:-2], 1, 1)
    checkpoint = Checkpoint.open(str(write(tmp_path / "m.gguf", settings, tensors)))
    for name, values in expected.items():
        found = checkpoint.find(name)
        assert np.array_equal(widen(found.read(), found.dtype), values)
    assert np.array_equal(widen(found.item(3).read(), found.dtype), values[3])


@pytest.mark.parametrize(
    ("case", "settings", "tensors", "words"),
    [
        ("deepseek2", {}, {"blk.1.exp_probs_b.bias": None}, "as in DeepSeek-V2"),
        ("deepseek2", {"expert_gating_func": 1}, {}, "without sigmoid routing"),
        ("deepseek2", {"attention.temperature_scale": 0.1}, {}, "temperature_scale is not"),
        ("glm4moe", {"rope.dimension_sections": [4, 6, 6, 0]}, {}, "GLM-4.5V"),
        ("qwen35", {"ssm.group_count": 1}, {}, "attn_qkv_gate.weight of shape [640, 128]"),
        ("qwen35", {"ssm.inner_size": None}, {}, "lacks the setting qwen35.ssm.inner_size"),
        ("gemma4", {"attention.sliding_window_pattern": [True]}, {}, "for each layer"),
        ("lfm2", {}, {"blk.0.ssm_d": np.ones(4, "f4")}, "'blk.0.ssm_d' has no place"),
        ("llama", {}, {"blk.0.ffn_up.scale": np.ones(1, "f4")}, "ffn_up.scale' has no place"),
    ],
)
def test_what_cannot_run_is_refused(case_of, tmp_path, case, settings, tensors, words):
    changes = {f"{case}.{key}": value for key, value in settings.items()}, tensors
    changed = [
        {name: value for name, value in (old | new).items() if value is not None}
        for old, new in zip(case_of(case)[1:], changes, strict=True)
    ]
    with pytest.raises(StartupError) as raised:
        load_model(Checkpoint.open(str(write(tmp_path / "m.gguf", *changed))))
    assert words in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("case", CASES)
def test_any_setting_may_be_nonsense_and_only_ropes_divisors_are_read(case_of, tmp_path, case):
    _, settings, tensors = case_of(case)
    stored = GgufFile(write(tmp_path / "m.gguf", settings, tensors)).tensors
    unread = {name: replace(t, read=None) for name, t in stored.items() if "rope" not in name}
    kind, refused = settings["general.architecture"], 0

    def load(metadata):
        config = read_config(metadata, stored | unread)
        find = rename_tensors(stored | unread, config, kind).get
        return load_model(Checkpoint("m", tmp_path, config, {}, find, find_stored=find))

    assert load(settings).vocab_size == 320
    keys = [key for key in settings if key.startswith(f"{kind}.")]
    for key, value in itertools.product(keys, NONSENSE):
        try:
            load(settings | {key: value})
        except (ValueError, StartupError):
            refused += 1
    assert refused > 3 * len(keys)
