"""Recurrent state hits where agents come back, in memory and after a restart, and stays small.

The fake back end checks every state against the tokens before it, and has real pages' length.
"""

import random
from contextlib import contextmanager
from dataclasses import replace

import pytest

from rorqual.backends.step import PartInfo, StepOutput
from rorqual.core.events import Token
from rorqual.core.options import StoreOptions
from rorqual.core.request import Sampling
from rorqual.engine.cache.snapshot_points import snapshot_interval
from rorqual.store.store import Store
from tests.driving import Driver, random_tokens, request_for
from tests.engine.fake_backend import Done, FakeBackend

MOST_REPEATED = 64
STATE_PAGES = 75  # Qwen3.5-27B's state is as large as the KV of 2,400 tokens.
PAGE_BYTES = 1024


class Hybrid(FakeBackend):
    """Its KV holds nothing, so long contexts are quick. Its states are hashes, which it checks."""

    def __init__(self, states=24):
        super().__init__(1, 32, 512, 16, states=states)
        self.limits = replace(self.limits, pages=8000)
        self.parts = {
            "kv": PartInfo("hybrid", PAGE_BYTES),
            "recurrent": PartInfo("hybrid state", STATE_PAGES * PAGE_BYTES),
        }

    def launch(self, step):
        for source, target in step.recurrent_copies:
            self.states[target] = self.states[source]
        rows = []
        for chunk in step.chunks:
            block, stands = chunk.recurrent_block, chunk.start - chunk.pending
            hashes = [self.states[block] if stands else 0]
            hashes += (self.logs[block] or [])[: chunk.pending]
            for token in chunk.tokens:
                token = self.previous[~token].id if token < 0 else token
                hashes.append(hash((hashes[-1], token)))
            for position, snapshot in chunk.snapshots.items():
                self.states[snapshot] = hashes[position - stands]
            self.states[block], *self.logs[block] = hashes[len(hashes) - 1 - chunk.tentative :]
            rows += hashes[-len(chunk.tokens) :]
        self.previous = [Token(draw(rows[r.row], r.sampling)) for r in step.logits_requests]
        return Done(StepOutput(self.previous, 1 + 0.1 * len(rows)))

    def export_pages(self, pages, part="kv"):
        size = self.parts[part].page_bytes
        values = (self.states[page] if part == "recurrent" else 0 for page in pages)
        return [b"".join(value.to_bytes(size, signed=True) for value in values)]

    def import_pages(self, pages, sections, part="kv"):
        if part == "recurrent":
            [block], [data] = pages, sections
            self.states[block] = int.from_bytes(data, signed=True)


def draw(state, sampling):
    return hash((state, sampling.seed, sampling.choice)) % 300


def true_reply(request):
    state, reply = 0, []
    for token in request.prompt:
        state = hash((state, token))
    for _ in range(request.max_tokens):
        reply.append(draw(state, request.sampling))
        state = hash((state, reply[-1]))
    return reply


class Server:
    """Serves each request from memory, or after a restart over the same store."""

    def __init__(self, folder, restarts):
        self.options, self.restarts = StoreOptions(locations=(str(folder),)), restarts
        self.store = Store.open(self.options) if restarts is None else None
        self.driver = Driver(Hybrid(), store=self.store)
        self.seen = []

    @contextmanager
    def running(self):
        if not self.restarts:
            yield self.driver
            return
        store = Store.open(self.options)
        yield Driver(Hybrid(), store=store)
        store.close()

    def ask(self, prompt, max_tokens=70, choices=1, **fields):
        """Give the first choice's reply, and set `repeated` to the most that a choice repeated."""
        samplings = (Sampling(seed=1, choice=choice) for choice in range(choices))
        requests = [request_for(prompt, max_tokens, each, **fields) for each in samplings]
        with self.running() as driver:
            replies = driver.run(*requests)
        self.repeated = 0
        for reply in sorted(replies, key=lambda each: each.cached):
            assert reply.ids == true_reply(reply.sequence.request)
            known = max((shared(prompt, earlier) for earlier in self.seen), default=0)
            self.repeated = max(self.repeated, known - reply.cached)
            self.seen = [*self.seen[-8:], [*prompt, *reply.ids[:-1]]]
        return replies[0].ids


def shared(a, b):
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))


@pytest.fixture(params=[False, True], ids=["in memory", "after a restart"])
def server(request, tmp_path):
    return Server(tmp_path, request.param)


# Lengths that put the ends of prompts and replies on both sides of the end of a page.
OFFSETS = pytest.mark.parametrize("offset", [0, 1, 15, 17])


@OFFSETS
@pytest.mark.parametrize("cut", [0, 9], ids=["whole", "cut at a stop string"])
def test_a_follow_up_repeats_little(server, offset, cut):
    prompt = random_tokens(600 + offset)
    for turn, length in enumerate([150 + offset, 5, 33, 200, 1]):
        reply = server.ask(prompt, length)
        assert server.repeated <= MOST_REPEATED
        prompt += reply[: max(length - cut, 0)] + random_tokens(3 + 40 * turn, turn + 1)


