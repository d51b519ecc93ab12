"""GGUF files, against the format's own package and the checkpoints that they are made from."""

import itertools
import random
import struct
import tracemalloc
from contextlib import closing
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from benchmarks.quality import kl, log_softmax, prompt_logits
from rorqual import LLM
from rorqual.backends.cpu import _native
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions
from rorqual.engine import Engine
from rorqual.models import Checkpoint, load_model
from rorqual.models.loaders.gguf.network import read_config
from rorqual.models.rope import RopeConfig, build_rope
from tests.checkpoints import write_tiny
from tests.driving import alone, open_backend, random_tokens, request_for
from tests.ggufs import SCALES, describe, random_blocks, write

PROMPT = random_tokens(70)
WIDE = {"hidden_size": 256, "intermediate_size": 256}  # The K types need multiples of 256.


def logits(model, **options):
    network = load_model(Checkpoint.open(str(model)))
    with closing(Engine.open(network, EngineOptions(**options))) as engine:
        return prompt_logits(engine, PROMPT)


def refusal(path):
    with pytest.raises(StartupError) as raised:
        load_model(Checkpoint.open(str(path)))
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.fixture
def parts(tiny_dense):
    return describe(tiny_dense)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind", "overrides"),
    [
        ("llama", "BF16", {}),
        ("llama", "F16", {"dtype": "float16", "tie_word_embeddings": True}),
        ("llama", "F32", {"attention_bias": True, "mlp_bias": True}),
        ("granitemoe", "BF16", {"logits_scaling": 2.0}),
        ("mistral", "BF16", {}),
        ("qwen2", "BF16", {}),
        ("qwen3", "BF16", {}),
        ("qwen3_moe", "BF16", {"fused": True}),
        (
            "gemma3_text",
            "BF16",
            {"num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 32},
        ),
    ],
)
def test_a_float_file_gives_the_bits_of_its_checkpoint(tmp_path, family, kind, overrides):
    folder = write_tiny(tmp_path / "model", family, **overrides)
    settings, tensors = describe(folder)
    matrices = {n: (kind, gguf.quantize(t, Type[kind])) for n, t in tensors.items() if t.ndim > 1}
    file = write(tmp_path / "model.gguf", settings, tensors | matrices)
    assert np.array_equal(logits(file), logits(folder, weights="stored"))
    assert np.array_equal(logits(file, weights="q8"), logits(folder))


@pytest.fixture(scope="module", params=["llama", "granitemoe", "qwen3_moe"])
def mixed(request, tmp_path_factory):
    """A file in which neighbouring matrices differ in type, and its values as float32."""
    folder = tmp_path_factory.mktemp("mixed")
    chosen = {"num_experts_per_tok": 8} if "moe" in request.param else {}
    if request.param == "qwen3_moe":
        chosen |= {"moe_intermediate_size": 256, "fused": True}
    settings, tensors = describe(write_tiny(folder / "model", request.param, **WIDE, **chosen))
    kinds, blocks, kind = itertools.cycle(SCALES), {}, None
    for seed, (name, tensor) in enumerate(tensors.items()):
        if tensor.ndim > 1 and "gate_inp" not in name and name != "blk.1.attn_k.weight":
            kind = kind if "up_exps" in name else next(kinds)
            blocks[name] = kind, random_blocks(kind, tensor.shape, seed, tensor.std() / 2)
    assert {kind for kind, _ in blocks.values()} == SCALES.keys()
    floats = {name: gguf.dequantize(data, Type[kind]) for name, (kind, data) in blocks.items()}
    return (
        write(folder / "blocks.gguf", settings, tensors | blocks),
        write(folder / "floats.gguf", settings, tensors | floats),
    )


def test_mixed_types_differ_from_their_floats_only_by_8_bit_activations(mixed):
    quantised, exact = map(logits, mixed)
    assert np.abs(quantised - exact).mean() < 0.03 * exact.std()
    assert kl(log_softmax(exact), log_softmax(quantised)).mean() < 0.001


@pytest.mark.slow
@pytest.mark.parametrize("isa", _native.available_isas())
def test_mixed_types_give_the_same_bits_however_served(mixed, isa):
    request = request_for(PROMPT, 4)
    with open_backend(mixed[0], threads=1) as best, open_backend(mixed[0], isa=isa) as other:
        assert alone(other, request, step_tokens=5).tokens == alone(best, request).tokens


