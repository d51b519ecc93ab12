import json
import threading
from contextlib import closing, contextmanager

import httpx
import pytest

from rorqual.cli import main
from rorqual.server.auth.checks import KeyAuth
from rorqual.server.auth.keyring import Keyring
from rorqual.server.limits import Accounts
from rorqual.server.metering.ledger import Ledger, Tally
from rorqual.server.metering.meter import Meter
from tests.scripted import ScriptedEngine, ScriptedService, serving
from tests.server.sdks import APIS, user
from tests.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def keys(tmp_path, capsys):
    def run(line):
        main(["keys", *line.split(), "--keys", str(tmp_path / "keys.json"), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def secrets(keys):
    return {"ada": keys("add ada")["key"], "bo": keys("add bo --tenant ada --concurrency 2")["key"]}


@pytest.fixture
def service():
    return ScriptedService("Hello there")


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "usage.db")


@pytest.fixture
def server(service, secrets, ledger, tmp_path):
    auth = KeyAuth(Keyring(path=tmp_path / "keys.json"))
    with (
        closing(Meter(ledger, lambda: 0)) as meter,
        serving(service, auth, Accounts(meter, 1)) as it,
    ):
        yield it


def used(ledger):
    return {(entry.key, entry.tenant): tally for entry, tally in ledger.read()}


@contextmanager
def open_stream(server, secret):
    with (
        httpx.Client(base_url=server.url, headers={"x-api-key": secret}, trust_env=False) as http,
        http.stream("POST", "/v1/completions", json={"prompt": [5, 6, 7], "stream": True}) as got,
    ):
        lines = got.iter_lines()
        assert "Hello" in next(lines)
        yield


def test_each_key_is_charged_what_its_answers_reported(server, service, secrets, ledger):
    service.cached = lambda request: 16
    expected = {}
    for name, streamed in (("ada", False), ("bo", True), ("bo", False)):
        for kind in APIS:
            with kind(server.url, streamed, secrets[name]) as api:
                answer = api.ask(user("Hi"))
            tally = Tally(1, 16, answer.prompt_tokens - 16, answer.output_tokens)
            expected[name, "ada"] = expected.get((name, "ada"), Tally()) + tally
    eventually(lambda: sum(tally.requests for tally in used(ledger).values()) == 9)
    assert used(ledger) == expected


def test_a_cancelled_request_is_charged_what_was_done(server, service, secrets, ledger):
    service.script = ["Hello", threading.Event(), " there"]
    service.cached = lambda request: 2
    with open_stream(server, secrets["ada"]):
        pass
    assert eventually(lambda: used(ledger)) == {("ada", "ada"): Tally(1, 2, 1, 1)}


def test_a_request_that_leaves_in_mid_prefill_pays_for_the_steps_taken(ledger):
    service, go_on = ScriptedEngine("Hello", step_tokens=64), threading.Event()
    service.before_step = lambda: service.stats().computed_tokens < 128 or go_on.wait(60)
    body = {"prompt": list(range(100, 1100)), "max_tokens": 1}
    with (
        closing(service),
        closing(Meter(ledger, lambda: 0)) as meter,
        serving(service, None, Accounts(meter)) as server,
        httpx.Client(base_url=server.url, trust_env=False) as http,
    ):
        with http.stream("POST", "/v1/completions", json=body | {"stream": True}):
            eventually(lambda: service.stats().computed_tokens == 128)
        [charged] = eventually(lambda: used(ledger)).values()
        go_on.set()
    # The third step was launched and reported; the fourth is launched, but not yet reported.
    assert charged == Tally(1, 0, 192, 0)


@pytest.mark.parametrize("kind", APIS)
def test_a_key_at_its_limit_gets_429_and_holds_up_no_other(server, service, secrets, kind):
    service.script = lambda request: ["Hello", *[threading.Event()] * (len(request.prompt) == 3)]
    with kind(server.url, True, secrets["ada"]) as ada, kind(server.url, True, secrets["bo"]) as bo:
        with open_stream(server, secrets["ada"]), open_stream(server, secrets["bo"]):
            with pytest.raises(kind.sdk.RateLimitError, match="limit is 1") as refusal:
                ada.ask(user("Hi"))
            assert refusal.value.response.headers["retry-after"] == "1"
            assert refusal.value.response.json()["error"]["type"] == "rate_limit_error"
            assert ada.client.models.list().data
            assert bo.ask(user("Hi")).text == "Hello"
        eventually(lambda: not service.open)
        ada.client.models.list()  # By its answer, the server has also seen those two out.
        assert [ada.ask(user("Hi")).text for _ in range(10)] == ["Hello"] * 10


def test_a_refused_request_gives_its_place_back(server, secrets):
    with httpx.Client(headers={"x-api-key": secrets["ada"]}, trust_env=False) as http:
        statuses = [http.post(f"{server.url}/v1/messages", json={}).status_code for _ in range(3)]
    assert statuses == [400] * 3


def test_a_running_server_follows_a_new_limit(server, service, secrets, keys):
    service.script = ["Hello", threading.Event()]
    assert keys("limit ada 2")["concurrency"] == 2
    with open_stream(server, secrets["ada"]), open_stream(server, secrets["ada"]):
        assert service.open == 2
    assert keys("limit ada none")["concurrency"] is None
    with pytest.raises(SystemExit):
        keys("limit ada 0")
