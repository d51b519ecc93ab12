"""The encoder's stage: what it computes, what it finds again, and what waits for it."""

import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest

from benchmarks.vision import Answer, Question
from rorqual import LLM, EngineError, RequestError
from rorqual.core.errors import ErasedError, OverloadedError
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.frontend.settings import Settings
from rorqual.loading import open_pipeline
from rorqual.models.smolvlm.tower import LoadedTower
from rorqual.server.chat_completions.request import ChatHistory
from rorqual.server.parsing import convert
from tests.pictures import drawn, image_part, parts, picture_host, saved, vision_processor
from tests.scripted import serving
from tests.server.sdks import APIS, user
from tests.waiting import eventually

pytestmark = pytest.mark.slow  # They need SmolVLM's tokenizer.

ONE, OTHER, THIRD = (drawn(seed=seed) for seed in range(3))
EXACT = {"max_tokens": 4, "seed": 1, "logprobs": 5, "ignore_eos": True}


class Watched:
    """The files that reach the tower, which waits while `open` is clear."""

    def __init__(self, monkeypatch):
        self.files, self.open, self.failure = [], threading.Event(), None
        self.open.set()
        encode = LoadedTower.encode

        def watched(tower, image):
            self.files.append(image.file)
            assert self.open.wait(60)
            if self.failure:
                raise self.failure
            return encode(tower, image)

        monkeypatch.setattr(LoadedTower, "encode", watched)


@pytest.fixture
def tower(monkeypatch):
    watched = Watched(monkeypatch)
    yield watched
    watched.open.set()


def opened(model, *store, **options):
    options = EngineOptions(memory=2**22, **options)
    return open_pipeline(str(model), options, None, StoreOptions(locations=tuple(map(str, store))))


@pytest.fixture(scope="module")
def shared_pipeline(tiny_vlm):
    with opened(tiny_vlm, max_queue=3) as pipeline:
        yield pipeline


@pytest.fixture
def pipeline(shared_pipeline, request):
    """With a cache of its own."""
    return shared_pipeline.for_tenant(request.node.name)


def request_for(pipeline, *pieces, id_="id"):
    chat = convert({"messages": [user(parts(*pieces))]}, ChatHistory).conversation()
    return pipeline.prepare(id_, [chat], Settings.of(**EXACT)).replies[0].request


async def events_of(pipeline, request):
    return [event async for event in pipeline.service.generate(request)]


def bits(completion):
    return completion.token_ids, completion.top_logprobs


def test_an_image_is_encoded_once_and_gives_the_same_bits_however_served(tiny_vlm, tmp_path, tower):
    first, second = [user(parts(ONE, "What is it?"))], [user(parts(ONE, "Which colour?"))]
    moved = [user(parts("Now with other words before it.", ONE))]
    with LLM(tiny_vlm, store="none", memory="4M", threads=1) as llm:
        cold = [
            llm.chat(each, cache_salt=str(n), **EXACT) for n, each in enumerate((second, moved))
        ]
    assert [each.cached_tokens for each in cold] == [0, 0]

    tower.files.clear()
    for questions in ([first, second, moved], [second, moved]):  # The latter after a restart.
        with LLM(tiny_vlm, store=tmp_path, memory="4M") as llm:
            *_, again, elsewhere = (llm.chat(each, **EXACT) for each in questions)
        assert tower.files == [saved(ONE)]
        assert [bits(again), bits(elsewhere)] == list(map(bits, cold))
    assert again.prompt_tokens > 7 * 16


def test_drafts_penalties_and_preemption_change_no_bit_of_replies_to_images(tiny_vlm):
    chats = [[user(parts("a b c", image, "a b c", ONE, "a b c"))] for image in (ONE, OTHER, THIRD)]
    # So few tokens are allowed that the reply repeats its prompt, which makes drafts.
    bias = dict.fromkeys(vision_processor().tokenizer.encode("a b c"), 100)
    settings = EXACT | {"max_tokens": 250, "repetition_penalty": 1.1, "logit_bias": bias}
    with LLM(tiny_vlm, store="none", memory="4M", draft="off") as llm:
        alone = [llm.chat(chat, cache_salt=str(n), **settings) for n, chat in enumerate(chats)]
    with LLM(tiny_vlm, store="none", memory="200K") as llm:
        llm.chat([user(parts(ONE, OTHER, THIRD))], max_tokens=0)  # So that all start at once.
        together = llm.chat(chats, **settings)
        stats = llm._pipeline.service.stats()
    assert list(map(bits, together)) == list(map(bits, alone))
    assert stats.preemptions
    assert sum(source.verified for source in stats.drafts)


