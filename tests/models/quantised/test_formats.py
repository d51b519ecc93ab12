"""Single matrices: their values against each format's own library, and what is refused."""

import json
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch

from rorqual.backends.act_order import sorted_by_group
from rorqual.backends.blocks import read_finite
from rorqual.backends.tracer import source_files
from rorqual.core.errors import StartupError
from rorqual.models import Checkpoint, load_model
from rorqual.models.loaders.quantised import Joiner
from rorqual.models.loaders.safetensors import INDEX, WEIGHTS, Shards
from rorqual.models.loaders.tensors import as_floats
from tests.models.quantised import writing
from tests.models.quantised.recorded import FILE, digest_of, recorded_cases
from tests.models.quantised.writing import (
    awq,
    compressed,
    configure,
    gptq,
    to_awq,
    to_fp8_rows,
    to_gptq,
    to_nvfp4,
    to_packed,
    words,
)

RECORDED = recorded_cases()
WEIGHT = torch.randn(72, 256, generator=torch.Generator().manual_seed(0))
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
W4 = {"num_bits": 4, "group_size": 32}


def values_of(tensor):
    return as_floats(read_finite(tensor), tensor)


def opened(folder, settings, **modules):
    tensors = {f"{name}.{part}": t for name, parts in modules.items() for part, t in parts.items()}
    writing.save(tensors, folder)
    configure(folder, quantization_config=settings)
    return Checkpoint.open(str(folder))


@pytest.mark.parametrize("name", RECORDED)
def test_a_matrix_has_the_values_that_its_library_gives(name, tmp_path):
    """The libraries round each weight to the model's floats, as we do only here."""
    settings, shape, floats, digest = RECORDED[name]
    (tmp_path / WEIGHTS).symlink_to(FILE)
    shards = Shards(name, tmp_path, from_hub=False)
    with shards.refusing_unused():
        tensor = Joiner(shards.get, settings).find(f"{name}.weight")
    assert (list(tensor.shape), tensor.dtype) == (shape, name.split()[-1])
    assert digest_of(values_of(tensor).astype(getattr(ml_dtypes, floats, floats))) == digest


@pytest.mark.parametrize(
    ("settings", "convert"),
    [
        (awq(), to_awq),
        (gptq(desc_act=True), partial(to_gptq, seed=1)),
        (gptq(sym=True), partial(to_gptq, symmetric=True)),
        (gptq(dynamic={"+:w": {"bits": 8, "group_size": 64}}), partial(to_gptq, bits=8, group=64)),
        (compressed(dict(W4, actorder="group")), partial(to_packed, symmetric=False, seed=1)),
    ],
)
def test_matrices_of_several_slabs(tmp_path, settings, convert):
    parts, expected = convert(WEIGHT.repeat(4, 1))
    assert np.array_equal(values_of(opened(tmp_path, settings, w=parts).find("w.weight")), expected)


def test_a_zero_point_of_0_borrows_from_its_neighbour_in_gptqs_first_version(tmp_path):
    parts = {
        "qweight": words(torch.full((8, 32), 5), 4).T,
        "qzeros": torch.tensor([[0x7654_3210 - 0x1111_1111]], dtype=torch.int32),
        "scales": torch.ones(1, 8),
    }
    tensor = opened(tmp_path, gptq(), w=parts).find("w.weight")
    assert values_of(tensor)[:, 0].tolist() == [5 - zero for zero in range(8)]


def test_targets_decide_between_schemes_of_the_same_shapes(tmp_path):
    narrow, wide = to_packed(WEIGHT, 4, 128), to_packed(WEIGHT[:, :128], 8, 64)
    assert narrow[0]["weight_packed"].shape == wide[0]["weight_packed"].shape
    groups = [{"num_bits": 4, "group_size": 128}, {"group_size": 64, "targets": ["re:.*down", "c"]}]
    modules = {"up": narrow, "a_down": wide, "c": wide}
    found = opened(tmp_path, compressed(*groups), **{k: v[0] for k, v in modules.items()}).find
    for name, (_, expected) in modules.items():
        assert np.array_equal(values_of(found(f"{name}.weight")), expected)


def test_maps_of_one_input_stay_packed_only_if_their_orders_agree(tmp_path):
    modules = {name: to_gptq(WEIGHT, seed=seed)[0] for name, seed in (("q", 1), ("k", 1), ("v", 2))}
    linear = partial(opened(tmp_path, gptq(desc_act=True), **modules).linear, 256)
    order, blocks = sorted_by_group(both := linear({"q": 72, "k": 72}))
    assert [part.dtype for part in blocks.parts] == ["INT4_32"] * 2
    assert np.array_equal(values_of(blocks.parts[1]), values_of(both.parts[1])[:, order.read()])
    assert sorted_by_group(both)[1] is blocks
    assert not sorted_by_group(linear({"q": 72, "v": 72}))


def test_a_matrix_names_every_shard_of_its_parts(tmp_path):
    parts, _ = to_gptq(WEIGHT)
    for part, tensor in parts.items():
        writing.save({f"w.{part}": tensor}, tmp_path)
        (tmp_path / WEIGHTS).rename(tmp_path / part)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {f"w.{each}": each for each in parts}}))
    configure(tmp_path, quantization_config=gptq())
    files = source_files(Checkpoint.open(str(tmp_path)).linear(256, {"w": 72}))
    assert {file.name for file in files} == {"qweight", "qzeros", "scales", "g_idx"}


