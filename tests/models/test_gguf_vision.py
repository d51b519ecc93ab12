"""mmproj files, against the checkpoints that they are made from."""

import re
from functools import cache

import numpy as np
import pytest

from benchmarks.vision import Answer, Question
from rorqual.core.errors import RequestError
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.loading import open_pipeline
from tests.gguf_cases import (
    OPTIONS,
    VISION_CASES,
    assert_only_rounded,
    converted,
    distance,
    image_rows,
    quantised,
    write_vision_case,
)
from tests.ggufs import write
from tests.pictures import drawn, saved

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    """A case's checkpoint, and the settings and tensors of each of its two files."""

    @cache
    def written(case):
        folder = write_vision_case(tmp_path_factory.mktemp("case"), case)
        return folder, *converted(folder, case)

    return written


def write_both(folder, text, tower):
    folder.mkdir(exist_ok=True)
    write(folder / "mmproj-F32.gguf", *tower)
    return write(folder / "m.gguf", *text)


def answer(model):
    """The reply to a question about an image."""
    storing = StoreOptions(locations=())
    with open_pipeline(str(model), EngineOptions(**OPTIONS), store_options=storing) as pipeline:
        return Answer.of(pipeline, Question(saved(drawn(70, 45)), "What?"), 2)


@pytest.mark.parametrize("case", [case for case in VISION_CASES if "moe" not in case])
def test_a_model_and_its_mmproj_answer_as_their_checkpoint_does(case_of, tmp_path, case):
    folder, *files = case_of(case)
    ours, theirs = answer(write_both(tmp_path, *files)), answer(folder)
    assert ours.prompt == theirs.prompt
    assert distance(ours.logits, theirs.logits) < 1e-3


@pytest.mark.parametrize("case", ["qwen3_5", "gemma4 small"])
def test_a_tower_may_be_quantised(case_of, tmp_path, case):
    _, text, (settings, tensors) = case_of(case)
    both = enumerate(quantised(tensors))
    files = (write_both(tmp_path / str(i), text, (settings, each)) for i, each in both)
    assert_only_rounded(image_rows, *files)


def test_an_older_smolvlm_has_its_mlps_maps_swapped(case_of, tmp_path):
    folder, text, (settings, tensors) = case_of("idefics3")
    other = {"up": "down", "down": "up"}
    swapped = {re.sub("up|down", lambda m: other[m[0]], name): t for name, t in tensors.items()}
    file = write_both(tmp_path, text, (settings, swapped))
    assert distance(image_rows(file), image_rows(folder)) < 1e-3


def test_the_audio_tower_is_left_out(case_of, tmp_path):
    folder, text, (settings, tensors) = case_of("gemma4_unified")
    audio = dict.fromkeys(("a.blk.0.ln1.weight", "mm.a.input_projection.weight"), np.ones(8, "f4"))
    file = write_both(tmp_path, text, (settings, tensors | audio))
    assert np.array_equal(image_rows(file), image_rows(folder))


@pytest.mark.parametrize(
    ("settings", "tensors", "words"),
    [
        (None, None, ""),
        ({"clip.projector_type": "gemma4v"}, {}, "'gemma4v' does not serve this architecture"),
        ({"clip.vision.projection_dim": 256}, {}, "width 256, not 128"),
        ({"general.name": "Qwen3.5-35B-A3B"}, {}, "35B parameters, not 2B"),
        ({}, {"v.deepstack.0.fc1.bias": np.ones(8, "f4")}, "deepstack.0.fc1.bias' has no place"),
    ],
)
def test_without_its_own_mmproj_a_model_reads_only_text(
    case_of, tmp_path, caplog, settings, tensors, words
):
    _, (own, weights), tower = case_of("qwen3_5")
    file = write(tmp_path / "m.gguf", own | {"general.name": "Qwen3.5 2B"}, weights)
    if words:
        write(tmp_path / "mmproj-F32.gguf", tower[0] | settings, tower[1] | tensors)
    with pytest.raises(RequestError, match="reads only text"):
        answer(file)
    assert words in caplog.text
