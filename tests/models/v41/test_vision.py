"""The vision tower against the plain reference, and requests with images."""

import json
import random
import shutil
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from benchmarks.v41_checkpoint import VISION
from rorqual import LLM, RequestError
from rorqual.core.request import Image
from rorqual.engine.sequence import Sequence
from rorqual.models import load_model
from rorqual.models.deepseek_v41.sizing import Sizing, VisionConfig
from rorqual.models.loaders.checkpoint import Checkpoint
from tests.models.v41.comparing import backend_of, errors
from tests.models.v41.reference import canvas_size, exact_gelu
from tests.pictures import drawn, parts, saved

TOLERANCE = 3e-4  # An encoder keeps its keys and values in float16.
REAL_SIZING = Sizing(msgspec.convert(VISION, VisionConfig), "x")
EXACT = {"max_tokens": 4, "seed": 1, "logprobs": 5, "ignore_eos": True}


def image_of(pixels):
    return Image(file=saved(pixels), digest=b"", width=pixels.width, height=pixels.height)


def sized(width, height, coarse=False):
    return Image(file=b"", digest=b"", width=width, height=height, coarse=coarse)


@pytest.fixture(scope="module")
def backend(whole_v41):
    return backend_of(whole_v41)


@pytest.fixture(scope="module")
def tower(whole_v41):
    return load_model(Checkpoint.open(str(whole_v41))).tower


def encoded(tower, backend, pixels, weights="stored"):
    rows = np.concatenate(list(tower.load(backend, weights).encode(image_of(pixels))))
    assert len(rows) == tower.layout.spell(image_of(pixels)).count(tower.layout.token)
    return rows


# Enlarged, with cells that overhang, with none, shrunk, one cell wide, and one cell high.
@pytest.mark.parametrize(
    "size", [(9, 7), (53, 38), (48, 36), (150, 211), (9, 900), (900, 9)], ids=str
)
def test_image_embeddings_agree_with_the_reference(tower, backend, plain, size):
    pixels = drawn(*size)
    assert errors(encoded(tower, backend, pixels), plain.span(pixels)).max() < TOLERANCE


MISTAKES = {
    "a patch unseen": {"unseen": 1},
    "cells off by one": {"shift": 1},
    "scale": {"scale": 1.05},
    "axes swapped": {"move": lambda places: places[:, ::-1]},
    "the last line misplaced": {"move": lambda places: places + (places[:, :1] == 9) * [1, 0]},
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_comparison_notices_a_slightly_wrong_tower(tower, backend, plain, mistake):
    pixels = drawn(53, 38)
    wrong = plain.span(pixels, **MISTAKES[mistake])
    assert errors(encoded(tower, backend, pixels), wrong).max() > 10 * TOLERANCE


def test_in_8_bits_rows_stay_close(tower, backend, plain):
    assert errors(encoded(tower, backend, drawn(), "q8"), plain.span(drawn())).max() < 0.03


def test_gelu_is_the_exact_one(backend):
    """That by tanh is up to 5e-4 away, which the comparison of rows could let pass."""
    x = np.linspace(-12, 12, 4000, dtype=np.float32).reshape(-1, 50)
    network = SimpleNamespace(forward=lambda ops: [ops.exact_gelu(ops.input_embeddings(50))])
    [ours] = backend.load_encoder(network, len(x)).run([0] * len(x), x)
    np.testing.assert_allclose(ours, exact_gelu(x.astype(float)), rtol=0, atol=1e-6)


def test_sizes_with_the_real_settings():
    rng = random.Random(0)
    for _ in range(3000):
        width, height = (int(2 ** rng.uniform(0, 16)) for _ in range(2))
        across, down = REAL_SIZING.grid(sized(width, height))
        assert (14 * across, 14 * down) == canvas_size(width, height, VISION)
        assert len(REAL_SIZING.spell(sized(width, height))) <= 1024
    tokens = {(1, 1): 184, (1024, 768): 496, (4000, 4000): 994, (1, 65535): 1024, (65535, 1): 1024}
    assert {size: len(REAL_SIZING.spell(sized(*size))) for size in tokens} == tokens
    assert len(REAL_SIZING.spell(sized(4000, 4000, coarse=True))) == 184


@pytest.mark.parametrize("size", [(1, 5000), (5000, 1)], ids=str)
def test_an_image_that_shrinks_to_under_a_pixel_keeps_one(tower, size):
    assert len(np.unique(tower.layout.pixels(image_of(drawn(*size))))) > 1


def asking(*pieces):
    return [{"role": "user", "content": parts(*pieces)}]


def bits(completion):
    return completion.token_ids, completion.top_logprobs


@pytest.mark.slow
@pytest.mark.parametrize("replay", ["off", "decoder"])
def test_a_request_keeps_its_bits_in_chunks_and_after_a_hit(
    whole_v41, tmp_path, replay, monkeypatch
):
    # The last window, from which the decoder is replayed, begins within the second image.
    chat = asking("krill " * 9, drawn(seed=1), "and", drawn(), "?")
    options = {"memory": "16M", "replay": replay}
    with LLM(whole_v41, store=tmp_path, **options) as llm:
        cold, hit = (llm.chat(chat, **EXACT) for _ in range(2))
        other = llm.chat(asking("krill " * 9, drawn(seed=2), "and", drawn(), "?"), **EXACT)
    with LLM(whole_v41, store=tmp_path, **options) as llm:
        loaded = llm.chat(chat, **EXACT)
    chunks = []
    advance = Sequence.advance

    def watched(sequence, count, *rest):
        chunks.append(count)
        return advance(sequence, count, *rest)

    monkeypatch.setattr(Sequence, "advance", watched)
    for limit in ("STEP_TOKENS", "STEP_READS"):
        monkeypatch.setattr(f"rorqual.backends.cpu.{limit}", 19)
    with LLM(whole_v41, store="none", threads=3, **options) as llm:
        chunked = llm.chat(chat, **EXACT)
    assert max(chunks) == 19
    assert bits(cold) == bits(hit) == bits(loaded) == bits(chunked) != bits(other)
    assert min(hit.cached_tokens, loaded.cached_tokens) > 96 > other.cached_tokens


@pytest.mark.parametrize("file", ["config.json", "model.safetensors.index.json"])
def test_without_the_towers_settings_or_weights_it_reads_only_text(whole_v41, tmp_path, file):
    folder = shutil.copytree(whole_v41, tmp_path / "copy")
    content = json.loads((folder / file).read_text())
    names = content.get("weight_map", content)
    for name in [name for name in names if name.startswith("vision")]:
        del names[name]
    (folder / file).write_text(json.dumps(content))
    with LLM(folder, store="none", memory="16M") as llm:
        assert len(llm.chat(asking("krill"), **EXACT).token_ids) == 4
        with pytest.raises(RequestError, match="reads only text"):
            llm.chat(asking(drawn()), **EXACT)