@OFFSETS
def test_a_prompt_without_the_last_reasoning_repeats_little(server, offset):
    think, prompt = [301, 302], random_tokens(608 + offset)
    for turn in range(4):
        reply = server.ask([*prompt, *think], 150)
        assert server.repeated <= MOST_REPEATED
        prompt += reply[100:] + random_tokens(90, turn + 1)


@pytest.mark.slow
@OFFSETS
def test_reasoning_that_is_dropped_from_many_tool_calls_at_once_repeats_little(server, offset):
    history = random_tokens(608 + offset)
    for turn in range(3):
        prompt, kept = history.copy(), []
        for call in range(5):
            prompt += [301, 302]
            reply = server.ask(prompt, 150, stable_prefix=len(history))
            assert server.repeated <= MOST_REPEATED
            result = random_tokens(120, 10 * turn + call + 50)
            prompt, kept = prompt + reply + result, kept + reply[100:] + result
        history += kept + random_tokens(30, turn + 1)


@pytest.mark.slow
@OFFSETS
@pytest.mark.parametrize("hinted", [False, True])
def test_conversations_with_one_system_prompt_share_it(server, offset, hinted):
    system, hint = random_tokens(1500 + offset), {"shared_prefix": 1500 + offset} if hinted else {}
    for number, length in enumerate([900, 300, 2, 2000, 40, 300]):
        prompt = system + random_tokens(length, number + 1)
        for turn in range(4):  # So that thinning has its chance to drop too much.
            reply = server.ask(prompt, **hint)
            assert server.repeated <= MOST_REPEATED or (number, turn, hinted) == (1, 0, False)
            prompt += reply + random_tokens(100, 7)


def test_an_early_edit_repeats_at_most_one_interval(server):
    prompt, interval = [], snapshot_interval(STATE_PAGES * PAGE_BYTES, PAGE_BYTES, 32)
    for turn in range(6):
        prompt += random_tokens(2500, turn)
        prompt += server.ask(prompt)
    for place in (2 * interval + 3000, interval + 10):
        server.ask([*prompt[:place], 303, *prompt[place : place + 200]])
        assert server.repeated <= place % interval


@OFFSETS
@pytest.mark.parametrize("length", [96, 3008])
def test_a_retry_and_further_choices_repeat_little(server, length, offset):
    prompt = random_tokens(length + offset)
    for choices in (4, 1, 3):
        server.ask(prompt, choices=choices)
        assert server.repeated <= MOST_REPEATED


def test_the_last_message_can_be_edited_cheaply(server):
    prompt = random_tokens(500)
    for turn in range(5):
        prompt += random_tokens(200, turn + 1)
        prompt += server.ask(prompt, 100)
        for edit in range(3):
            server.ask(prompt + random_tokens(200, 100 * turn + edit + 50), 100)
            assert server.repeated <= MOST_REPEATED


def test_a_long_prompt_that_was_given_up_resumes_near_where_it_stopped():
    driver, prompt = Driver(Hybrid()), random_tokens(4000)
    reply = driver.add(request_for(prompt))
    driver.step(5)
    driver.scheduler.cancel(reply.sequence)
    done = driver.computed
    assert 2000 < done < 4000
    assert driver.run(request_for(prompt))[0].cached >= done - 256 - 32


@pytest.mark.slow
@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_a_long_conversation_stores_at_most_twice_its_kv(tmp_path, drops_reasoning):
    server, prompt, rng = Server(tmp_path, None), [], random.Random(0)
    for turn in range(100):
        prompt += random_tokens(rng.randint(750, 1150), turn)
        reply = server.ask([*prompt, 301, 302] if drops_reasoning else prompt, 100)
        assert server.repeated <= MOST_REPEATED
        prompt += reply[50:] if drops_reasoning else reply
    server.store.close()
    stored = sum(path.stat().st_size for path in tmp_path.glob("records/*/*/*"))
    assert len(prompt) > 99_000
    assert 1.5 < stored / (len(prompt) / 32 * PAGE_BYTES) <= 2
    follow_up = Server(tmp_path, True)
    follow_up.seen = server.seen
    follow_up.ask([*prompt, 5])
    assert follow_up.repeated <= MOST_REPEATED


def test_old_turns_leave_room_in_memory_for_other_conversations():
    driver, quiet = Driver(Hybrid(states=12)), random_tokens(500, 99)
    quiet += driver.run(request_for(quiet, 100))[0].ids
    busy = []
    for turn in range(12):
        busy += random_tokens(150, turn)
        busy += driver.run(request_for(busy, 100))[0].ids
    assert driver.run(request_for([*quiet, 5]))[0].cached > len(quiet) - MOST_REPEATED