def test_autogptqs_own_name_for_the_weights(tmp_path):
    parts, expected = to_gptq(WEIGHT)
    opened(tmp_path, gptq(), w=parts)
    (tmp_path / WEIGHTS).rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert np.array_equal(values_of(Checkpoint.open(str(tmp_path)).find("w.weight")), expected)


@pytest.mark.parametrize(
    ("file", "content", "convert"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}, to_gptq),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, to_awq),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, to_nvfp4),
        ("config.json", {"compression_config": compressed(dict(W4))}, to_packed),
        ("config.json", {"text_config": {"quantization_config": awq()}}, to_awq),
        ("config.json", {"quantization_config": {"quant_algo": "NVFP4"}}, to_nvfp4),
        ("config.json", {"quantization_config": {"quant_method": "fbgemm_fp8"}}, to_fp8_rows),
        ("config.json", {}, to_nvfp4),
    ],
)
def test_the_settings_are_found_wherever_tools_put_them(tmp_path, file, content, convert):
    parts, expected = convert(WEIGHT)
    opened(tmp_path, None, w=parts)
    (tmp_path / file).write_text(json.dumps(content))
    checkpoint = Checkpoint.open(str(tmp_path))
    assert ("quantization_config" in checkpoint.config) == bool(content)
    np.testing.assert_array_max_ulp(values_of(checkpoint.find("w.weight")), expected.numpy(), 1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported; use awq"),
        (gptq(bits=3), "bits = 3 is not supported; it must be 4 or 8"),
        (gptq(bits=None), "bits = None"),
        (gptq(group_size=16), "group_size = 16 is not supported; it must be a multiple of 32"),
        (gptq(checkpoint_format="marlin"), "format = 'marlin'"),
        (gptq(is_marlin_format=True), "is_marlin_format"),
        (gptq(pack_dtype="int16"), "pack_dtype"),
        (gptq(adapter={"name": "lora"}), "adapter"),
        (gptq(dynamic={".*": {"bits": 2}}), "bits = 2"),
        (gptq(dynamic=[1]), "dynamic"),
        (awq(version="gemv"), "version = 'gemv'"),
        (awq(bits=8), "bits = 8"),
        (awq(backend="llm-awq"), "backend"),
        (compressed({"num_bits": 2}), "num_bits = 2"),
        (compressed({"type": "codebook"}), "type = 'codebook'"),
        (compressed({"strategy": "block"}), "strategy = 'block'"),
        (compressed({"type": "float", "strategy": "group"}), "strategy = 'group'"),
        (compressed({"type": "float", "strategy": "block"}), "block_structure = None"),
        (compressed({"type": "float", "num_bits": 4, "group_size": 64}), "group_size = 64"),
        (compressed({"targets": ["re:("]}), "targets"),
        (compressed({}, format="dense"), "format = 'dense'"),
        (compressed({}, format="marlin-24"), "format = 'marlin-24'"),
        (compressed({}, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (compressed({}, transform_config={"config_groups": {}}), "transform_config"),
        (NVFP4 | {"quant_algo": "NVFP4_AWQ"}, "quant_algo = 'NVFP4_AWQ'"),
        (NVFP4 | {"group_size": 32}, "group_size = 32"),
        (NVFP4 | {"pre_quant_scale": True}, "pre_quant_scale"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}},
            "quant_algo = 'MXFP8'",
        ),
    ],
)
def test_what_we_cannot_run_is_refused_from_the_config_alone(tmp_path, settings, words):
    configure(tmp_path, model_type="llama", quantization_config=settings)
    with pytest.raises(StartupError, match=f"config.json: quantization_config: {words}"):
        load_model(Checkpoint.open(str(tmp_path)))


@pytest.mark.parametrize(
    ("settings", "convert", "changes", "words"),
    [
        (None, to_gptq, {}, "w.qweight is I32, which config.json's quantization_config does not"),
        (gptq(bits=8), to_gptq, {}, "fits none of the bits and group sizes"),
        (awq(group_size=128), to_awq, {}, r"with scales \[4, 72\] and qzeros \[4, 9\]"),
        (awq(), to_awq, {"qzeros": None}, "lacks its zero points, w.qzeros"),
        (awq(), to_awq, {"qweight": torch.zeros(4).int()}, "must be a matrix"),
        (awq(), to_awq, {"scales": torch.full((4, 72), torch.inf)}, "holds NaN or infinity"),
        (gptq(sym=True), to_gptq, {}, "calls it symmetric"),
        (gptq(), partial(to_gptq, seed=1), {}, "does not set desc_act"),
        (gptq(desc_act=True), to_gptq, {"g_idx": torch.arange(256)}, "not make groups of 32"),
        (gptq(), to_gptq, {"g_idx": torch.arange(9)}, r"must be I32 or I64 of shape \[256\]"),
        (compressed(dict(W4, symmetric=False)), to_packed, {}, "lacks its zero points"),
        (NVFP4, to_nvfp4, {"weight_scale_2": None}, "lacks its scales, w.weight_scale_2"),
        (NVFP4, lambda w: to_nvfp4(w[:, :48]), {}, "48 inputs, but its type needs a multiple of"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(tmp_path, settings, convert, changes, words):
    parts = {name: t for name, t in (convert(WEIGHT)[0] | changes).items() if t is not None}
    with pytest.raises(StartupError, match=words):
        read_finite(opened(tmp_path, settings, w=parts).find("w.weight"))
