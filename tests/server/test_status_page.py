"""The status page in a real browser, over the real engine's cache."""

import re
import threading
from contextlib import closing
from dataclasses import replace

import httpx
import pytest
from playwright.sync_api import expect

from rorqual.core.errors import OverloadedError
from rorqual.core.service import DraftStats, ServiceStats, TierStats, WorkerStats
from rorqual.server.auth.checks import KeyAuth
from rorqual.server.auth.keyring import Keyring
from tests.browser import chromium
from tests.frontend.families import bytewise_processor
from tests.scripted import ScriptedEngine, ScriptedService, serving
from tests.server.registry.sources import scripted_models
from tests.waiting import eventually

pytestmark = pytest.mark.slow

MARKUP = '<img src="x" onerror="document.title=1"><script>document.title=2</script><b>&amp;</b>'

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as it:
        yield it


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


@pytest.fixture
def engine():
    with closing(ScriptedEngine(MARKUP)) as it:
        yield it


def say(page, text):
    """Gives what is noted under the reply."""
    turns = page.locator("#turns small").count()
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()
    expect(note := page.locator("#turns small").nth(turns)).not_to_be_empty()
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    return note.inner_text()


def log_in(page, key):
    page.get_by_label("needs an API key").fill(key)
    page.get_by_role("button", name="Show").click()


def test_a_chat_shows_its_hits_and_markup_stays_text(page, engine):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with serving(engine) as server:
        page.goto(server.url)
        notes = [say(page, MARKUP), say(page, "And?")]
        (cold, first), (warm, second) = (map(int, re.findall(r"\d+", n)[:2]) for n in notes)
        assert [first, second] == [len(request.prompt) for request in engine.requests]
        assert cold == 0
        assert first < warm < second
        expect(page.locator("#hit-rate b")).to_have_text(f"{warm / (first + second):.1%}")
        expect(page.locator("#tiers tr").nth(1)).to_contain_text(f"{warm / (first + second):.1%}")
        expect(page.locator("#requests tr")).to_have_count(3)
        expect(page.locator("#rate-output polyline")).to_have_attribute("points", re.compile(",0"))
    assert page.locator("#turns .user").first.inner_text() == MARKUP
    assert page.locator("#turns span").all_inner_texts() == [MARKUP, MARKUP]
    assert not page.locator("#turns img, #turns script, #turns b").count()
    assert page.title() == "Rorqual"
    assert {url.removeprefix(server.url) for url in asked} == {
        "/",
        "/status",
        "/v1/chat/completions",
    }
    expect(page.get_by_role("status")).to_have_text("no answer from the server")


def test_several_lines_reasoning_apart_and_a_stop(page):
    script = "<think>\nHmm.\n</think>\n\nSo far", threading.Event()
    service = ScriptedService(*script, processor=bytewise_processor("qwen"))
    with serving(service) as server:
        page.goto(server.url)
        for key in ("a", "Shift+Enter", "b", "Enter"):
            page.get_by_label("Message").press(key)
        expect(page.locator("#turns span")).to_have_text("So far")
        expect(page.get_by_text("Hmm.")).to_be_hidden()
        page.get_by_text("Reasoning").click()
        expect(page.get_by_text("Hmm.")).to_be_visible()

        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#turns small")).to_have_text("stopped")
        eventually(lambda: service.cancelled)
        service.script = ["Done"]
        assert "cached" in say(page, "Go on")
    assert re.search("a\nb.*So far.*Go on", service.prompt_text(), re.DOTALL)


@pytest.mark.parametrize("width", [360, 1280])
def test_a_choice_among_several_models(page, width):
    long = "org/" + "x" * 80
    models, sources = scripted_models(MARKUP, long, "broken", "vectors", room=1, default=long)
    sources["broken"].fault, sources["vectors"].kind = MARKUP, "embed"
    page.set_viewport_size({"width": width, "height": 800})
    with serving(models) as server:
        page.goto(server.url)
        choice = page.get_by_label("Model")
        expect(choice.locator("option")).to_have_text([MARKUP, long, "broken"])
        assert say(page, "Hi").startswith(f"{long}: ")
        choice.select_option(MARKUP)
        assert say(page, "Again").startswith(f"{MARKUP}: ")
        expect(page.locator("#requests td:nth-child(3)")).to_have_text([MARKUP, long])
        choice.select_option("broken")
        assert say(page, "And you?") == f"the model broken failed to load: {MARKUP}"
        states = page.locator("#models td:nth-child(2)")
        expect(states).to_have_text(["loaded", "unloaded", "failed", "unloaded"])
        expect(choice).to_have_value("broken")
    assert page.locator("html").evaluate("html => html.scrollWidth") == width
    assert not page.locator("img").count()


def test_each_key_sees_its_own_misses(page, engine):
    with serving(engine, KeyAuth(Keyring(["ada", "bo"]))) as server:
        for time in ("10:15:00", "10:16:30"):
            system = f"It is {time}. " + " ".join(f"Rule {number}." for number in range(40))
            messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hi"}]
            url, key = f"{server.url}/v1/chat/completions", {"x-api-key": "ada"}
            httpx.post(url, json={"messages": messages}, headers=key, trust_env=False)
        page.goto(server.url)
        log_in(page, "guess")
        expect(page.get_by_role("status")).to_have_text("the API key is not valid")
        expect(page.locator("main")).to_be_hidden()

        log_in(page, "ada")
        expect(page.locator("#misses")).to_contain_text("a date or time differsmessages[0].content")
        page.reload()
        assert "cached" in say(page, "A secret")
        expect(page.locator("#requests tr")).to_have_count(4)

        page.get_by_role("button", name="Forget the key").click()
        log_in(page, "bo")
        expect(page.locator("#requests")).to_have_text("None yet.")
        expect(page.locator("#misses")).to_contain_text("No request has lost")
        expect(page.locator("#turns")).to_be_empty()


@pytest.mark.parametrize("width", [360, 1280])
def test_a_fleet_fits_the_window(page, width):
    service = ScriptedService()
    service.info = replace(service.info, summary=MARKUP + "x" * 300)
    service.refuse = lambda request: OverloadedError(MARKUP)
    service.stats = lambda: ServiceStats(
        waiting=1234,
        tiers=(TierStats(name="s3", stored_bytes=3 << 40, faults={"damaged": 2}),),
        drafts=(DraftStats(source="lookup", drafted=90, verified=80, accepted=60),),
        workers=(
            WorkerStats(name=MARKUP, role="prefill", state="ready", running=3),
            WorkerStats(name="decode-0", role="decode", state="lost"),
        ),
    )
    page.set_viewport_size({"width": width, "height": 800})
    with serving(service) as server:
        page.goto(server.url)
        assert say(page, "x" * 300) == MARKUP
    assert page.locator("#waiting b").inner_text() == "1,234"
    assert page.locator("#drafts b").inner_text() == "75.0%"
    assert page.locator("#tiers td").all_inner_texts() == [
        "s3",
        "0.0%",
        "3 TiB",
        "0 B",
        "damaged 2",
    ]
    assert page.locator("#workers td:first-child").all_inner_texts() == [MARKUP, "decode-0"]
    assert page.locator("#workers td:nth-child(3)").all_inner_texts() == ["ready", "lost"]
    assert page.locator("html").evaluate("html => html.scrollWidth") == width
    assert not page.locator("img").count()