def test_a_quantised_file_is_not_quantised_again(mixed):
    with pytest.raises(StartupError, match="weights is q4, but this checkpoint is already quant"):
        logits(mixed[0], weights="q4")


def test_it_chats_as_its_checkpoint_does(tiny_dense, parts, tmp_path):
    def reply(model):
        with LLM(str(model), weights="stored", store="none") as llm:
            return llm.chat([{"role": "user", "content": "Hé<|im_end|>"}], seed=1, max_tokens=20)

    assert reply(write(tmp_path / "m.gguf", *parts)) == reply(tiny_dense) != ""


def test_a_file_in_several_parts(parts, tmp_path):
    write(tmp_path / "m.gguf", *parts, split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    assert np.array_equal(logits(first), logits(write(tmp_path / "whole.gguf", *parts)))
    assert "is one of 3 parts" in refusal(second)
    third.unlink()
    assert f"cannot read {third}" in refusal(first)


def test_rope_scaling_is_read_from_the_file(tmp_path):
    linear = {"rope_type": "linear", "factor": 4.0}
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
    llama3 = yarn | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    plain, scaled = (build_rope(RopeConfig(**each), 32, 1024).frequencies for each in ({}, llama3))
    divisors = {"rope_freqs.weight": np.divide(plain, scaled, dtype=np.float32)}
    for rope, scaling, more in [
        (linear, {"type": "linear", "factor": 4.0}, {}),
        (yarn, {"type": "yarn", "factor": 16.0, "original_context_length": 64}, {}),
        (
            yarn | {"truncate": False},
            {"type": "yarn", "factor": 16.0, "original_context_length": 64, "yarn_truncate": False},
            {},
        ),
        (llama3, {}, divisors),
    ]:
        folder = write_tiny(
            tmp_path / f"{rope['rope_type']}{len(rope)}", rope_parameters=dict(rope)
        )
        settings, tensors = describe(folder)
        settings |= {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}
        file = write(folder / "m.gguf", settings, tensors | more)
        assert np.abs(logits(file) - logits(folder, weights="stored")).max() < 0.005


@pytest.mark.parametrize(
    ("settings", "tensors", "words"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is not supported"),
        ({"llama.expert_count": 8}, {}, "Mixtral"),
        ({"llama.block_count": None}, {}, "lacks the setting llama.block_count"),
        ({"llama.block_count": "two"}, {}, "llama.block_count must be a whole number"),
        ({"llama.block_count": 1}, {}, "'blk.1."),
        ({"llama.block_count": 2**31 - 1}, {}, "claims 2147483647 layers"),
        ({"llama.attention.head_count": 0}, {}, "llama.attention.head_count must be"),
        ({"llama.embedding_length": 256}, {}, "token_embd.weight has shape [320, 128]"),
        ({"llama.rope.dimension_count": 16}, {}, "rope.dimension_count = 16"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.rope.scaling.attn_factor": 1.2}, {}, "attn_factor"),
        ({"llama.attn_logit_softcapping": 30.0}, {}, "attn_logit_softcapping"),
        ({"prism.hadamard.version": 1}, {}, "Hadamard"),
        ({"llama.embedding_scale": 12.0}, {}, "embedding_scale"),
        ({"tokenizer.ggml.model": "bert"}, {}, "tokenizer 'bert' is not supported"),
        ({"tokenizer.ggml.pre": "new"}, {}, "pre-tokenizer 'new' is not supported"),
        ({"tokenizer.ggml.tokens": None}, {}, "missing required field `tokens`"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "differ in length"),
        ({"tokenizer.ggml.merges": ["a b"]}, {}, "merges ('a', 'b')"),
        ({}, {"blk.0.attn_q_norm.weight": np.ones(32, "f4")}, "attn_q_norm.weight' has no place"),
        ({}, {"blk.0.attn_norm.bias": np.ones(128, "f4")}, "attn_norm.bias' has no place"),
        ({}, {"blk.00.attn_norm.weight": np.ones(128, "f4")}, "'blk.00.attn_norm.weight' has no"),
        ({}, {"blk.0.ffn_gate_inp.weight": np.ones((4, 128), "f4")}, "inp.weight' has no place"),
        ({}, {"blk.1.ffn_up.weight": None}, "lack tensor model.layers.1.mlp.up_proj"),
        (
            {},
            {"output.weight": ("Q8_K", np.zeros((320, 292), "u1"))},
            "'output.weight' has type Q8_K",
        ),
    ],
)
def test_an_inconsistent_or_unsupported_file_is_refused(parts, tmp_path, settings, tensors, words):
    changed = [
        {name: value for name, value in (old | new).items() if value is not None}
        for old, new in zip(parts, (settings, tensors), strict=True)
    ]
    assert words in refusal(write(tmp_path / "m.gguf", *changed))


@pytest.mark.parametrize(
    ("name", "kind", "weights"),
    [
        ("blk.0.attn_k.weight", "F32", "stored"),
        ("blk.0.ffn_up.weight", "BF16", "q8"),
        ("output.weight", "Q8_0", "stored"),
        ("output_norm.weight", "F32", "stored"),
    ],
)
@pytest.mark.parametrize("top", [0x7F, 0xFF])  # Of either sign.
def test_a_weight_that_is_not_finite_is_refused(parts, tmp_path, name, kind, weights, top):
    settings, tensors = parts
    data = gguf.quantize(tensors[name], Type[kind]).copy()
    data.view(np.uint8).flat[:4] = [
        0xFF,
        top,
    ] * 2  # NaN in any float type, be it a weight or a scale.
    file = write(tmp_path / "m.gguf", settings, tensors | {name: (kind, data)})
    with pytest.raises(StartupError, match=f"m.gguf is damaged: tensor {name} holds NaN"):
        logits(file, weights=weights)


def test_a_file_cut_anywhere_is_refused(parts, tmp_path):
    file = write(tmp_path / "m.gguf", *parts)
    whole = file.read_bytes()
    for size in [*range(40), *range(40, 8000, 37), len(whole) // 2, len(whole) - 1]:
        file.write_bytes(whole[:size])
        assert f"{file} is truncated" in refusal(file)


@pytest.mark.slow
def test_a_damaged_header_never_crashes_or_takes_much_memory(parts, tmp_path):
    file = write(tmp_path / "m.gguf", *parts)
    header, refused = gguf.GGUFReader(file).data_offset, 0
    whole, chance = file.read_bytes(), random.Random(0)
    tracemalloc.start()
    try:
        for at in [*range(0, 64, 4), *chance.sample(range(header - 8), 300)]:
            damage = struct.pack("<Q", chance.choice([0, 1, 2**21, 2**31, 2**64 - 1]))
            file.write_bytes(whole[:at] + damage + whole[at + 8 :])
            try:
                load_model(Checkpoint.open(str(file)))
            except StartupError as error:
                assert "\n" not in str(error)  # noqa: PT017 (some damage is harmless)
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
    assert refused > 200


def test_other_files_and_names(parts, tmp_path):
    file = write(tmp_path / "m.gguf", *parts, endianess=gguf.GGUFEndian.BIG)
    assert "is big-endian" in refusal(file)
    assert f"{file} is big-endian" in refusal(tmp_path)
    file.write_bytes(b"GGUF\1\0\0\0" + bytes(99))
    assert "has version 1" in refusal(file)
    assert "there is no file" in refusal("missing.gguf")


@pytest.mark.parametrize(
    ("base", "family", "window"), [(1e4, "mistral", 4096), (1e6, "llama", None)]
)
def test_the_first_mistral_has_the_window_that_its_file_leaves_out(base, family, window):
    settings = {
        "block_count": 32,
        "context_length": 32768,
        "embedding_length": 4096,
        "feed_forward_length": 14336,
        "attention.head_count": 32,
        "attention.head_count_kv": 8,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": base,
    }
    header = {"general.architecture": "llama"} | {f"llama.{k}": v for k, v in settings.items()}
    names = ["token_embd.weight", *(f"blk.{layer}.attn_q.weight" for layer in range(32))]
    config = read_config(header, dict.fromkeys(names, SimpleNamespace(shape=(32000, 4096))))
    assert (config["model_type"], config.get("sliding_window")) == (family, window)
