"""FP8 and MXFP4 in safetensors: exact values, their size, and what is refused."""

import json
import shutil
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rorqual.backends.cpu import _native
from rorqual.backends.cpu.packing import Packing
from rorqual.core.errors import StartupError
from rorqual.models import Checkpoint
from tests.checkpoints import FP8, write_tiny
from tests.driving import alone, open_backend, random_tokens, request_for

ROWS, COLUMNS = 320, 160  # Neither fills its last block of 128.
NAN = torch.tensor(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn)
WEIGHT = "model.layers.0.mlp.up_proj.weight"
EXPERTS = "model.layers.1.mlp.experts.down_proj"


def every_byte(*shape):
    return (torch.arange(np.prod(shape)) * 7 % 257).byte().reshape(shape)


def every_fp8():
    codes = every_byte(ROWS, COLUMNS)
    values = codes.where(codes & 0x7F != 0x7F, 0).view(torch.float8_e4m3fn)
    scales = torch.tensor([[1e-4, 0.3], [7.0, 1.1e-3], [2e-5, 1.0]])
    expected = values.float() * scales.kron(torch.ones(128, 128))[:ROWS, :COLUMNS]
    stored = {"w.weight": values, "w.weight_scale_inv": scales}
    return FP8 | {"weight_block_size": [128, 128], "kv_cache_scheme": "static"}, stored, expected


def every_mxfp4():
    pairs, exponents = every_byte(ROWS, COLUMNS // 32, 16), every_byte(ROWS, COLUMNS // 32)
    exponents = exponents.clamp(2, 240)
    expected = convert_moe_packed_tensors(pairs[None], exponents[None], dtype=torch.float32)[0].T
    stored = {"w.weight_blocks": pairs, "w.weight_scales": exponents}
    return {"quant_method": "mxfp4"}, stored, expected


@pytest.mark.parametrize("isa", _native.available_isas())
@pytest.mark.parametrize(("make", "bits"), [(every_fp8, 8.03125), (every_mxfp4, 4.25)])
def test_every_code_decodes_exactly_and_keeps_its_size(tiny_dense, tmp_path, make, bits, isa):
    settings, stored, expected = make()
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    table = Checkpoint.open(str(tmp_path)).linear(COLUMNS, {"w": ROWS})
    assert Packing(table, None).size * 8 == bits * ROWS * COLUMNS
    with open_backend(tiny_dense, isa=isa) as backend:
        runner = backend.load_encoder(SimpleNamespace(forward=lambda ops: [ops.embed(table)]), ROWS)
        assert np.array_equal(runner.run(range(ROWS))[0], expected.numpy())


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda family: write_tiny(tmp_path_factory.mktemp("quantised"), family))


@pytest.mark.parametrize("isa", _native.available_isas())
@pytest.mark.parametrize(
    ("family", "kv"),
    [("deepseek_v3-fp8", "f16"), ("deepseek_v3-fp8", "q8"), ("gpt_oss-mxfp4", "f16")],
)
def test_the_same_bits_on_every_instruction_set_and_in_any_chunks(written, family, kv, isa):
    request, folder = request_for(random_tokens(70), 4), written(family)
    with (
        open_backend(folder, threads=1, kv=kv) as best,
        open_backend(folder, isa=isa, kv=kv) as other,
    ):
        assert family.split("-")[1].upper() in best.summary
        assert alone(other, request, step_tokens=3).tokens == alone(best, request).tokens


def test_a_latent_cache_of_bytes_stays_close(written):
    def logits(kv):
        with open_backend(written("deepseek_v3-fp8"), kv=kv) as backend:
            [token] = alone(backend, request_for(random_tokens(70), 1)).tokens
            return np.frombuffer(token.logits, np.float32)

    exact = logits("f16")
    assert 0 < np.linalg.norm(logits("q8") - exact) < 0.03 * np.linalg.norm(exact)


@pytest.mark.parametrize("family", ["gemma4_text", "nemotron_h", "lfm3"])
def test_gates_and_group_norms_hand_8_bit_activations_on(written, family):
    def logits(**options):
        with open_backend(written(family), threads=1, **options) as backend:
            [token] = alone(backend, request_for(random_tokens(40), 1)).tokens
            return np.frombuffer(token.logits, np.float32)

    exact = logits(weights="stored")
    rounded, *others = (logits(weights="q8", isa=isa) for isa in _native.available_isas())
    assert 0 < np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)
    assert all(np.array_equal(rounded, each) for each in others)


def with_last(tensor, value):
    tensor.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize(
    ("family", "name", "change", "words"),
    [
        ("deepseek_v3-fp8", WEIGHT, lambda t: with_last(t, NAN), "holds NaN"),
        ("deepseek_v3-fp8", WEIGHT, lambda t: t[:100], "must be multiples of 32"),
        ("deepseek_v3-fp8", WEIGHT, lambda t: t.view(torch.float8_e5m2), "is 'F8_E5M2'"),
        ("deepseek_v3-fp8", f"{WEIGHT}_scale_inv", lambda t: with_last(t, np.inf), "holds NaN"),
        ("deepseek_v3-fp8", f"{WEIGHT}_scale_inv", lambda t: t[:1], r"of shape \[6, 4\]"),
        ("deepseek_v3-fp8", f"{WEIGHT}_scale_inv", None, "lacks its scales"),
        (
            "deepseek_v3-fp8",
            "model.layers.1.mlp.experts.9.up_proj.weight",
            lambda t: t.float(),
            "experts.9.up_proj.weight must have the type",
        ),
        ("gpt_oss-mxfp4", f"{EXPERTS}_scales", lambda t: with_last(t, 255), "holds NaN"),
        ("gpt_oss-mxfp4", f"{EXPERTS}_scales", lambda t: t.float(), "must be U8"),
        ("gpt_oss-mxfp4", f"{EXPERTS}_blocks", lambda t: t.flatten(2), "not blocks of 16 bytes"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(written, tmp_path, family, name, change, words):
    folder = shutil.copytree(written(family), tmp_path / "model")
    tensors = safetensors.torch.load_file(written(family) / "model.safetensors")
    tensor = tensors.pop(name).clone()
    changed = tensors | ({name: change(tensor)} if change else {})
    safetensors.torch.save_file(changed, folder / "model.safetensors")
    with pytest.raises(StartupError, match=words):
        open_backend(folder)


def test_fp8_is_neither_guessed_at_nor_quantised_again(written, tmp_path):
    folder = shutil.copytree(written("deepseek_v3-fp8"), tmp_path / "model")
    with pytest.raises(StartupError, match=r"already quantised \(FP8\)"):
        open_backend(folder, weights="q4")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": None}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match="quantization_config does not explain"):
        open_backend(folder)
