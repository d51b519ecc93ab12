"""A reply to an image has the same bits however it is served, and every API can ask for one."""

import json
import shutil
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import pytest

from rorqual.core.errors import RequestError, StartupError
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.frontend.conversation import IMAGE as IMAGE_MARK
from rorqual.frontend.templates.images import ImageFormat
from rorqual.frontend.templates.template import ChatTemplate
from rorqual.loading import open_pipeline, open_processor
from tests.distributed.fleets import opener
from tests.driving import Adversary, Driver, drafting, random_tokens, request_for, verify_up_to
from tests.models.multimodal.tiny import CASES, IMAGE, image_of, opened, write_case
from tests.pictures import drawn, image_part, parts
from tests.scripted import serving
from tests.server.sdks import APIS, Chat, assistant, result, user
from tests.store.serving import Host

pytestmark = pytest.mark.slow

WIDE, TALL = drawn(150, 64), drawn(21, 40, seed=1)
PIECES = random_tokens(225), WIDE, random_tokens(9, 1), TALL, random_tokens(85, 2)
SERVED = ["qwen3_5_moe", "gemma4 small", "gemma4 large"]


@pytest.fixture(scope="module", params=SERVED)
def folder(request, written):
    return written(request.param)


@pytest.fixture(scope="module")
def ours(folder):
    with opened(folder, weights="q8") as ours:
        yield ours


@pytest.fixture(scope="module")
def asked(ours):
    return ours.request(*PIECES, max_tokens=40)


@pytest.fixture(scope="module")
def cold(ours, asked):
    return ours.serve(asked)


def chunks_of(driver):
    return [chunk for step in driver.steps for chunk in step.chunks]


@pytest.mark.parametrize(("step_seconds", "step_tokens"), [(1e9, 83), (0, 512)])
def test_chunks_crowds_and_threads_change_no_bit(folder, asked, cold, step_seconds, step_tokens):
    with opened(folder, weights="q8", threads=3) as other:
        driver = Driver(other.backend, step_seconds, step_tokens=step_tokens, step_logits=8)
        for i in range(1, 4):
            driver.add(request_for(random_tokens(9 * i, i), 50))
        neighbour = other.request([3], TALL, [4], max_tokens=50)
        driver.add(neighbour, other.embeddings(neighbour))
        assert other.serve(asked, driver).tokens == cold.tokens
    assert max(len(step.chunks) for step in driver.steps) > 3
    # Only an image that looks ahead is kept from being cut.
    pieces = sum(bool(chunk.embeddings) for chunk in chunks_of(driver))
    assert pieces == 3 if other.encoder.span else pieces >= 3


def test_hits_change_no_bit(ours, asked, cold):
    driver, last = Driver(ours.backend), asked.images[1].positions
    ours.serve(ours.request(*PIECES[:4], random_tokens(90, 5)), driver)  # With other text after it.
    ours.serve(ours.request(*PIECES[:2], random_tokens(20, 6), WIDE), driver)
    branch, again = (ours.serve(asked, driver) for _ in range(2))
    resumed = ours.serve(replace(asked, output=cold.ids[:35]), driver)
    assert branch.tokens == again.tokens == cold.tokens
    assert resumed.tokens == cold.tokens[35:]
    assert min(again.cached, resumed.cached) > last[-1]
    # An image that differs, though its size does not, is no hit.
    other = ours.request(*PIECES[:3], drawn(21, 40, seed=2), PIECES[4])
    assert (reply := ours.serve(other, driver)).tokens == ours.serve(other).tokens
    assert reply.cached <= last[0]