def test_a_hit_ends_where_another_image_begins(pipeline, tower):
    def served(pipeline, *pieces):
        request = request_for(pipeline, *pieces)
        events = asyncio.run(events_of(pipeline, request))
        return request, events[-6].cached_tokens, events[-5:]

    one, _, first = served(pipeline, ONE, OTHER, "Compare.")
    same, hit, again = served(pipeline, ONE, OTHER, "Compare.")
    assert (hit, again) == (len(same.prompt) - 1, first)
    other, hit, changed = served(pipeline, ONE, THIRD, "Compare.")
    assert other.prompt == one.prompt
    assert hit == other.images[1].positions[0]
    assert changed != first
    assert tower.files == list(map(saved, (ONE, OTHER, THIRD)))

    _, hit, alone = served(pipeline.for_tenant("another"), ONE, THIRD, "Compare.")
    assert (hit, alone) == (0, changed)
    assert len(tower.files) == 5


def test_rows_of_other_numerics_are_not_reused(tiny_vlm, tmp_path, tower):
    (other := tmp_path / "other").mkdir()
    shutil.copytree(tiny_vlm, other, dirs_exist_ok=True)
    settings = other / "processor_config.json"
    settings.write_text(settings.read_text().replace("0.25", "0.5"))
    ids = set()
    for model in (tiny_vlm, other):
        with opened(model, tmp_path / "store") as pipeline:
            Answer.of(pipeline, Question(saved(ONE)), 1)
            ids.add(pipeline.service.info.numerics_id)
    assert len(ids) == len(tower.files) == 2


def test_while_an_image_is_encoded(pipeline, tower):
    """Its twin is not encoded too, one that is given up is dropped, and all else goes on."""

    async def run():
        await events_of(pipeline, request_for(pipeline, OTHER))
        tower.open.clear()
        requests = [request_for(pipeline, ONE, text, id_=text) for text in "ab"]
        twins = asyncio.gather(*(events_of(pipeline, each) for each in requests))
        await asyncio.to_thread(eventually, lambda: len(tower.files) == 2)
        for pieces in (["Only text."], ["A known image.", OTHER]):
            await events_of(pipeline, request_for(pipeline, *pieces))

        leaving = asyncio.create_task(events_of(pipeline, request_for(pipeline, THIRD)))
        await asyncio.to_thread(eventually, lambda: pipeline.service.stats().waiting == 3)
        with pytest.raises(OverloadedError):
            await events_of(pipeline, request_for(pipeline, "One too many.", id_="late"))
        leaving.cancel()
        await asyncio.wait([leaving])
        tower.open.set()
        await twins

    asyncio.run(run())
    asyncio.run(events_of(pipeline, request_for(pipeline, drawn(seed=9))))
    assert tower.files == list(map(saved, (OTHER, ONE, drawn(seed=9))))
    assert pipeline.service.stats().waiting == 0


def test_tenants_take_turns_at_the_encoder(pipeline, tower):
    other = pipeline.for_tenant("another tenant")
    images = [drawn(seed=seed) for seed in range(10, 14)]
    requests = [request_for(pipeline, each, id_=str(i)) for i, each in enumerate(images[:3])]
    requests.append(request_for(other, images[3], id_="other"))
    tower.open.clear()
    with ThreadPoolExecutor() as threads:
        for count, request in enumerate(requests):
            threads.submit(asyncio.run, events_of(pipeline, request))
            eventually(lambda n=count: tower.files and len(pipeline.service.encoder._waiting) == n)
        tower.open.set()
    assert tower.files == [saved(images[i]) for i in (0, 3, 1, 2)]


