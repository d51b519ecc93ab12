"""What runs on the GPU beside plain text: drafters, images, the store, and a shortage of memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rorqual import LLM
from rorqual.core.request import Sampling
from tests.backends.torch.opening import distances, on_cpu
from tests.checkpoints import write_tiny
from tests.drafters import train_tiny
from tests.driving import Driver, alone, drafting, random_tokens, request_for, verify_up_to
from tests.gpu.opening import on_gpu
from tests.models.v41.tiny import TINY_VISION, write_v41
from tests.pictures import drawn, parts
from tests.store.serving import Host

REQUEST = request_for(random_tokens(150), 30, Sampling(temperature=0))


@pytest.fixture(scope="module")
def v41(tmp_path_factory):
    """With Engram, a drafter and an image encoder."""
    return write_v41(tmp_path_factory.mktemp("v41"), floats=True, vision=TINY_VISION)


def test_a_trained_drafter_is_often_right_and_changes_no_bit(tiny_dense, tmp_path):
    request = replace(REQUEST, max_tokens=100)
    with on_gpu(tiny_dense, draft=train_tiny(tiny_dense, tmp_path)) as backend:
        driver = Driver(backend, speculation=drafting(verify_up_to(4)))
        assert driver.run(request)[0].tokens == alone(backend, request).tokens
    assert driver.drafts("drafter").accepted > 3


def test_v41_agrees_with_the_cpu_and_keeps_its_bits_under_its_drafter(v41):
    scoring = replace(REQUEST, max_tokens=0, score_prompt=True)
    with on_gpu(v41, draft=None, replay="off") as backend:
        ours, theirs = (
            alone(each, scoring).scores for each in (backend, on_cpu(v41, replay="off"))
        )
        driver = Driver(backend, step_tokens=45, speculation=drafting(verify_up_to(4)))
        *_, reply = driver.run(request_for(random_tokens(70, 1), 40), REQUEST)
        assert reply.tokens == alone(backend, REQUEST).tokens
    assert driver.drafts("drafter").verified
    assert np.median(distances(ours, theirs)) < np.median(distances(ours[1:], theirs[:-1])) / 5


@pytest.mark.parametrize("name", ["tiny_vlm", "v41"])
def test_images_give_the_logprobs_of_the_cpu_back_end(name, request):
    def logprobs(backend):
        options = {"weights": "stored", "store": "none", "memory": "16M", "threads": 1}
        with LLM(request.getfixturevalue(name), backend=backend, **options) as llm:
            chats = (
                [{"role": "user", "content": parts("a", drawn(seed=s), "?")}] for s in range(4)
            )
            replies = [llm.chat(each, max_tokens=1, temperature=0, logprobs=5) for each in chats]
        return np.array([list(dict(each.top_logprobs[0]).values()) for each in replies])

    ours, theirs = logprobs("torch"), logprobs("cpu")
    assert np.abs(ours - theirs).mean() < np.abs(ours - np.roll(theirs, 1, 0)).mean() / 3


@pytest.mark.parametrize("kv", ["f16", "q8"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3", "qwen3_5_text"])
def test_a_restart_loads_the_same_bits_from_the_store(family, kv, tmp_path):
    folder = write_tiny(tmp_path / "model", family)
    replies = []
    for _ in range(2):
        with on_gpu(folder, kv=kv) as backend, Host(backend, None, tmp_path / "kv").start() as run:
            replies += run.driver.run(REQUEST)
    assert replies[1].cached > 100
    assert replies[1].tokens == replies[0].tokens


def test_a_step_that_finds_no_memory_is_repeated_in_pieces(tmp_path, caplog):
    """A selecting model's large steps are in no graph, so they must allocate."""
    folder = write_tiny(
        tmp_path, "qwen4_exp_text", intermediate_size=8192, moe_intermediate_size=8192
    )
    request = request_for(random_tokens(1000), 4)
    with on_gpu(folder, memory=1 << 26) as backend:
        expected = alone(backend, request)
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + (16 << 20)
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        try:
            assert alone(backend, request).tokens == expected.tokens
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert "short of memory" in caplog.text
