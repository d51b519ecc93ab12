"""A grammar that crashes, runs away or is slow ends or delays only its own request."""

import asyncio
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
from llguidance import LLMatcher

from rorqual.core.errors import RequestError
from rorqual.core.events import Token
from rorqual.core.request import Scope
from rorqual.core.service import ServiceInfo
from rorqual.engine import Engine
from rorqual.engine.grammar import Constraint, GrammarVocabulary
from rorqual.store.store import Store
from rorqual.structured_output import pool
from tests.checkpoints import write_tiny
from tests.driving import (
    Driver,
    alone,
    constraint_for,
    drafting,
    open_backend,
    patient_grammars,
    request_for,
    verify_up_to,
)
from tests.engine.test_grammar import END, WORDS, collect, following, matching
from tests.waiting import eventually

VOCAB_SIZE = 320
RUNAWAY = "a?b?" * 30_000
AMBIGUOUS = "start: e\ne: e e | e e e | /[a-z ]/"


@pytest.fixture
def vocabulary(tiny_dense):
    return GrammarVocabulary((tiny_dense / "tokenizer.json").read_text, END)


@pytest.fixture
def grammars(vocabulary):
    with patient_grammars(vocabulary, VOCAB_SIZE) as grammars:
        yield grammars


@pytest.fixture(scope="module")
def backend(tiny_dense):
    with open_backend(tiny_dense) as backend:
        yield backend


def fork_server(grammars):
    return psutil.Process(grammars.pool._fork_server._process.pid)


def check(grammars, request):
    asyncio.run(grammars.check(request))