def test_an_image_that_was_begun_is_kept_for_the_retry(pipeline, tower):
    async def run():
        tower.open.clear()
        leaving = asyncio.create_task(events_of(pipeline, request_for(pipeline, ONE)))
        await asyncio.to_thread(eventually, lambda: tower.files)
        leaving.cancel()
        await asyncio.wait([leaving])
        tower.open.set()
        await events_of(pipeline, request_for(pipeline, ONE))

    asyncio.run(run())
    assert len(tower.files) == 1


def test_an_image_that_was_begun_before_a_purge_is_not_kept(pipeline, tower):
    tower.open.clear()
    with ThreadPoolExecutor() as threads:
        first = threads.submit(asyncio.run, events_of(pipeline, request_for(pipeline, ONE)))
        eventually(lambda: tower.files)
        pipeline.service.erase(pipeline.tenant.__eq__)
        tower.open.set()
    assert isinstance(first.exception(), ErasedError)
    asyncio.run(events_of(pipeline, request_for(pipeline, ONE)))
    assert len(tower.files) == 2


def test_a_failure_ends_only_its_request(pipeline, tower):
    tower.failure = MemoryError("no room")
    with pytest.raises(EngineError, match="image encoder failed: no room"):
        Answer.of(pipeline, Question(saved(ONE)), 1)
    tower.failure = None
    assert Answer.of(pipeline, Question(saved(ONE)), 1).tokens


def test_closing_fails_the_requests_that_wait_for_the_encoder(tiny_vlm, tower):
    tower.open.clear()
    with ThreadPoolExecutor(3) as pool:
        with opened(tiny_vlm) as pipeline:
            asked = [pool.submit(Answer.of, pipeline, Question(saved(i))) for i in (ONE, OTHER)]
            eventually(lambda: tower.files and pipeline.service.stats().waiting == 2)
            closed = pool.submit(eventually, lambda: pipeline.service.encoder._closed)
            closed.add_done_callback(lambda _: tower.open.set())
        for each in asked:
            with pytest.raises(EngineError, match="closed"):
                each.result()
    assert len(tower.files) == 1


def test_a_request_whose_images_do_not_fit_is_refused(pipeline, tiny_dense):
    request = request_for(pipeline, ONE)
    [image] = request.images
    for positions in (image.positions[1:], image.positions[::-1], range(100, 212)):
        bad = replace(request, images=[replace(image, positions=positions)])
        with pytest.raises(RequestError, match="positions"):
            asyncio.run(events_of(pipeline, bad))
    with opened(tiny_dense) as text, pytest.raises(RequestError, match="reads only text"):
        asyncio.run(events_of(text, replace(request, prompt=[5] * len(request.prompt))))


def test_the_apis_share_an_image_and_the_metrics_count_it(tiny_vlm):
    with opened(tiny_vlm) as pipeline:
        service = type("Service", (), {"pipeline": lambda _: pipeline})()
        with serving(service) as server:
            for number, kind in enumerate(APIS):
                with kind(server.url, streamed=True) as api:
                    answer = api.ask(user(parts(ONE, f"Question {number}")), max_tokens=2)
                assert (answer.cached_tokens > 7 * 16) == (number > 0)
            metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text
    assert 'rorqual_images_total{outcome="encoded"} 1.0' in metrics
    assert 'rorqual_images_total{outcome="reused"} 2.0' in metrics


def test_python_takes_files_pixels_and_allowed_urls(tiny_vlm, tmp_path, tower):
    (path := tmp_path / "one.png").write_bytes(saved(ONE))
    with picture_host() as host, LLM(tiny_vlm, store="none", image_host=host.host) as llm:
        host.pages["/one"] = saved(ONE)

        def ask(part):
            return bits(llm.chat([user([part])], **EXACT))

        expected = ask(image_part(ONE))
        assert ask(image_part(f"{host.url}/one")) == expected
        for given in (path, saved(ONE), ONE):
            assert ask({"type": "image", "image": given}) == expected
        with pytest.raises(RequestError, match=r"content\[0\]: cannot read the image.*none\.png"):
            ask({"type": "image", "image": tmp_path / "none.png"})
        with pytest.raises(RequestError, match="must be data:"):  # It may be a stranger's text.
            ask({"type": "image", "image": str(path)})
