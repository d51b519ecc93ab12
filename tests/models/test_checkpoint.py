import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch

from rorqual.core.errors import StartupError
from rorqual.models import Checkpoint, load_model
from rorqual.models.loaders.safetensors import INDEX, WEIGHTS
from tests.checkpoints import write_tiny

NORM = "model.norm.weight"


@pytest.fixture
def folder(tiny_dense, tmp_path):
    return shutil.copytree(tiny_dense, tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    return write_tiny(tmp_path / "sharded", sharded=True)


def refusal(name):
    with pytest.raises(StartupError) as caught:
        load_model(Checkpoint.open(str(name)))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_tensors_read_as_the_safetensors_library_reads_them(tmp_path, dtype):
    checkpoint = Checkpoint.open(str(write_tiny(tmp_path, "granitemoe", dtype=dtype, sharded=True)))
    shards = list(tmp_path.glob("*.safetensors"))
    assert len(shards) > 1
    for shard in shards:
        for name, expected in safetensors.torch.load_file(shard).items():
            tensor = checkpoint.tensor(name, *expected.shape)
            assert tensor.file == shard
            assert tensor.read().dtype.name == dtype
            assert (tensor.read().astype("float32") == expected.float().numpy()).all()


def test_threads_read_at_once_and_nothing_stays_open(folder):
    checkpoint = Checkpoint.open(str(folder))
    tensors = load_model(checkpoint).layers[0].attention.qkv.parts * 20
    with ThreadPoolExecutor(8) as pool:
        arrays = list(pool.map(lambda tensor: tensor.read(), tensors))
    assert [array.tobytes() for array in arrays] == [t.read().tobytes() for t in tensors]
    if Path("/proc/self").exists():
        assert str(folder) not in Path("/proc/self/maps").read_text()
        assert folder / WEIGHTS not in [fd.resolve() for fd in Path("/proc/self/fd").iterdir()]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_reads_the_same(sharded, encoding):
    before = Checkpoint.open(str(sharded))
    for path in sharded.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    after = Checkpoint.open(str(sharded))
    assert (after.config, after.generation_config) == (before.config, before.generation_config)
    assert after.tensor(NORM, 128).name == NORM


def test_the_generation_config_is_optional(folder):
    assert Checkpoint.open(str(folder)).generation_config["eos_token_id"] == 2
    (folder / "generation_config.json").unlink()
    assert Checkpoint.open(str(folder)).generation_config == {}


def test_a_mistyped_folder_is_not_looked_for_on_the_hub(folder):
    assert "there is no folder" in refusal(folder.parent / "modle")
    assert "there is no folder" in refusal("./modle")
    assert "is a file" in refusal(folder / WEIGHTS)
    assert "config.json: No such file" in refusal(folder.parent)
    assert "neither a folder" in refusal("")


def in_header(old, new):
    return lambda data: data.replace(old, new, 1)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", lambda data: data[:-20], "config.json is not valid JSON"),
        ("config.json", lambda data: b"", "config.json is not valid JSON"),
        ("config.json", lambda data: b"\xff" * 9, "config.json is not valid JSON"),
        ("config.json", lambda data: b"[" * 100_000, "config.json is not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
        ("config.json", lambda data: b"{}", "has no model_type"),
        ("generation_config.json", lambda data: b"{", "generation_config.json is not valid JSON"),
        (WEIGHTS, lambda data: data[:-1], "is truncated"),
        (WEIGHTS, lambda data: data[:100], "is truncated"),
        (WEIGHTS, lambda data: b"", "is truncated"),
        (WEIGHTS, lambda data: data + b"\0", "is damaged"),
        (WEIGHTS, lambda data: b"\xff" * 8 + data[8:], "no whole header"),
        (WEIGHTS, lambda data: b"version https://git-lfs", "Git LFS pointer"),
        (WEIGHTS, in_header(b'"shape"', b'"shap\xff"'), "damaged header"),
        (WEIGHTS, in_header(b'"shape"', b'"shope"'), "damaged header"),
        (WEIGHTS, in_header(b'"data_offsets":[0', b'"data_offsets":[2'), "overlap or leave gaps"),
        (WEIGHTS, in_header(b'"BF16"', b'"F32" '), "wrong size for its shape"),
        (WEIGHTS, in_header(b'"BF16"', b'"I16" '), "is 'I16'"),
        (WEIGHTS, in_header(b"[320,128]", b"[128,320]"), "config.json implies [320, 128]"),
        (WEIGHTS, in_header(b"model.norm", b"model.nerm"), f"lack tensor {NORM}"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(folder, file, damage, message):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    assert message in refusal(folder)


def add_tensor(folder, name):
    weights = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    safetensors.torch.save_file(weights | {name: torch.ones(128)}, folder / WEIGHTS)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.0.self_attn.k_norm.weight",
        "model.layers.0.mlp.up_proj.pre_quant_scale",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_would_go_unused_is_refused(folder, name):
    add_tensor(folder, name)
    assert f"tensor '{name}' is not supported" in refusal(folder)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        "model.layers.2.eh_proj.weight",
        "mtp.layers.0.input_layernorm.weight",
        "model.audio_tower.layers.0.norm.weight",
        "v_head.summary.weight",
    ],
)
def test_other_networks_and_tensors_that_change_nothing_are_ignored(folder, name):
    add_tensor(folder, name)
    assert load_model(Checkpoint.open(str(folder))).vocab_size == 320


def test_missing_weights_are_refused(folder):
    (folder / WEIGHTS).unlink()
    assert "has no weights" in refusal(folder)
    torch.save({}, folder / "pytorch_model.bin")
    assert "converted to safetensors" in refusal(folder)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("gone.safetensors", "shard gone.safetensors is missing"),
        ("x" * 1000, "File name too long"),
        ("../model/model.safetensors", "outside its folder"),
        ("{folder}/model.safetensors", "outside its folder"),
        ("{first}", f"lacks tensor {NORM}"),
        (None, "is damaged"),
    ],
)
def test_a_wrong_index_is_refused(sharded, folder, file, message):
    index = json.loads((sharded / INDEX).read_text())
    first = min(index["weight_map"].values())
    index["weight_map"][NORM] = file and file.format(folder=folder, first=first)
    (sharded / INDEX).write_text(json.dumps(index))
    assert message in refusal(sharded)


def test_a_file_that_shrinks_after_it_was_opened_is_noticed(folder):
    tensor = Checkpoint.open(str(folder)).tensor(NORM, 128)
    (folder / WEIGHTS).write_bytes(b"")
    with pytest.raises(StartupError, match="truncated"):
        tensor.read()
