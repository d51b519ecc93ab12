"""Engram, and the language model's way with the rows of images, against the plain reference."""

import mmap
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.v41_checkpoint import REAL
from rorqual.backends.ops import Tensor
from rorqual.backends.sparse import NgramRows, Ngrams
from rorqual.engine.sequence import ImageEmbedding
from rorqual.models.deepseek_v41.config import Config
from rorqual.models.deepseek_v41.engram import moduli_of, multipliers_of, read_classes
from rorqual.models.loaders.checkpoint import Checkpoint
from tests.driving import Driver, random_tokens, request_for
from tests.models.v41.comparing import TOLERANCE, backend_of, error, logits_of
from tests.models.v41.reference import classes_of

# In chunks of 7, images end at an edge, one and two tokens before one, and within a chunk.
IMAGES = [*range(4, 7), *range(10, 13), 14, 18, 23]
TOKENS = np.array([random_tokens(32, seed) for seed in range(5)])
SHOWN = np.where(np.isin(range(32), IMAGES), -1, TOKENS)
ROWS = np.random.default_rng(0).standard_normal((len(TOKENS), len(IMAGES), 64), np.float32)


@pytest.fixture(scope="module")
def backend(whole_v41):
    return backend_of(whole_v41)


@pytest.fixture(scope="module")
def ours(backend):
    logits = []
    for prompt, rows in zip(TOKENS.tolist(), ROWS, strict=True):
        driver, picture = Driver(backend, step_tokens=7), ImageEmbedding(b"\1" * 32, IMAGES, rows)
        reply = driver.add(request_for(prompt, 0, score_prompt=True), [picture])
        driver.run()
        assert [step.chunks[0].start for step in driver.steps] == [0, 7, 14, 21, 28]
        logits.append(logits_of(reply.scores))
    return np.array(logits)


@pytest.mark.slow
def test_logits_agree_across_the_edges_of_chunks_and_images(ours, plain):
    assert error(ours, plain.run(SHOWN, ROWS)[0][:, :-1]) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    "mistake",
    [
        {"look_back": 2},
        {"lag": 1},
        {"images_end_ngrams": False},
        {"gate_scale": 1.05},
        {"image_bias": "bias"},
    ],
    ids=str,
)
def test_the_comparison_notices_a_slightly_wrong_model(ours, plain, mistake):
    assert error(ours, plain.run(SHOWN, ROWS, **mistake)[0][:, :-1]) > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("layer", "rows"),
    [(1, [1326936, 142088989, 378628807]), (14, [5403109, 136663117, 378588994])],
)
def test_the_kernel_finds_known_rows_in_tables_of_the_real_length(
    backend, whole_v41, tmp_path, layer, rows
):
    config = Config.read(replace(Checkpoint.open(str(whole_v41)), config=Config.flatten(REAL)))
    moduli = moduli_of(config, config.engram_layer_ids.index(layer))

    def sparse(width):
        with (tmp_path / str(width)).open("w+b") as file:
            file.truncate(sum(moduli) * width)
            memory = mmap.mmap(file.fileno(), 0)
        (tmp_path / str(width)).unlink()
        memory.madvise(mmap.MADV_RANDOM)
        return np.frombuffer(memory, np.uint8).reshape(-1, width)

    values, scales = sparse(32), sparse(1)
    values[rows], scales[rows, 0] = 0x38, [127, 128, 129]  # Ones, times 1, 2 and 4.
    values.flags.writeable = scales.flags.writeable = False
    classes = Tensor("classes", (64,), "F32", tmp_path, lambda: np.arange(64, dtype=np.float32))
    table = NgramRows([values], scales)
    ngrams = Ngrams(classes, 2, multipliers_of(config, layer), moduli, 32, lambda: table)
    network = SimpleNamespace(forward=lambda ops: [ops.look_up(ngrams)])
    [found] = backend.load_encoder(network, 63).run([10, 20, 30, 40])
    assert {column: x for column, x in enumerate(found[3, ::32]) if x} == {0: 1, 8: 2, 23: 4}


def test_classes_set_aside_case_accents_and_spacing(tmp_path):
    alike = [
        ["the", "The", " THE", "the\n", "th\u00e9", "the\u0301", "\uff54he"],
        ["a b", "A \t b", " a\r\nb "],
        ["ab"],
        [" ", "\n", "\t\t ", "\u00a0"],
        ["\ufb01", "FI"],
        ["\u0301"],  # Nothing is left of an accent alone, so it stays itself.
        ["\u0300"],
    ]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    groups = [[spell(text)[0][0] for text in group] for group in alike]
    groups += [["\u00c3"], ["\u00e3"]]  # Two bytes that are no characters.
    pieces = [piece for group in groups for piece in group]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = SimpleNamespace(engram_compressed_vocab_size=len(groups), vocab_size=len(pieces))
    expected = [number for number, group in enumerate(groups) for _ in group]
    assert read_classes(SimpleNamespace(folder=tmp_path), config) == expected
    assert classes_of(tokenizer) == expected
