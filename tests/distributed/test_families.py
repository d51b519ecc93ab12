"""Every family keeps its bits through a handoff, a drained worker and a killed one."""

import time

import pytest

from rorqual.core.request import Sampling
from tests.checkpoints import FAMILIES, write_tiny
from tests.distributed.fleets import Fleet, opener, served_alone, until
from tests.driving import random_tokens, request_for
from tests.models.multimodal.tiny import opened, write_case
from tests.pictures import drawn

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("patient")]

REQUEST = request_for(random_tokens(333), 90, Sampling(seed=3, repetition_penalty=1.2))


def crawl(post, position):
    """From this position on the worker hardly moves, so that no reply ends before its fault."""
    backend = post.engine._loop._backend
    launch = backend.launch

    def slowly(step):
        time.sleep(0.1 if step.chunks[0].start >= position else 0)
        return launch(step)

    backend.launch = slowly


async def move_and_compare(engine, request):
    length = len(request.prompt)
    async with Fleet("prefill", "decode", engine=engine) as fleet:
        prefill, first = fleet.posts
        crawl(first, length + 20)
        reply = fleet.ask(request)
        await until(lambda: len(reply.ids) > 20)
        crawl(second := await fleet.add("decode"), length + 20)
        # The decoder has computed no more of the prompt than lies beyond a snapshot.
        assert prefill.computed == length
        assert first.computed < len(reply.ids) + 64
        first.worker.retire(0)
        await until(lambda: second.running and second.computed)
        await fleet.add("decode")
        await second.kill()
        await reply
        assert (fleet.moves["drain"], fleet.moves["failover"]) == (1, 1)
        assert fleet.moves["handoff"] >= 1
    assert reply.tokens == (await served_alone(engine(), request)).tokens


@pytest.mark.parametrize("family", [name for name in FAMILIES if "-" not in name])
async def test_a_reply_is_handed_off_drained_and_failed_over(tmp_path, family):
    await move_and_compare(opener(write_tiny(tmp_path, family)), REQUEST)


@pytest.mark.parametrize("case", ["qwen3_5", "gemma4 large"])
async def test_so_is_a_reply_to_an_image(tmp_path, case):
    with opened(write_case(tmp_path, case)) as ours:
        request = ours.request(random_tokens(225), drawn(150, 64), [5, 6], max_tokens=90)
    await move_and_compare(opener(tmp_path), request)
