"""The tower and its preprocessing against transformers."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.vision import Answer, Question, Transformers, divergence, photograph
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.core.request import Image
from rorqual.images.decoding import decode
from rorqual.loading import open_pipeline
from rorqual.models.loaders import hub
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.loaders.names import HubName
from rorqual.models.loaders.sources import Source
from rorqual.models.smolvlm import SmolVlm
from rorqual.models.smolvlm.tower import Tower
from tests.pictures import SMOLVLM, drawn, real_processor, saved

TOLERANCE = 2e-3  # Our keys and values have 16 bits, in the tower too.
QUESTION = Question(saved(drawn(70, 45)), "What?")


def opened(model):
    options = EngineOptions(weights="stored", memory=2**25)
    return open_pipeline(str(model), options, store_options=StoreOptions(locations=()))


def edited(model, folder, file, path, value):
    """A copy of the model with one setting changed."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    holder = settings = json.loads((folder / file).read_text())
    *outer, name = path.split(".")
    for key in outer:
        holder = holder[key]
    holder[name] = value
    (folder / file).write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def tiling():
    return SmolVlm.image_layout(Checkpoint.open(SMOLVLM))


@pytest.fixture(scope="module")
def reference(tiny_vlm):
    return Transformers(tiny_vlm)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "coarse"), [("text.png", False), ("rocket.jpg", True)])
def test_tiles_are_those_of_transformers_bit_for_bit(tiling, name, coarse):
    pixels = decode(file := photograph(name))
    image = Image(file=file, coarse=coarse, digest=b"", width=pixels.width, height=pixels.height)
    [theirs] = real_processor().image_processor(pixels, do_image_splitting=not coarse).pixel_values
    ours = [tiling.processor.normalise(tile).transpose(2, 0, 1) for tile in tiling.tiles(image)]
    assert np.array_equal(ours, theirs)


@pytest.mark.slow
def test_any_size_gets_as_many_tiles_as_in_transformers(tiling):
    dice, count = random.Random(0), real_processor().image_processor.get_number_of_image_patches
    sizes = [(dice.randint(1, 5000), dice.randint(1, 5000)) for _ in range(500)]
    sizes += [(4000, side) for side in range(995, 1005)] + [(1, 1), (60_000, 1), (1, 60_000)]
    for width, height in sizes:
        text = tiling.spell(Image(file=b"", digest=b"", width=width, height=height))
        tiles, down, across = count(height, width, {})
        assert text.count("<image>") == 64 * tiles
        assert f"<row_{down}_col_{across}>" in text


def error(model, reference, question=QUESTION):
    """The worst position's, relative to its logits."""
    with opened(model) as pipeline:
        answer = Answer.of(pipeline, question, 8)
    theirs = reference.logits(question, answer)
    return (np.linalg.norm(answer.logits - theirs, axis=1) / np.linalg.norm(theirs, axis=1)).max()


@pytest.mark.slow
@pytest.mark.parametrize(
    "question",
    [QUESTION, Question(saved(drawn(30, 200, 1).convert("L"))), replace(QUESTION, detail="low")],
    ids=["wide", "tall and grey", "one tile"],
)
def test_logits_agree_with_transformers(tiny_vlm, reference, question):
    assert error(tiny_vlm, reference, question) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    "mistake",
    [
        ("config.json", "vision_config.layer_norm_eps", 0.5),
        ("config.json", "vision_config.num_attention_heads", 4),
        ("processor_config.json", "image_processor.image_mean", [0.4, 0.5, 0.55]),
    ],
    ids=lambda mistake: mistake[1],
)
def test_the_comparison_notices_a_wrong_tower(tiny_vlm, reference, mistake, tmp_path):
    assert error(edited(tiny_vlm, tmp_path, *mistake), reference) > 5 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "path", "value"),
    [
        ("config.json", "vision_config.hidden_act", "quick_gelu"),
        ("config.json", "vision_config.num_channels", 4),
        ("config.json", "text_config.model_type", "mistral"),
        ("config.json", "scale_factor", 3),
        ("config.json", "quantization_config", {"bits": 4}),
        ("processor_config.json", "image_processor.do_resize", False),
        ("processor_config.json", "image_processor.size", {"height": 64, "width": 64}),
        ("processor_config.json", "image_processor.max_image_size", {"longest_edge": 64}),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(
    tiny_vlm, tmp_path, file, path, value
):
    model = edited(tiny_vlm, tmp_path, file, path, value)
    with pytest.raises(StartupError, match=path.split(".")[-1]):
        SmolVlm(Checkpoint.open(str(model)))


@pytest.mark.slow
def test_the_real_tower_agrees_with_transformers_in_8_bits(monkeypatch):
    """The language model stays as stored, or its own rounding would hide the tower's.

    It is on one tile, since each takes seconds. The benchmark has whole pictures.
    """
    load = Tower.load
    monkeypatch.setattr(Tower, "load", lambda tower, backend, _: load(tower, backend, "q8"))
    question = Question(photograph("chelsea.png"), "Which animal is this? Describe it.", "low")
    with opened(SMOLVLM) as pipeline:
        answer = Answer.of(pipeline, question, 24)
        assert "cat" in pipeline.processor.tokenizer.decode(answer.tokens).lower()
    assert divergence(Transformers(SMOLVLM).logits(question, answer), answer.logits) < 0.001


@pytest.mark.slow
def test_a_whole_download_needs_no_network(tiny_vlm, monkeypatch):
    """`hf download` leaves no note of the files that a repository lacks."""
    monkeypatch.setattr(hub, "fetch_file", lambda *asked: pytest.fail(f"it asked for {asked}"))
    checkpoint = replace(
        Checkpoint.open(str(tiny_vlm)), source=Source(tiny_vlm, on_hub=HubName("someone/tiny"))
    )
    assert SmolVlm.image_layout(checkpoint).tile_rows == 16
