"""Several models behind one server, as the official SDKs see them."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import anthropic
import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from rorqual.core.errors import EngineError
from rorqual.server.auth.checks import KeyAuth
from rorqual.server.auth.key import Key
from rorqual.server.auth.keyring import Keyring
from rorqual.server.auth.keys_file import KeyFile
from rorqual.server.limits import Accounts
from rorqual.server.metering.ledger import Ledger
from rorqual.server.metering.meter import Meter
from rorqual.server.metering.prices import PriceSheet
from rorqual.server.registry import on_demand, turns
from rorqual.server.streaming import GenerationResponse
from tests.scripted import serving
from tests.server.registry.sources import scripted_models
from tests.server.sdks import anthropic_client, openai_client
from tests.waiting import eventually

HI = [{"role": "user", "content": "Hi"}]


@contextmanager
def several(*names, auth=None, accounts=None, prices=None, **settings):
    models, sources = scripted_models(*names, **settings)
    with (
        serving(models, auth, accounts, prices=prices) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=30) as http,
    ):
        yield http, sources


def ask(http, model, key="", **options):
    body, headers = {"model": model, "messages": HI}, {"x-api-key": key}
    return http.post("/v1/chat/completions", json=body, headers=headers, **options)


def said(answer):
    return answer.json()["choices"][0]["message"]["content"]


def refusal(answer):
    return answer.status_code, answer.json()["error"]["message"]


def states(http):
    return {each["id"]: each["state"] for each in http.get("/v1/models").json()["data"]}


def waiting(http):
    return http.get("/status").json()["service"]["waiting"]


@pytest.fixture
def keyed(tmp_path):
    """Gives an auth, a key for all models and a key for `b`."""
    made = Key.generate("ada", "ada"), Key.generate("bo", "bo", models=("b",))
    with KeyFile(tmp_path / "keys").edit(create=True) as filed:
        filed += [key for key, _ in made]
    return KeyAuth(Keyring(path=tmp_path / "keys")), *(secret for _, secret in made)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_every_api_reaches_the_model_that_it_names():
    with several("a", "org/b") as (http, _), openai_client(str(http.base_url)) as sdk:
        assert states(http) == {"a": "unloaded", "org/b": "unloaded"}
        claude = anthropic_client(str(http.base_url))
        for name in ("org/b", "a"):
            chat = sdk.chat.completions.create(model=name, messages=HI)
            assert chat.model == chat.choices[0].message.content == name
            assert sdk.responses.create(model=name, input="Hi").output_text == name
            assert sdk.completions.create(model=name, prompt="Hi").choices[0].text == name
            assert claude.messages.create(model=name, messages=HI, max_tokens=9).model == name
            assert sdk.models.retrieve(name).id == claude.models.retrieve(name).id == name
        with pytest.raises(openai.NotFoundError, match=r"no model 'gpt-4o'; use a, org/b") as error:
            sdk.chat.completions.create(model="gpt-4o", messages=HI)
        assert (error.value.code, error.value.param) == ("model_not_found", "model")
        with pytest.raises(anthropic.NotFoundError, match="use a, org/b"):
            claude.messages.count_tokens(model="claude", messages=HI)
        claude.close()


def test_refusals_name_the_models_that_would_do():
    with several("a", "b", "e") as (http, sources):
        sources["e"].kind = "embed"
        wrong = "e is an embedding model, but this needs a model that generates text: use a, b"
        assert refusal(ask(http, "e")) == (400, wrong)
        embedding = http.post("/v1/embeddings", json={"model": "a", "input": "Hi"})
        assert refusal(embedding)[1].endswith(": use e")
        assert refusal(ask(http, None)) == (400, "model is required; use a, b")
        assert refusal(ask(http, ["a"]))[0] == 400
        assert len(refusal(ask(http, "\ud7ff" * 100_000))[1]) < 200
        assert not any(each.tries for each in sources.values())
        sources["a"].kind = "rerank"
        assert said(ask(http, None)) == "b"


def test_the_default_serves_any_other_name():
    with several("a", "b", default="b") as (http, _):
        assert [said(ask(http, name)) for name in ("a", "gpt-4o", None)] == ["a", "b", "b"]


def test_a_serving_model_stays_and_new_requests_wait_once_its_turn_is_over():
    now, held = [0.0], threading.Event()
    with (
        ThreadPoolExecutor() as pool,
        several("a", "b", room=1, clock=lambda: now[0]) as (http, sources),
    ):
        a = sources["a"]
        a.service.script = ["a", held]
        first = pool.submit(ask, http, "a")
        eventually(lambda: a.service.open)
        other = pool.submit(ask, http, "b")
        eventually(lambda: states(http)["b"] == "waiting")
        a.service.script = ["again"]
        assert said(ask(http, "a")) == "again"  # It is still its turn.

        now[0] += turns.LONGEST_TURN
        also = pool.submit(ask, http, "b")
        eventually(lambda: waiting(http) == 2)
        late = pool.submit(ask, http, "a")
        eventually(lambda: waiting(http) == 3)
        assert states(http) == {"a": "loaded", "b": "waiting"}
        held.set()
        assert [said(each.result()) for each in (first, other, also)] == ["a", "b", "b"]
        assert said(late.result()) == "again"
        assert (a.tries, sources["b"].tries) == (2, 1)


def test_a_client_that_leaves_while_it_waits_costs_no_load():
    held = threading.Event()
    with ThreadPoolExecutor() as pool, several("a", "b", room=1) as (http, sources):
        sources["a"].service.script = ["a", held]
        first = pool.submit(ask, http, "a")
        eventually(lambda: sources["a"].service.open)
        with pytest.raises(httpx.ReadTimeout):
            ask(http, "b", timeout=0.2)
        eventually(lambda: sources["b"].tries and not waiting(http))
        held.set()
        assert said(first.result()) == "a"
        assert states(http) == {"a": "loaded", "b": "unloaded"}


def test_a_slow_load_holds_up_only_its_own_bounded_queue():
    with ThreadPoolExecutor() as pool, several("a", "b", max_queue=2) as (http, sources):
        sources["b"].may_load.clear()
        queued = [pool.submit(ask, http, "b") for _ in range(2)]
        eventually(lambda: waiting(http) == 2)
        assert (ask(http, "b").status_code, said(ask(http, "a"))) == (503, "a")
        sources["b"].may_load.set()
        assert [said(each.result()) for each in queued] == ["b", "b"]


@pytest.mark.parametrize("step", ["a", EngineError("broken")], ids=["finished", "failed"])
def test_a_reader_that_stalls_does_not_hold_its_model(monkeypatch, step):
    async def stall(self, data, more=True):
        while self._context.model == "a" and not read.is_set():
            await asyncio.sleep(0.002)
        await write(self, data, more)

    read, write = threading.Event(), GenerationResponse._write
    monkeypatch.setattr(GenerationResponse, "_write", stall)
    with several("a", "b", room=1) as (http, sources):
        sources["a"].service.script = [step]
        body = {"model": "a", "messages": HI, "stream": True}
        with http.stream("POST", "/v1/chat/completions", json=body) as stream:
            try:
                assert said(ask(http, "b", timeout=10)) == "b"
            finally:
                read.set()
            assert (b"[DONE]" if step == "a" else b"broken") in stream.read()


def test_counting_and_stored_responses_load_nothing():
    with several("a", "b", room=1) as (http, sources):
        stored = http.post("/v1/responses", json={"model": "a", "input": "Hi"}).json()
        ask(http, "b")
        assert http.post("/tokenize", json={"model": "a", "prompt": "Hi"}).json()["count"] == 2
        assert http.get(f"/v1/responses/{stored['id']}").json()["model"] == "a"
        carried_on = {"model": "b", "input": "And?", "previous_response_id": stored["id"]}
        assert http.post("/v1/responses", json=carried_on).status_code == 200
        assert "Hi" in sources["b"].service.prompt_text()
        assert states(http) == {"a": "unloaded", "b": "loaded"}


def test_a_model_that_fails_to_load_fails_alone_and_is_tried_again_later():
    ahead = [0.0]
    with several("a", "b", room=1, clock=lambda: time.monotonic() + ahead[0]) as (http, sources):
        ask(http, "a")
        sources["b"].fault = "/models/b lacks a tensor"
        failure = 500, "the model b failed to load: /models/b lacks a tensor"
        assert [refusal(ask(http, "b")) for _ in range(3)] == [failure] * 3
        assert (sources["b"].tries, states(http)) == (1, {"a": "loaded", "b": "failed"})
        assert (said(ask(http, "a")), http.get("/health").status_code) == ("a", 200)
        sources["b"].fault, ahead[0] = None, on_demand.FIRST_RETRY
        assert said(ask(http, "b")) == "b"


def test_a_model_whose_back_end_is_lost_is_loaded_afresh():
    with several("a", "b") as (http, sources):
        ask(http, "a")
        sources["a"].lose()
        eventually(lambda: not sources["a"].is_loaded)
        assert (said(ask(http, "a")), sources["a"].tries) == ("a", 2)


def test_a_key_sees_only_its_models_and_no_paths(keyed):
    auth, ada, bo = keyed
    with several("a", "b", "c", auth=auth, default="a") as (http, sources):
        sources["c"].fault = "/secret/path"
        assert refusal(ask(http, "a", bo)) == (403, "the model a is not for this key; use b")
        assert refusal(ask(http, "x", bo)) == (404, "there is no model 'x'; use b")
        assert said(ask(http, "b", bo)) == said(ask(http, None, bo)) == "b"
        assert "/secret" not in refusal(ask(http, "c", ada))[1]
        assert "/secret" not in http.get("/status", headers={"x-api-key": ada}).text
        http.headers["x-api-key"] = bo
        status = http.get("/status").json()
        assert [each["name"] for each in status["models"]] == list(states(http)) == ["b"]
        assert status["default_model"] is None


def test_usage_prices_and_metrics_know_the_model(keyed, tmp_path):
    auth, ada, _ = keyed
    sheet, ledger = tmp_path / "prices", Ledger(tmp_path / "usage")
    sheet.write_text("hit=0\nmiss=1e6\noutput=0\n[models.bb]\nhit=0\nmiss=5e6\noutput=0")
    with closing(Meter(ledger)) as meter:
        options = {"auth": auth, "accounts": Accounts(meter), "prices": PriceSheet.read(sheet)}
        with several("a", "bb", room=1, **options) as (http, sources):
            for each in sources.values():
                each.service.cached = lambda request: 2
            for name in ("a", "bb", "a", "made up"):
                ask(http, name, ada)
            http.headers["x-api-key"] = ada
            assert http.get("/status").json()["saved"]["money"] == 2 + 10 + 2
            families = list(text_string_to_metric_families(http.get("/metrics").text))
    outputs = {"a": 0, "bb": 0}
    for entry, tally in ledger.read():
        outputs[entry.model] += tally.output
    assert outputs == {"a": 4, "bb": 3}

    def by_model(name, **labels):
        samples = [s for family in families for s in family.samples if s.name == f"rorqual_{name}"]
        return {s.labels["model"]: s.value for s in samples if labels.items() <= s.labels.items()}

    assert len({family.name for family in families}) == len(families)
    assert by_model("tokens_total", kind="output") == outputs
    assert by_model("requests_total", route="/v1/chat/completions") == {"a": 2, "bb": 1, "": 1}
    assert by_model("model_loaded") == {"a": 1, "bb": 0}
    assert by_model("model_loads_total") == {"a": 2, "bb": 1}
    assert by_model("steps_total") == {"a": 14, "bb": 7}  # Counts outlast an unload.
