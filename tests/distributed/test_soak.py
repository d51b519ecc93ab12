"""Clients talk without a pause while every part of a fleet fails in turn.

SOAK_REQUESTS and SOAK_MODEL make it longer, and give it a real model that sees.
"""

import itertools
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.distributed.processes import events_in, rorqual, valkey
from tests.pictures import drawn, image_part, parts
from tests.seaweedfs import environment, free_ports, running_seaweedfs
from tests.server.sdks import assistant, user
from tests.waiting import eventually

pytestmark = pytest.mark.slow

REQUESTS = int(os.environ.get("SOAK_REQUESTS", "60"))
CLIENTS = 6
ROLES = {"encode": 1, "prefill": 1, "decode": 2}
WORDS = ("krill", "baleen", "fjord", "breach", "song", "calf", "north", "deep", "ice", "fluke")


def answer_of(server, body):
    """Every token, with its log-probability and two others at full precision."""
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    choices = [event["choices"][0] for event in events_in(response.content)]
    tokens = [each for choice in choices for each in choice["logprobs"]["content"]]
    assert len(tokens) == body["max_tokens"]
    return "".join(choice["delta"].get("content") or "" for choice in choices), tokens


def converse(server, seed, served, enough):
    draw, history = random.Random(seed), []
    while not enough():
        if draw.random() < 0.4 or len(history) > 4:
            history = []
        pieces = [" ".join(draw.choices(WORDS, k=draw.choice([3, 40, 90])))]
        if not history and draw.random() < 0.25:
            pieces.append(image_part(drawn(seed=draw.randrange(40)), detail="low"))
        history.append(user(parts(*pieces)))
        body = {"messages": history.copy(), "seed": draw.randrange(99), "stream": True}
        body |= {"max_tokens": draw.randrange(1, 80), "ignore_eos": True}
        body |= {"frequency_penalty": draw.choice([0, 1]), "logprobs": True, "top_logprobs": 2}
        served.append((seed, body, answer := answer_of(server, body)))
        history.append(assistant(answer[0]))


class Service:
    """It can be stopped, and started again at the same address."""

    def __init__(self, stack, running):
        self._stack, self._running = stack.enter_context(ExitStack()), running
        self.url = self.start()

    def start(self):
        return self._stack.enter_context(self._running())

    def stop(self):
        self._stack.close()


class Chaos:
    def __init__(self, fleet, served):
        self.fleet, self._served = fleet, served

    def busiest(self, role):
        return psutil.Process(max(self.fleet.workers(role), key=lambda w: w["running"])["pid"])

    def let_pass(self, requests=4):
        goal = len(self._served) + requests
        eventually(lambda: len(self._served) >= goal, 300)

    def heal(self, victims=()):
        eventually(lambda: not any(each.is_running() for each in victims), 300)
        gone = {each.pid for each in victims}
        eventually(lambda: len({w["pid"] for w in self.fleet.workers()} - gone) == 4, 300)
        self.let_pass()

    def kill(self, *roles):
        for victim in (victims := [self.busiest(role) for role in roles]):
            victim.kill()
            self.let_pass(2)
        self.heal(victims)

    def freeze(self, *roles, thawed):
        for victim in (victims := [self.busiest(role) for role in roles]):
            victim.suspend()
            eventually(lambda: victim.pid not in [w["pid"] for w in self.fleet.workers()], 15)  # noqa: B023
        victims.pop(roles.index(thawed)).resume()
        self.heal(victims)

    def drain(self, role):
        (victim := self.busiest(role)).terminate()
        self.heal([victim])

    def interrupt(self, service):
        service.stop()
        self.let_pass(8)
        service.start()
        self.let_pass()


@pytest.mark.timeout(600 + 6 * REQUESTS)
def test_nothing_is_lost_changed_or_leaked(tiny_vlm, tmp_path):
    model = [os.environ.get("SOAK_MODEL", tiny_vlm), "--memory", "128M"]
    served, calm, (valkey_port, *s3_ports) = [], threading.Event(), free_ports(9)
    log = tmp_path / "fleet.log"
    with ExitStack() as stack:
        index = Service(stack, lambda: valkey(tmp_path, valkey_port))
        store = Service(stack, lambda: running_seaweedfs(tmp_path, s3_ports))
        command = ["fleet", *model, "--store", "s3://store/soak", "--index", index.url]
        command += ["--drain", 0, *itertools.chain(*((f"--{r}", n) for r, n in ROLES.items()))]
        fleet = stack.enter_context(rorqual(log, *command, env=environment(store.url)))
        chaos, began = Chaos(fleet, served), time.monotonic()
        faults = [
            lambda: chaos.kill(*ROLES),
            lambda: chaos.freeze(*ROLES, thawed="decode"),
            lambda: chaos.drain("decode"),
            lambda: chaos.interrupt(index),
            lambda: chaos.interrupt(store),
        ]
        random.Random(REQUESTS).shuffle(faults)
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(converse, fleet, n, served, calm.is_set) for n in range(CLIENTS)]
            try:
                for number, fault in enumerate(faults, 1):
                    chaos.let_pass(max(REQUESTS * number // 6 - len(served), 4))
                    fault()
                chaos.let_pass(REQUESTS - len(served))
            finally:
                calm.set()
                for client in clients:
                    client.result()
        eventually(lambda: not any(w["kv_bytes_active"] or w["running"] for w in fleet.workers()))
        causes = ("handoff", "drain", "failover")
        moves = {cause: int(fleet.metric("rorqual_moves_total", cause=cause)) for cause in causes}
        print(f"{len(served)} requests in {time.monotonic() - began:.0f} s, with moves {moves}")
        assert moves["handoff"] > 10
        assert moves["failover"] >= 2
        assert "Traceback" not in log.read_text()

    def changed(client):
        """In the client's order, since a history is given the very tokens of its replies."""
        own = [(body, answer) for seed, body, answer in served if seed == client]
        return sum(answer_of(single, body) != answer for body, answer in own)

    alone = rorqual(tmp_path / "one.log", "serve", *model, "--store", "none")
    with alone as single, ThreadPoolExecutor(CLIENTS) as pool:
        assert list(pool.map(changed, range(CLIENTS))) == [0] * CLIENTS
