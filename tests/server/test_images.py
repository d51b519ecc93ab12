"""Images through the official SDKs, on each API."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from rorqual.frontend.images import ImageLoader
from rorqual.images.fetching import Hosts
from tests.pictures import drawn, image_part, parts, picture_host, saved, vision_processor
from tests.scripted import ScriptedService
from tests.server.sdks import APIS, Chat, Messages, Responses, assistant, result, user
from tests.waiting import eventually

pytestmark = pytest.mark.slow

ONE, OTHER = drawn(), drawn(40, 200, seed=1)
CALL = assistant("", ("c1", "screenshot", "{}"))
HISTORY = user(parts("Is this", ONE, "shown?")), CALL, result("c1", parts("Here:", OTHER))


@pytest.fixture
def host():
    with picture_host() as running:
        yield running


@pytest.fixture
def service(host):
    scripted = ScriptedService("A whale.", processor=vision_processor(), max_context=8192)
    pipeline = replace(scripted.pipeline(), image_loader=ImageLoader(Hosts([host.host])))
    scripted.pipeline = lambda: pipeline
    return scripted


@pytest.fixture
def streamed():
    return False


def files(service):
    return [image.file for image in service.requests[-1].images]


def test_every_api_makes_the_same_request_and_counts_it(server, service, http):
    for kind in APIS:
        with kind(server.url) as api:
            answer = api.ask(*HISTORY)
            route = {Chat: "/tokenize", Responses: "/input_tokens", Messages: "/count_tokens"}[kind]
            counted = http.post(
                route if kind is Chat else kind.path + route, json=api.json(*HISTORY)
            )
        count = counted.json()["count" if kind is Chat else "input_tokens"]
        assert answer.prompt_tokens == count == len(service.requests[-1].prompt)
    first, *others = service.requests
    assert all((each.prompt, each.images) == (first.prompt, first.images) for each in others)
    assert files(service) == [saved(ONE), saved(OTHER)]
    assert [len(image.positions) for image in first.images] == [13 * 64, 5 * 64]
    assert "<tool_response>\nHere:<fake_token_around_image>" in service.prompt_text()


@pytest.mark.parametrize("kind", [Chat, Responses])
def test_low_detail_takes_one_tile(kind, server, service):
    with kind(server.url) as api:
        api.ask(user(parts(image_part(ONE, detail="low"), image_part(ONE, detail="high"))))
    low, high = service.requests[-1].images
    assert (len(low.positions), len(high.positions)) == (64, 13 * 64)
    assert low.digest != high.digest


def test_a_document_may_hold_images(messages, service):
    body = messages.body(user(parts("Page 1", ONE)))
    [turn] = body["messages"]
    source = {"type": "content", "content": turn["content"]}
    turn["content"] = [{"type": "document", "title": "Report", "source": source}]
    messages.send(body)
    assert files(service) == [saved(ONE)]
    assert "Report\nPage 1<fake_token_around_image>" in service.prompt_text()


def test_a_stored_response_keeps_its_images(responses, service, host):
    host.pages["/a.png"] = saved(ONE)
    history = user(parts(image_part(f"{host.url}/a.png", detail="low"))), *HISTORY[1:]
    first = responses.ask(*history)
    del host.pages["/a.png"]  # As a signed URL expires.
    responses.ask(user("And?"), extra={"previous_response_id": first.raw.id})
    before, after = service.requests
    assert after.images == before.images
    assert after.prompt[: len(before.prompt)] == before.prompt
    assert len(host.seen) == 1


def test_a_url_is_fetched_only_from_an_allowed_host(api, service, host):
    for pixels in (ONE, OTHER):  # What it holds may change.
        host.pages["/a.png"] = saved(pixels)
        api.ask(user(parts(image_part(f"{host.url}/a.png"))))
        assert files(service) == [saved(pixels)]
    with picture_host() as other, pytest.raises(api.sdk.BadRequestError, match="--image-host"):
        api.ask(user(parts(image_part(f"{other.url}/a.png"))))
    assert not other.seen


def test_slow_downloads_hold_up_no_other_request(chat_api, host):
    release = threading.Event()
    host.pages["/slow"] = lambda handler: release.wait(60)
    slow = user(parts(image_part(f"{host.url}/slow")))
    with ThreadPoolExecutor(16) as pool:
        waiting = [pool.submit(chat_api.ask, slow) for _ in range(16)]
        try:
            eventually(lambda: len(host.seen) == 16)
            assert chat_api.ask(user("Hello")).text == "A whale."
            assert not any(each.done() for each in waiting)
        finally:
            release.set()


BAD = [
    (saved(ONE)[:200], "the image is damaged"),
    (b"%PDF-1.7", "not PNG, JPEG, GIF or WebP"),
    (saved(drawn(70_000, 1)), "too large at 70000x1"),
    ("data:image/png;base64,@@@@", "not valid base64"),
    ("cat.png", "must be data:, or http"),
    ("", "no data or URL"),
]


def test_a_bad_image_that_cannot_be_taken_back_gets_a_placeholder(api, service):
    for source, _ in BAD:
        bad, later = parts("Look:", image_part(source)), [assistant("No."), user(parts(ONE))]
        for history in ([user(bad)], [user("Hi"), CALL, result("c1", bad)]):
            api.ask(*history, *later)
            assert "Look:\n[Unsupported Image]" in service.prompt_text()
            assert len(service.requests[-1].images) == 1
    api.ask(user("Hi"), assistant(parts(ONE)), user("And?"))
    assert "[Unsupported Content]" in service.prompt_text()


def test_the_oldest_of_too_many_images_make_way(chat_api, service, monkeypatch):
    monkeypatch.setattr("rorqual.frontend.images.MAX_IMAGES", 2)
    chat_api.ask(user(parts(ONE, ONE)), assistant("Two."), user(parts(ONE)))
    assert service.prompt_text().count("[Unsupported Image]") == 2
    assert len(service.requests[-1].images) == 1


def test_a_bad_image_gets_a_400_that_says_where_and_why(api, service):
    for source, complaint in BAD:
        with pytest.raises(api.sdk.BadRequestError, match=rf"t\[1\]: .*{complaint}"):
            api.ask(user(parts("Look:", image_part(source))))
    assert not service.requests


def test_a_stored_response_counts_a_file_as_often_as_it_is_named(responses, host, monkeypatch):
    host.pages["/a.png"] = saved(ONE)
    monkeypatch.setattr("rorqual.images.fetching.MAX_TOTAL_BYTES", 2 * len(saved(ONE)))
    with pytest.raises(responses.sdk.BadRequestError, match="the images fetched come to over"):
        responses.ask(user(parts(*[image_part(f"{host.url}/a.png", detail="low")] * 3)))