def linked_definitions(count):
    links = {f"d{i}": {"properties": {"next": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(count)}
    return {"$defs": links | {f"d{count}": {}}, "$ref": "#/$defs/d0"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("grammar", "limit"),
    [
        (LLMatcher.grammar_from_json_schema(linked_definitions(5000)), "limit of 8M of stack"),
        (LLMatcher.grammar_from_regex(RUNAWAY), "limits? of (3 seconds|192M)"),
        (LLMatcher.grammar_from_regex("|".join(f"a{i}" * 20 for i in range(90_000))), "limit"),
    ],
    ids=["deep", "runaway", "wide"],
)
def test_past_a_limit_a_grammar_is_refused_by_its_name_and_others_go_on(grammars, grammar, limit):
    constraint = constraint_for(grammars, matching("ab"))
    with pytest.raises(RequestError, match=limit):
        check(grammars, following(grammar))
    constraint.request_mask()
    assert isinstance(constraint.masks(time.monotonic())[0], bytes)
    eventually(lambda: len(fork_server(grammars).children()) == 1)


def test_an_ordinary_grammar_does_not_wait_behind_runaways_which_end_with_their_clients(grammars):
    async def scenario():
        runaways = [
            asyncio.create_task(grammars.check(matching(RUNAWAY + "c" * i, id=str(i))))
            for i in range(6)
        ]
        await grammars.check(matching(WORDS))
        assert sum(each.done() for each in runaways) <= 1
        for each in runaways:
            each.cancel()
        await asyncio.wait(runaways)

    asyncio.run(scenario())
    eventually(lambda: len(fork_server(grammars).children()) == 1)
    assert grammars.pool.compilations == 7


def test_few_idle_grammars_are_kept_and_none_outlives_a_purge_or_the_service(grammars):
    for number in range(pool.MOST_IDLE + 4):
        check(grammars, matching(f"a{number}", scope=Scope("ann" if number % 2 else "bob")))
    server = fork_server(grammars)
    eventually(lambda: len(server.children()) == pool.MOST_IDLE)
    grammars.erase("ann".__eq__)
    eventually(lambda: len(server.children()) == pool.MOST_IDLE // 2)
    everyone = [server, *server.children()]
    grammars.close()
    eventually(lambda: not any(p.is_running() and p.status() != "zombie" for p in everyone))


def test_when_memory_is_short_the_tenant_that_holds_most_loses_a_grammar(grammars, monkeypatch):
    def large(tenant, number):
        names = [f"value {number} {i * 7919}" for i in range(15_000)]
        return following(LLMatcher.grammar_from_json_schema({"enum": names}), scope=Scope(tenant))

    held = [
        constraint_for(grammars, large(name, i)) for i, name in enumerate(["bob", "ann", "ann"])
    ]
    size = max(entry.excess for entry in grammars.pool._entries.values())
    monkeypatch.setattr(pool, "SHARED_BYTES", 3.3 * size)
    held.append(constraint_for(grammars, large("cy", 3)))
    for each in held:
        each.request_mask()
    failed = [isinstance(each.masks(time.monotonic())[0], RequestError) for each in held]
    assert failed in ([False, True, False, False], [False, False, True, False])


def test_grammars_work_again_after_the_fork_server_was_killed(grammars):
    check(grammars, matching("a"))
    server = fork_server(grammars)
    server.kill()
    eventually(lambda: server.status() == "zombie")
    check(grammars, matching("b"))


@pytest.mark.slow
def test_a_grammar_with_costly_masks_loses_its_priority_and_then_fails(backend, grammars):
    def priorities():
        return sorted(each.nice() for each in fork_server(grammars).children())

    assert alone(backend, matching(WORDS), grammars=grammars).reason == "stop"
    driver = Driver(backend, grammars=grammars)
    costly = driver.add(following(AMBIGUOUS, stop_tokens=(), max_tokens=900))
    while priorities() != [os.nice(0), 10]:
        assert not costly.reason
        driver.step()
    driver.run()
    assert "limits of 3 seconds to compile and 50 ms a token" in costly.reason


def test_a_process_that_is_still_busy_when_its_last_reply_leaves_is_killed(grammars):
    opened, held = grammars.open(matching("a+"))
    constraint = opened.result()
    [process] = fork_server(grammars).children()
    process.send_signal(signal.SIGSTOP)
    constraint.request_mask()
    held.cancel()
    eventually(lambda: not process.is_running())


def test_a_stream_goes_on_while_anothers_mask_never_comes(
    tiny_dense, backend, vocabulary, grammars
):
    info = ServiceInfo(numerics_id="", vocab_size=VOCAB_SIZE, max_context=1000, summary="")
    request, free = matching("[a-f]{150}"), request_for([9], 60, id="free")

    async def scenario(engine):
        tokens, events = [], engine.generate(request)
        while not tokens:
            tokens += filter(Token.__instancecheck__, [await anext(events)])
        [process] = fork_server(engine._grammars).children()
        process.send_signal(signal.SIGSTOP)
        others = await collect(engine, free)
        assert engine.stats().running == 1
        process.send_signal(signal.SIGCONT)
        tokens += [event async for event in events if isinstance(event, Token)]
        return tokens, [event for event in others if isinstance(event, Token)]

    with open_backend(tiny_dense) as own, closing(Engine(own, Store(), info, 9, vocabulary)) as it:
        tokens, others = asyncio.run(scenario(it))
    assert tokens == alone(backend, request, grammars=grammars).tokens
    assert others == alone(backend, free).tokens


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("drafts", [0, 4])
def test_late_masks_change_no_bit(tmp_path, grammars, monkeypatch, family, drafts):
    requests = [matching(r"(ab[c-f]{2} ){9}" + WORDS, seed=i, id=str(i)) for i in range(4)]
    requests[1] = replace(requests[1], score_prompt=True, prompt=list(range(5, 70)))
    rng, late, masks = random.Random(0), [], Constraint.masks

    def sometimes_late(constraint, needed_at):
        found = masks(constraint, needed_at)
        late.append(constraint._asked_at > 0 and rng.random() < 0.2)
        return None if late[-1] else found

    with open_backend(write_tiny(tmp_path, family)) as backend:
        expected = [alone(backend, each, grammars=grammars) for each in requests]
        monkeypatch.setattr(Constraint, "masks", sometimes_late)
        speculation = drafting(verify_up_to(drafts)) if drafts else None
        driver = Driver(backend, grammars=grammars, speculation=speculation, pages=14)
        replies = driver.run(*requests)
    assert sum(late) > 20
    assert not drafts or driver.drafts("grammar").accepted
    assert [(r.scores, r.tokens) for r in replies] == [(r.scores, r.tokens) for r in expected]


@pytest.mark.slow
def test_closing_does_not_wait_for_a_forked_child_and_a_default_timeout_does_no_harm(tiny_dense):
    script = """
import multiprocessing, socket, sys, rorqual
socket.setdefaulttimeout(30)
llm = rorqual.LLM(sys.argv[1], store="none", memory="4M")
text = llm.generate("a", max_tokens=9, structured_outputs={"regex": "yes|no"}).text
with multiprocessing.get_context("fork").Pool(1):
    llm.close()
print(text)
"""
    command = [sys.executable, "-c", script, tiny_dense]
    assert subprocess.check_output(command, text=True, timeout=120).strip() in ("yes", "no")
