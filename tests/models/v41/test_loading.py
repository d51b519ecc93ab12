"""The real checkpoint's plan, from names and shapes alone, and faults in a tiny one."""

import json
import math
import shutil
from pathlib import Path

import pytest

from benchmarks.v41_checkpoint import ITEM_BYTES, REAL, weights_of
from rorqual.backends.cpu._native import KvFormat
from rorqual.backends.cpu.cache import slice_bytes
from rorqual.backends.layout import Layout
from rorqual.backends.tracer import states_of, trace
from rorqual.core.errors import StartupError
from rorqual.models import deepseek_v41, load_model
from rorqual.models.deepseek_v41.config import Config
from rorqual.models.deepseek_v41.engram import moduli_of, multipliers_of
from rorqual.models.loaders.arrays import stored
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.quantised import Joiner
from tests.models.v41.tiny import TINY_VISION, write_v41


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The model, the tensors that the files hold, and the names that loading asked for."""
    held = {name: each for weight in weights_of(REAL) for name, each in weight.stored().items()}
    asked, folder = set(), tmp_path_factory.mktemp("real")
    image = {"id": REAL["image_token_id"], "content": "<image>"}
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": [image]}))

    def find(name):
        if name in held:
            asked.add(name)
            return stored(name, held[name][1], held[name][0], Path("none"), 0)
        return None

    joined = Joiner(find, REAL["quantization_config"]).find
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deepseek_v41, "read_classes", lambda *_: [0] * 129280)
        model = load_model(Checkpoint(str(folder), folder, REAL, {}, joined, find_stored=find))
    return model, held, asked


@pytest.mark.slow
def test_the_plan_accounts_for_every_published_tensor(real):
    _, held, asked = real
    size = sum(ITEM_BYTES[kind] * math.prod(shape) for kind, shape in held.values())
    assert (len(held), size) == (96_085, 510_286_023_000)
    assert asked == held.keys()


@pytest.mark.slow
@pytest.mark.parametrize(("replay", "windows"), [("off", 40), ("decoder", 20)])
def test_a_token_takes_890_bytes_and_528_in_each_window(real, replay, windows):
    graph, _ = trace(real[0].forward)
    layout = Layout(states_of(graph), [], lambda state: slice_bytes(state, KvFormat.F16), replay)
    sizes = {
        part: sum(layout.places[each].stop - layout.places[each].start for each in states) / 32
        for part, states in layout.parts.items()
    }
    assert sizes == {"kv": 890, "window": windows * 528, "draft": 0, "recurrent": 0}


@pytest.mark.slow
def test_engrams_hashes_have_the_published_constants(real):
    config: Config = real[0].config
    assert multipliers_of(config, 1) == (
        76632096046245,
        4839876093313,
        35959672319349,
        73987337458391,
    )
    assert multipliers_of(config, 14) == (
        67716810739261,
        51510806800915,
        30921347202721,
        82619226485591,
    )
    first, second = moduli_of(config, 0), moduli_of(config, 1)
    assert (first[0], first[-1], second[0], second[-1]) == (16000057, 16000463, 16000477, 16000889)
    assert (sum(first), sum(second)) == config.engram_num_embeddings


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_v41(tmp_path_factory.mktemp("v41"), vision=TINY_VISION)


def rewrite(old, new, file="layers-1.safetensors"):
    def change(folder):
        data = (folder / file).read_bytes()
        assert old.encode() in data
        (folder / file).write_bytes(data.replace(old.encode(), new.encode(), 1))

    return change


def configure(section="text_config", **changes):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())
        config[section] |= changes
        (folder / "config.json").write_text(json.dumps(config))

    return change


INDEX = "model.safetensors.index.json"
FAULTS = {
    "shard layers-5.safetensors is missing": lambda f: (f / "layers-5.safetensors").unlink(),
    "lack tensor layers.7.attn.attn_sink": rewrite("7.attn.attn_sink", "7.attn.other", INDEX),
    "experts.3.w2.weight lacks its scales": rewrite("experts.3.w2.scale", "other", INDEX),
    "layers.0.attn.wq_b.weight lacks its scales": rewrite("wq_b.scale", "other", INDEX),
    "lack tensor mtp.1.norm.weight": rewrite("mtp.1.norm", "other", INDEX),
    "hc_attn_fn is I32": rewrite('"F32"', '"I32"'),
    "engram.embed.weight is F8_E8M0, but must be F8_E4M3": rewrite(
        'embed.weight": {"dtype": "F8_E4M3', 'embed.weight": {"dtype": "F8_E8M0'
    ),
    r"wq_a.weight has shape \[32, 64\], but config.json implies \[64, 64\]": configure(
        q_lora_rank=64
    ),
    "does not fit Engram's tables: its 320 tokens make 291": configure(
        engram_compressed_vocab_size=99092
    ),
    "Engram needs .*tokenizer.json": lambda f: (f / "tokenizer.json").unlink(),
    "660 for layer 1, but its hashes need": configure(engram_vocab_size=200),
    "scoring_func = 'sigmoid' is not supported": configure(scoring_func="sigmoid"),
    "compress_ratios": configure(compress_ratios=[0, 4, 4, 4, 1, 1, 1, 1]),
    "no cache of layer 2's ratio": configure(compress_ratios=[0, 2, 1, 2, 1, 1, 1, 1]),
    "candidate_source_layer_id must be": configure(candidate_source_layer_id=3),
    "dspark_target_layer_ids must name layers": configure(dspark_target_layer_ids=[8]),
    "lack tensor vision.blocks.1.attn.wo.bias": rewrite("1.attn.wo.bias", "other", INDEX),
    "lack tensor image_newline": rewrite("image_newline", "other", INDEX),
    "lack tensor layers.2.ffn.gate.bias_vl": rewrite("layers.2.ffn.gate.bias_vl", "other", INDEX),
    r"aligner.w1.weight has shape \[64, 576\]": configure("vision_config", downsample_ratio=2),
    "vision_config.max_wh_ratio": configure("vision_config", max_wh_ratio=8),
    "a multiple of 4 times num_attention_heads": configure("vision_config", num_attention_heads=32),
    "image_token_id is 9, which is no special token": rewrite(
        '"image_token_id": 0', '"image_token_id": 9', "config.json"
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_before_any_weight_is_read(tiny, tmp_path, message, monkeypatch):
    folder = shutil.copytree(tiny, tmp_path / "copy")
    FAULTS[message](folder)
    monkeypatch.setattr(
        "rorqual.models.loaders.arrays._read_array", lambda *_: pytest.fail("it read")
    )
    with pytest.raises(StartupError, match=message):
        load_model(Checkpoint.open(str(folder)))
