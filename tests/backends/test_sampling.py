import gc
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from rorqual.backends.step import Chunk, History, LogitsRequest, Step
from rorqual.core.request import Sampling
from tests.checkpoints import write_tiny
from tests.driving import alone, open_backend, random_tokens, request_for

PROMPT = [5, 6, 7]
VOCAB_SIZE = 301  # Not a whole number of vectors.


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("model"), vocab_size=VOCAB_SIZE)
    with open_backend(folder) as backend:
        yield backend


def logits_of(token):
    return torch.tensor(np.frombuffer(token.logits, np.float32))


def draw(backend, samplings):
    """The next token after one prompt, for each of many settings."""
    drawn = []
    for first in range(0, len(samplings), 128):
        some = samplings[first : first + 128]
        chunks = [Chunk(PROMPT, 0, [i]) for i in range(len(some))]
        reads = [LogitsRequest(3 * i + 2, sampling) for i, sampling in enumerate(some)]
        drawn += [token.id for token in backend.launch(Step(chunks, reads)).wait().tokens]
    return drawn


@pytest.mark.slow
@pytest.mark.parametrize("varied", ["seed", "choice"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 5},
        {"top_p": 0.4},
        {"min_p": 0.2},
        {"temperature": 1.7, "top_k": 30, "top_p": 0.7, "min_p": 0.05},
    ],
    ids=str,
)
def test_samples_follow_the_distribution_of_transformers(backend, settings, varied):
    wanted, count = Sampling(**settings), 4096
    scores = logits_of(alone(backend, request_for(PROMPT, 1)).tokens[0])[None]
    for warper in (
        transformers.TemperatureLogitsWarper(wanted.temperature),
        transformers.TopKLogitsWarper(wanted.top_k or VOCAB_SIZE),
        transformers.TopPLogitsWarper(wanted.top_p),
        transformers.MinPLogitsWarper(wanted.min_p),
    ):
        scores = warper(None, scores)
    expected = count * scores[0].softmax(0).numpy()

    drawn = draw(backend, [Sampling(**settings, **{varied: i}) for i in range(count)])
    seen = np.bincount(drawn, minlength=VOCAB_SIZE)
    kept = expected > 0
    assert not seen[~kept].any()
    assert seen[expected > 20].all()
    chi_squared, freedom = ((seen - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
    assert chi_squared < freedom + 5 * np.sqrt(2 * freedom)


def test_noise_changes_with_position(backend):
    flat = Sampling(temperature=100, seed=1)
    assert len(set(alone(backend, request_for(PROMPT, 40, flat)).ids)) > 30


def test_greedy_settings_agree(backend):
    greedy = [{"temperature": 0}, {"temperature": 1e-30}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
    best = int(logits_of(alone(backend, request_for(PROMPT, 1)).tokens[0]).argmax())
    assert set(draw(backend, [Sampling(**s, seed=-i) for s in greedy for i in range(9)])) == {best}


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.7},
        {"presence_penalty": 1.0},
        {"frequency_penalty": 0.3, "logit_bias": {9: 4.0, 300: 4.5, 11: -100}},
        {"repetition_penalty": 1.1, "presence_penalty": -1.5, "frequency_penalty": 0.4},
    ],
    ids=str,
)
def test_penalties_and_bias_match_those_of_transformers(backend, settings):
    sampling, prompt = Sampling(temperature=0, **settings), random_tokens(60)
    reply = alone(backend, request_for(prompt, 80, sampling))
    repetition = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)
    for i, token in enumerate(reply.tokens):
        scores = repetition(torch.tensor([prompt + reply.ids[:i]]), logits_of(token)[None])[0]
        for id, uses in Counter(reply.ids[:i]).items():
            scores[id] -= sampling.presence_penalty + sampling.frequency_penalty * uses
        for id, bias in sampling.logit_bias.items():
            scores[id] += bias
        assert token.id == scores.argmax()
    assert any(token.id != logits_of(token).argmax() for token in reply.tokens)


def test_a_step_reads_only_what_is_new_in_a_history(backend):
    class Watched(History):
        read = 0

        def __getitem__(self, part):
            self.read += len(tokens := super().__getitem__(part))
            return tokens

    def chosen(history, drafts):
        """The last of 30 rows, whose token is favoured by its uses."""
        sampling = Sampling(temperature=0, frequency_penalty=-2)
        read = LogitsRequest(29, sampling, history=history, drafts=drafts, prompt_length=100)
        return backend.launch(Step([Chunk([8] * 29 + [9], 0, [0])], [read])).wait().tokens[0].id

    history = Watched([4] * 100 + [5] * 15)
    assert (chosen(history, 0), chosen(history, 29)) == (5, 8)
    history += [6] * 45
    assert (chosen(history, 29), chosen([7] * 160, 29), chosen(history, 0)) == (6, 7, 6)
    assert history.read == len(history)


def test_nothing_is_kept_of_a_history_that_will_not_come_again(backend):
    sampling, counted = Sampling(temperature=0, frequency_penalty=1), backend._opened.tallies
    reply = alone(backend, request_for(PROMPT, 3, sampling))
    assert reply.sequence._history in counted._counted
    del reply
    gc.collect()
    assert not counted._counted

    copy = [4, 5]
    backend.launch(Step([Chunk([8], 0, [0])], [LogitsRequest(0, sampling, history=copy)])).wait()
    assert not counted._counted


def test_log_probabilities_are_the_raw_ones(backend):
    sampling = Sampling(temperature=3, top_k=50, presence_penalty=1, logit_bias={4: 3})
    for token in alone(backend, request_for(PROMPT, 20, sampling, logprobs=20)).tokens:
        expected = logits_of(token).double().log_softmax(0)
        values, ids = expected.topk(20)
        assert token.logprob == pytest.approx(expected[token.id].item(), abs=2e-6)
        assert [id for id, _ in token.top] == ids.tolist()
        assert [value for _, value in token.top] == pytest.approx(values.tolist(), abs=2e-6)
