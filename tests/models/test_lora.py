"""Adapters, against checkpoints into which they were merged with torch, by PEFT's formulas."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rorqual import LLM
from rorqual.backends.ops import Matrix, Tensor
from rorqual.backends.tracer import trace, walk
from rorqual.core.errors import StartupError
from rorqual.models import Checkpoint, load_model
from rorqual.models.loaders.tensors import as_floats
from tests.checkpoints import write_tiny
from tests.driving import alone, open_backend, request_for
from tests.gguf_cases import converted, distance, logits, write_case
from tests.ggufs import describe, random_blocks, write
from tests.models.quantised.writing import gptq, rewritten, to_gptq

Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.up_proj"
EXPERTS = "model.layers.1.mlp.experts"
TABLE = "model.embed_tokens"


def noise(*shape):
    return 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def factors(module, outputs, inputs, rank=4):
    return {
        f"{module}.lora_A.weight": noise(rank, inputs),
        f"{module}.lora_B.weight": noise(outputs, rank),
    }


def product(tensors, module):
    return tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]


def write_adapter(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    usual = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_parameters": None}
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    named = {f"base_model.model.{name}": each.contiguous() for name, each in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    return str(folder)


def edited(base, folder, changes):
    """Copy a checkpoint, with each of some tensors replaced by a function of itself."""
    weights = load_file(shutil.copytree(base, folder) / "model.safetensors")
    changed = {name: change(weights.get(name)).contiguous() for name, change in changes.items()}
    save_file({k: v.clone() for k, v in (weights | changed).items()}, folder / "model.safetensors")
    return folder


def weights_of(model, lora=None):
    graph, _ = trace(load_model(Checkpoint.open(str(model)), lora).forward)
    found = (each for each in walk(graph) if isinstance(each, Matrix | Tensor))
    arrays = []
    for each in found:
        parts, biases = (each.parts, each.biases) if isinstance(each, Matrix) else ((), [each])
        arrays += [as_floats(bias.read(), bias) for bias in biases]
        if parts:
            arrays.append(np.concatenate([as_floats(part.read(), part) for part in parts], -2))
    return np.concatenate([array.ravel() for array in arrays])


def assert_merged(base, lora, merged):
    ours = weights_of(base, lora)
    np.testing.assert_allclose(ours, weights_of(merged), atol=1e-6)
    assert np.abs(ours - weights_of(base)).max() > 0.01


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return write_tiny(folder, dtype="float32", attention_bias=True, tie_word_embeddings=True)


def test_patterns_set_each_modules_rank_and_alpha(base, tmp_path):
    tensors = factors(Q, 128, 128) | factors(UP, 192, 128, 9) | {f"{Q}.lora_B.bias": noise(128)}
    patterns = {"rank_pattern": {"p_proj": 1, r"1\.mlp.*": 9}, "alpha_pattern": {f"^{Q}": 3}}
    lora = write_adapter(tmp_path / "lora", tensors, use_rslora=True, **patterns)
    changes = {
        f"{Q}.weight": lambda w: w + 3 / 2 * product(tensors, Q),
        f"{Q}.bias": lambda b: b + 3 / 2 * noise(128),
        f"{UP}.weight": lambda w: w + 8 / 3 * product(tensors, UP),
    }
    assert_merged(base, lora, edited(base, tmp_path / "merged", changes))


def test_dora_gives_each_row_its_length(base, tmp_path):
    tensors = factors(UP, 192, 128) | {f"{UP}.lora_magnitude_vector": 1 + noise(192)}

    def merge(weight):
        directions = torch.nn.functional.normalize(weight + 2 * product(tensors, UP))
        return (1 + noise(192))[:, None] * directions

    lora = write_adapter(tmp_path / "lora", tensors, use_dora=True)
    assert_merged(base, lora, edited(base, tmp_path / "merged", {f"{UP}.weight": merge}))


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_and_saved_modules_part_from_the_head_unless_tied(base, tmp_path, tied):
    a, b, table = noise(4, 320), noise(128, 4), noise(320, 128)
    tensors = {f"{TABLE}.lora_embedding_A": a, f"{TABLE}.lora_embedding_B": b}
    tensors |= {f"{TABLE}.base_layer.weight": table, "model.norm.weight": noise(128)}
    changes = {
        f"{TABLE}.weight": lambda _: table + 2 * (b @ a).T,
        "model.norm.weight": lambda _: noise(128),
    }
    if not tied:
        changes["lm_head.weight"] = lambda _: load_file(base / "model.safetensors")[
            f"{TABLE}.weight"
        ]
    lora = write_adapter(tmp_path / "lora", tensors, ensure_weight_tying=tied)
    ours, theirs = weights_of(base, lora), weights_of(edited(base, tmp_path / "merged", changes))
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_stacks_of_experts_are_adapted_however_they_are_stored(tmp_path, family):
    fused = write_tiny(tmp_path / "fused", family, dtype="float32", fused=True)
    stored, tensors, changes = load_file(fused / "model.safetensors"), {}, {}
    turn = (lambda stack: stack.mT) if family == "gpt_oss" else (lambda stack: stack)
    for module, name in ((f"{EXPERTS}.base_layer", "gate_up_proj"), (EXPERTS, "down_proj")):
        count, outputs, inputs = turn(stored[f"{EXPERTS}.{name}"]).shape
        a, b = noise(count, 4, inputs), noise(outputs, 4, count)
        tensors |= {
            f"{module}.lora_A.weight": a.flatten(0, 1),
            f"{module}.lora_B.weight": b.flatten(1),
        }
        changes[f"{EXPERTS}.{name}"] = turn(2 * torch.einsum("ore,eri->eoi", b, a)).add
    targets = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
    lora = write_adapter(tmp_path / "lora", tensors, target_parameters=targets)
    merged = edited(fused, tmp_path / "merged", changes)
    assert_merged(fused, lora, merged)
    one_by_one = write_tiny(tmp_path / "apart", family, dtype="float32")
    assert_merged(one_by_one, lora, merged)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama", "qwen35", "qwen3next", "deepseek2", "granite 4"])
def test_an_adapter_follows_what_the_converter_splits_and_reorders(tmp_path, case):
    folder, tensors = write_case(tmp_path / "model", case), {}
    file = write(tmp_path / "m.gguf", *converted(folder, case)[0])
    stored = load_file(folder / "model.safetensors")
    for name, weight in stored.items():
        if weight.ndim == 2 and name.startswith("model.layers."):
            tensors |= factors(name.removesuffix(".weight"), *weight.shape)
    lora = write_adapter(tmp_path / "lora", tensors)
    in_floats = edited(folder, tmp_path / "floats", dict.fromkeys(stored, torch.Tensor.float))
    expected = logits(in_floats, lora=lora)
    assert distance(logits(file, lora=lora), expected) < 1e-4
    assert distance(logits(file), expected) > 0.05


def test_over_a_gguf_file_only_the_adapted_blocks_become_8_bit(base, tmp_path, caplog):
    settings, tensors = describe(base)
    for name, rows in (("blk.0.attn_q.weight", 128), ("blk.0.ffn_up.weight", 192)):
        tensors[name] = ("Q4_0", random_blocks("Q4_0", (rows, 128)))
    file, adapter = write(tmp_path / "m.gguf", settings, tensors), factors(Q, 128, 128)
    whole = adapter | factors("vision_tower.encoder.layers.0.self_attn.q_proj", 16, 16)
    lora = write_adapter(tmp_path / "lora", {f"model.{k}": v for k, v in whole.items()})
    plain, adapted = (load_model(Checkpoint.open(str(file)), each) for each in (None, lora))
    before, after = (model.layers[0].attention.qkv.parts[0] for model in (plain, adapted))
    exact = as_floats(before.read(), before) + 2 * product(adapter, Q).numpy()
    step = np.abs(exact).reshape(128, -1, 32).max(-1).repeat(32, -1) / 127
    assert (np.abs(as_floats(after.read(), after) - exact) <= 0.57 * step).all()  # With F16 scales.
    assert "also changes vision_tower, which is not served" in caplog.text
    with open_backend(file, lora=lora) as backend:
        assert {"Q8_0", "Q4_0"} <= set(backend.summary.split()[1].split("/"))


@pytest.mark.slow
def test_over_act_order_the_adapter_meets_the_inputs_in_their_own_order(base, tmp_path):
    settings, convert = gptq(sym=True, desc_act=True), partial(to_gptq, symmetric=True, seed=1)
    ours, same = rewritten(base, tmp_path, settings, {"mlp.*_proj": convert})
    lora = write_adapter(tmp_path / "lora", factors(UP, 192, 128))
    options = {"backend": "torch", "device": "cpu"}  # It does not round activations.
    expected = logits(same, lora=lora, **options)
    assert distance(logits(ours, lora=lora, **options), expected) < 1e-3
    assert distance(logits(ours, **options), expected) > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"backend": "torch", "device": "cpu"}])
def test_the_numerics_id_is_that_of_the_merged_weights(base, tmp_path, options):
    def behaviour(model, **more):
        with open_backend(model, memory=2**24, **options, **more) as backend:
            return backend.numerics_id, alone(backend, request_for([3, 4, 5], 3)).tokens

    tensors = {name: (64 * each).round() / 64 for name, each in factors(UP, 192, 128).items()}
    merged = edited(base, tmp_path / "merged", {f"{UP}.weight": (2 * product(tensors, UP)).add})
    adapted = behaviour(base, lora=write_adapter(tmp_path / "lora", tensors))
    assert adapted == behaviour(merged)
    config = tmp_path / "lora/adapter_config.json"
    config.write_text(config.read_text().replace('"lora_alpha": 8', '"lora_alpha": 9'))
    others = behaviour(base), behaviour(base, lora=str(tmp_path / "lora"))
    assert len({id_ for id_, _ in (adapted, *others)}) == 3


@pytest.mark.slow
def test_an_expert_group_serves_the_adapter(tiny_moe, tmp_path):
    def logprobs(**options):
        with LLM(tiny_moe, store="none", memory="16M", **options) as llm:
            return llm.generate("whale", max_tokens=3, temperature=0, logprobs=0).logprobs

    write_adapter(lora := tmp_path / "lora", factors(Q, 128, 128))
    assert logprobs(lora=lora, expert_parallel=2) == logprobs(lora=lora) != logprobs()


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (
            factors(Q.replace("0", "7"), 128, 128),
            {},
            "7.self_attn.q_proj.lora_A.weight fits nothing",
        ),
        (factors("model.visual.fc", 128, 128), {}, "visual.fc.lora_A.weight fits nothing"),
        (factors(Q, 128, 64), {}, r"is for shape \[128, 64\]"),
        ({"lm_head.weight": noise(322, 128)}, {}, r"is for shape \[322, 128\]"),
        ({f"{Q}.lora_A.weight": noise(4, 128)}, {}, "must come with exactly lora_A, lora_B"),
        ({f"{Q}.lora_E": noise(4, 1)}, {}, "lora_E fits nothing"),
        ({}, {}, "holds no tensor"),
        (factors(Q, 128, 128), {"r": 8}, "implies rank 8"),
        (factors(Q, 128, 128), {"use_dora": True}, "lora_magnitude_vector"),
        (factors(EXPERTS, 128, 128), {}, "none of target_parameters"),
        ({}, {"lora_alpha": float("nan")}, "at `lora_alpha`"),
        ({}, {"peft_type": "IA3"}, "only LORA"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "changes the base model"),
        ({}, {"alora_invocation_tokens": [1]}, "cannot be merged"),
        ({}, {"rank_pattern": {"(": 2}}, "unterminated"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(base, tmp_path, tensors, config, message):
    with pytest.raises(StartupError, match=message):
        load_model(Checkpoint.open(str(base)), write_adapter(tmp_path, tensors, **config))


def test_an_adapter_and_a_model_are_not_taken_for_each_other(base, tmp_path):
    with pytest.raises(StartupError, match="is an adapter; name its base model"):
        Checkpoint.open(write_adapter(tmp_path, {}))
    with pytest.raises(StartupError, match=r"has no adapter_config\.json"):
        load_model(Checkpoint.open(str(base)), str(base))
