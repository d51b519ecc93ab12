import pytest

from rorqual.core.errors import RequestError, StartupError
from rorqual.core.request import Sampling, Scope
from rorqual.frontend.settings import Defaults, Settings
from tests.scripted import END, real_processor

pytestmark = pytest.mark.slow


def defaults(config=None, **generation_config):
    return Defaults.read(generation_config, config or {}, real_processor().tokenizer)


def sampling(defaults, **settings):
    return defaults.requests("id", [1], Settings.of(seed=0, **settings), Scope(), 0)[0].sampling


def test_the_checkpoint_speaks_where_the_caller_is_silent():
    stored = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1}
    model = defaults(do_sample=True, repetition_penalty=None, **stored)
    assert sampling(model) == Sampling(**stored)
    overridden = sampling(model, temperature=0, top_k=-1)
    assert overridden == Sampling(**stored | {"temperature": 0, "top_k": 0})


def test_only_an_explicit_do_sample_false_means_greedy():
    assert sampling(defaults()).temperature == 1
    assert sampling(defaults(do_sample=False, temperature=0.7)).temperature == 0
    assert sampling(defaults(do_sample=False), temperature=0.5).temperature == 0.5


def test_stop_tokens_include_the_tokenizers():
    assert defaults({"eos_token_id": 9}, eos_token_id=[0, 7]).stop_tokens == {0, 7, END}
    assert defaults({"eos_token_id": 9}, eos_token_id=0).stop_tokens == {0, END}
    assert defaults({"eos_token_id": 9}).stop_tokens == {9, END}
    assert defaults({"text_config": {"eos_token_id": 9}}).stop_tokens == {9, END}


@pytest.mark.parametrize("stored", [{"top_p": 7}, {"temperature": "hot"}, {"eos_token_id": "x"}])
def test_a_bad_generation_config_stops_the_start(stored):
    with pytest.raises(StartupError, match=next(iter(stored))):
        defaults(**stored)


def test_stop_strings_are_bounded_and_empty_ones_dropped():
    assert Settings(stop="ab").stop_strings() == ["ab"]
    assert Settings(stop=["", "a"]).stop_strings() == ["a"]
    for stop in (["a"] * 65, "a" * 1025, [1]):
        with pytest.raises(RequestError, match="stop takes"):
            Settings(stop=stop).stop_strings()