def test_preemption_changes_no_bit(ours, asked, cold):
    driver = Driver(ours.backend, pages=-(-len(asked.prompt) // 32) + 2)
    driver.add(request_for(random_tokens(29, seed=1), 90))
    assert ours.serve(asked, driver).tokens == cold.tokens
    assert driver.scheduler.preemptions > 0


def test_drafts_change_no_bit(ours, asked, cold):
    driver = Driver(Adversary(ours.backend, cold), speculation=drafting(verify_up_to(6)))
    assert ours.serve(asked, driver).tokens == cold.tokens
    assert driver.drafts("drafter").verified > driver.drafts("drafter").accepted > 10


def test_a_hit_that_ends_within_an_image_after_a_restart_changes_no_bit(ours, tmp_path):
    request = ours.request(random_tokens(150), WIDE, [5, 6], max_tokens=3)
    replies = []
    for _ in range(2):
        with Host(ours.backend, None, tmp_path).start() as run:
            replies.append(ours.serve(request, run.driver))
    assert replies[0].tokens == replies[1].tokens
    assert replies[1].cached in request.images[0].positions[1:]


def pipeline_of(folder):
    options, nowhere = EngineOptions(memory=2**24, threads=2), StoreOptions(locations=())
    return open_pipeline(str(folder), options, None, nowhere)


@pytest.mark.parametrize("case", ["qwen3_5", "gemma4 large"])
def test_every_sdk_sends_a_screenshot(written, case):
    call = assistant("", ("c1", "screenshot", "{}"))
    history = user(parts("Is this", WIDE, "shown?")), call, result("c1", parts("Here:", TALL))
    options, answers = {"max_tokens": 6, "extra": {"temperature": 0}}, []
    with pipeline_of(written(case)) as pipeline:
        with serving(SimpleNamespace(pipeline=lambda: pipeline)) as server:
            for kind in APIS:
                with kind(server.url) as api:
                    answers.append(api.ask(*history, **options))
        stats, layout = pipeline.service.stats(), pipeline.processor.chat.image_layout
    assert len({(each.text, each.prompt_tokens) for each in answers}) == 1
    rows = sum(layout.spell(image_of(each)).count(layout.token) for each in (WIDE, TALL))
    assert answers[1].prompt_tokens > answers[1].cached_tokens > rows
    assert (stats.encoded_images, stats.reused_images) == (2, 4)


def test_low_detail_takes_fewer_tokens(written, tmp_path):
    file = shutil.copytree(written("gemma4 large"), tmp_path / "model") / "processor_config.json"
    file.write_text(json.dumps({"image_processor": {"patch_size": 2, "max_soft_tokens": 140}}))
    questions = [user([image_part(drawn(70, 50), detail=each)]) for each in ("low", "high")]
    with (
        pipeline_of(file.parent) as pipeline,
        serving(SimpleNamespace(pipeline=lambda: pipeline)) as server,
        Chat(server.url) as api,
    ):
        low, high = (api.ask(each, max_tokens=1).prompt_tokens for each in questions)
    assert high - low == 14 * 10 - 9 * 7


def test_a_result_shows_its_image_though_the_template_would_drop_it(written):
    chat = open_processor(str(written("gemma4 large"))).chat
    source = chat.template.source.replace(
        "else '<|image|>'", "else '<|image|>' * (m.role != 'tool')"
    )
    images = ImageFormat(chat.image_layout, ChatTemplate(source, {}), chat.tokenizer)
    digest, image = "0" * 64, image_of(WIDE)
    messages = [{"role": "tool", "content": f"Here:{IMAGE_MARK}{digest}"}]
    text, _ = images.render({"messages": messages}, datetime.now, {digest: image})
    assert f"Here:{chat.image_layout.spell(image)}" in text


def test_an_image_that_no_step_can_hold_is_refused_at_the_start(tmp_path, monkeypatch):
    text, tower, processor = CASES["gemma4 large"]
    larger = text, tower | {"position_embedding_size": 1680}, processor | {"max_soft_tokens": 560}
    monkeypatch.setitem(CASES, "gemma4 large", larger)
    with pytest.raises(StartupError, match="max_soft_tokens is 560"):
        opener(write_case(tmp_path, "gemma4 large"))()


def test_requests_that_would_cut_an_image_are_refused(written):
    with opened(written("gemma4 large")) as ours:
        ours.encoder.check(request := ours.request([5], WIDE, [IMAGE]))
        [image] = request.images
        scattered = replace(image, positions=[*image.positions[:-1], len(request.prompt) - 1])
        with pytest.raises(RequestError, match="consecutive"):
            ours.encoder.check(replace(request, images=[scattered]))
        with pytest.raises(RequestError, match="cannot score"):
            ours.encoder.check(replace(request, score_prompt=True))
