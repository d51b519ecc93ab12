"""The real models against transformers in float32, on text that Python ships and on WikiText."""

import copy
from pydoc_data.topics import topics

import pytest

from benchmarks.quality import CORPUS, Sample, with_outlying_keys
from rorqual.core.options import EngineOptions
from rorqual.models import Checkpoint, load_model
from tests.checkpoints import GRANITE_MOE, SMOLLM2_135M

WINDOWS = 2
# The mean KL of llama.cpp's files (as in llama-cpp-python 0.3.38) on the same windows, from:
#   python -m benchmarks --parts quality --windows 2 --llama-cpp DIR --models MODEL
LLAMA_CPP_Q8_0 = {SMOLLM2_135M: 0.002919, GRANITE_MOE: 0.002758}
LLAMA_CPP_Q4_0 = {SMOLLM2_135M: 0.1825, GRANITE_MOE: 0.1193}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=LLAMA_CPP_Q8_0)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def sample(name):
    """llama.cpp's figures are for this very text."""
    if not CORPUS.exists():
        pytest.skip(f"the text {CORPUS} is absent")
    return Sample(Checkpoint.open(name), CORPUS, WINDOWS)


def test_real_weights_agree_with_transformers_on_pythons_manual(name, tmp_path):
    (text := tmp_path / "manual.txt").write_text(topics["objects"] + topics["naming"], "utf-8")
    sample = Sample(Checkpoint.open(name), text, windows=1)
    assert sample.mean_kl(EngineOptions(weights="stored")) < 0.001
    assert sample.mean_kl(EngineOptions(weights="q8")) < 0.01


def test_stored_weights_agree_with_transformers(sample):
    assert sample.mean_kl(EngineOptions(weights="stored")) < 0.001


def test_q8_weights_lose_little_more_than_llama_cpp_does(sample, name):
    assert sample.mean_kl(EngineOptions(weights="q8")) < 1.5 * LLAMA_CPP_Q8_0[name]


def test_8_bit_kv_stays_within_the_same_bound(sample, name):
    assert sample.mean_kl(EngineOptions(weights="q8", kv="q8")) < 1.5 * LLAMA_CPP_Q8_0[name]


def test_keys_with_outlying_channels_keep_it_by_default(sample, name):
    outlying = copy.copy(sample)
    outlying.model = load_model(with_outlying_keys(Checkpoint.open(name)))
    assert outlying.mean_kl(EngineOptions()) < 1.5 * LLAMA_CPP_Q8_0[name]


def test_q4_weights_lose_less_than_llama_cpp_does(sample, name):
    assert sample.mean_kl(EngineOptions(weights="q4")) < LLAMA_CPP_Q4_0[name]
