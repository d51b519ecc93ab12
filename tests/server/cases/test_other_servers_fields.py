"""llama.cpp's and vLLM's fields are honoured, or refused by name. None is ignored."""

import pytest

from rorqual.core.request import BANNED, Sampling
from tests.scripted import ScriptedService
from tests.server.sdks import Chat, Messages, Responses, user

# What llama.cpp's own page sends with every request.
NEUTRAL = {
    **{"mirostat": 0, "mirostat_tau": 5, "dry_multiplier": 0, "dry_base": 1.75, "typ_p": 1},
    **{"xtc_probability": 0, "xtc_threshold": 0.1, "typical_p": 1, "dynatemp_range": 0},
    **{"top_n_sigma": -1, "adaptive_target": -1, "min_keep": 0, "lora": [], "n_probs": 0},
    **{"repeat_last_n": 64, "repeat_penalty": 1, "n_predict": -1, "grammar": "", "logit_bias": []},
    **{"samplers": "edskypmxt", "cache_prompt": True, "n_keep": 0, "t_max_predict_ms": -1},
}


@pytest.fixture
def service(make_processor):
    return ScriptedService("Hello there", processor=make_processor("smollm2"))


def sent(api, service, **fields):
    api.ask(user("hi"), extra=fields)
    return service.requests[-1]


def test_limits(api, service):
    assert api.ask(user("hi"), max_tokens=-1).text == "Hello there"
    assert service.requests[-1].max_tokens is None
    assert api.ask(user("hi"), extra={"n_predict": 5}).text == "Hello"
    assert api.ask(user("hi"), max_tokens=2, extra={"n_predict": -1}).text == "He"
    [space] = service.processor.tokenizer.encode(" ")
    assert api.ask(user("hi"), extra={"stop_token_ids": [space]}).text == "Hello"


def test_a_raw_prompt_has_no_default_limit_beside_one_that_is_given(http, service):
    for fields in ({"max_tokens": -1}, {"n_predict": 40}, {}):
        http.post("/v1/completions", json={"prompt": "hi"} | fields)
    assert [request.max_tokens for request in service.requests] == [None, 40, 16]


def test_fields_at_values_that_do_nothing_are_accepted(api, service):
    request = sent(api, service, **NEUTRAL, seed=3)
    assert (request.sampling, request.grammar, request.logprobs) == (Sampling(seed=3), None, None)


def test_samplers_and_penalties(api, service):
    def sampling(**fields):
        return sent(api, service, **{"seed": 0} | fields).sampling

    assert sampling(repeat_penalty=1.2, repeat_last_n=-1) == Sampling(repetition_penalty=1.2)
    assert sampling(repeat_penalty=1.2, presence_penalty=1, repeat_last_n=0) == Sampling()
    assert sampling(top_k=5, min_p=0.5, samplers=["dry", "top_k"]) == Sampling(top_k=5)
    assert sampling(seed=-1) != sampling(seed=-1)


def test_the_forms_of_logit_bias(api, service):
    h, i = service.processor.tokenizer.encode("Hi")
    pairs = [[17, 1.5], [18, False], ["Hi", -60], [h, -60]]
    biases = {17: 1.5, 18: BANNED, h: -100, i: -60}
    assert sent(api, service, logit_bias=pairs).sampling.logit_bias == biases
    named = {"17": 2, "Hi": False}
    assert sent(api, service, logit_bias=named).sampling.logit_bias == {17: 2, h: BANNED, i: BANNED}


def test_messages_takes_the_fields_in_extra_params(messages, service):
    request = sent(messages, service, extra_params={"seed": 42, "min_p": 0.05, "n_predict": 2})
    assert (request.sampling, request.max_tokens) == (Sampling(seed=42, min_p=0.05), 2)


def test_several_replies_and_their_probabilities(client, service):
    fields = {"n_cmpl": 2, "n_probs": 3}
    answer = client.chat.completions.create(model="any", messages=[user("hi")], extra_body=fields)
    assert [len(each.logprobs.content[0].top_logprobs) for each in answer.choices] == [3, 3]


REFUSED = [
    *({name: 2} for name in ("mirostat", "dry_multiplier", "top_n_sigma", "min_keep", "n_indent")),
    *(
        {name: 0.5}
        for name in ("xtc_probability", "typical_p", "dynatemp_range", "adaptive_target")
    ),
    {"repeat_last_n": 64, "repeat_penalty": 1.1},
    {"samplers": ["min_p", "top_k"]},
    {"grammar_lazy": True, "grammar": 'root ::= "a"'},
    {"lora": [{"id": 0, "scale": 0.5}]},
    {"t_max_predict_ms": 100},
    {"min_tokens": 5},
    {"bad_words": ["no"]},
    {"chat_template": "{{ messages }}"},
    {"documents": [{"text": "a"}]},
    {"stop_regex": "a+"},
    {"no_stop_trim": True},
]


def test_what_cannot_be_honoured_is_refused_by_name(api, service):
    for fields in REFUSED + ([] if isinstance(api, Chat) else [{"n_cmpl": 2}]):
        with pytest.raises(
            api.sdk.BadRequestError, match=f"{next(iter(fields))}: this server does"
        ):
            api.ask(user("hi"), extra=fields)
    assert not service.requests


@pytest.mark.parametrize("api", [Responses, Messages], indirect=True)
def test_a_bad_bias_is_named(api):
    for bias in ([[1, True]], [[1, 101]], [["a" * 1000, 1]] * 5, [[1]], {"-1": 1}):
        with pytest.raises(api.sdk.BadRequestError, match="logit_bias"):
            api.ask(user("hi"), extra={"logit_bias": bias})
