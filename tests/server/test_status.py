"""The status page's figures, and who may see them."""

import threading
from dataclasses import replace
from datetime import UTC
from decimal import Decimal

import httpx
import pytest

from rorqual.server.auth.checks import KeyAuth
from rorqual.server.auth.keyring import Keyring
from rorqual.server.metering.prices import Peak, PriceSheet, Rates
from tests.scripted import serving
from tests.waiting import eventually

PROMPT = {"prompt": [5] * 100}


def status(http, requests, **options):
    """Once so many requests have ended, which is just after their replies."""

    def ended():
        figures = http.get("/status", **options).json()
        return len(figures["requests"]) == requests and figures

    return eventually(ended)


@pytest.mark.slow
@pytest.mark.parametrize("at_peak", [False, True])
def test_what_hits_saved(service, at_peak):
    prices = PriceSheet("EUR", Rates(Decimal(1), Decimal(11), Decimal(50)), None)
    if at_peak:
        always = Peak(prices.rates, range(0, 24 * 60, 15), range(7), (), UTC)
        prices = PriceSheet("EUR", Rates(*[Decimal(0)] * 3), always)
    service.cached = lambda request: 80
    with (
        serving(service, prices=prices) as server,
        httpx.Client(base_url=server.url, trust_env=False) as http,
    ):
        assert status(http, 0)["saved"]["seconds"] == 0
        for _ in range(3):
            http.post("/v1/completions", json=PROMPT)
        figures = status(http, 3)
    assert figures["tokens"] == {"requests": 3, "hit": 240, "miss": 60, "output": 18}
    quickest = min(each["first_token"] for each in figures["requests"])
    assert figures["saved"] == {
        "seconds": pytest.approx(240 * quickest / 20),
        "money": pytest.approx(240 * 10 / 1e6),
        "currency": "EUR",
        "own_prices": True,
    }


@pytest.mark.slow
def test_a_running_reply_counts_as_it_goes(http, service):
    service.script = ["Hello there", going_on := threading.Event(), "!"]
    with http.stream("POST", "/v1/completions", json=PROMPT | {"stream": True}) as reply:
        eventually(lambda: status(http, 0)["tokens"]["output"] == 2)
        assert status(http, 0)["running"] == 1
        going_on.set()
        reply.read()
    figures = status(http, 1)
    assert (figures["running"], figures["tokens"]["output"]) == (0, 4)


def test_a_key_is_needed_and_shows_only_its_tenants_requests(service):
    service.info = replace(service.info, summary="store in /srv/kv")
    ada, bo = ({"x-api-key": name} for name in ("ada", "bo"))
    with (
        serving(service, KeyAuth(Keyring(["ada", "bo"]))) as server,
        httpx.Client(base_url=server.url, trust_env=False) as http,
    ):
        own = http.post("/v1/completions", json=PROMPT, headers=ada).headers["x-request-id"]
        assert status(http, 1, headers=ada)["requests"][0]["id"] == own
        other = status(http, 0, headers=bo)
        assert not any(other["tokens"].values())
        assert "/srv/kv" not in str(other)
        assert not other["first_token_seconds"]

        browser = {"accept": "text/html"}
        assert http.get("/status", headers=browser).status_code == 401
        assert http.get("/").json()["error"]["code"] == "invalid_api_key"
        asking, admitted = http.get("/", headers=browser), http.get("/", headers=ada)
    assert (asking.status_code, admitted.status_code) == (401, 200)
    assert asking.text == admitted.text
    assert "scripted" not in asking.text
