"""The real Claude Code and Codex, against the real engine and a scripted model."""

import itertools
import json
from contextlib import closing
from dataclasses import replace

import pytest

from rorqual.server.auth.checks import KeyAuth
from rorqual.server.auth.keyring import Keyring
from tests.clients.agents import KEY, claude, codex
from tests.frontend.families import family_processor
from tests.scripted import ScriptedEngine, serving
from tests.server.dsml import calls, thought

pytestmark = pytest.mark.slow

SECRET = "The whale's name is Migaloo."
DONE = "I have read the note."


@pytest.fixture
def family():
    return "dsml"


@pytest.fixture
def service(family):
    with closing(ScriptedEngine(processor=family_processor(family), max_context=2**16)) as engine:
        yield engine


@pytest.fixture
def url(service):
    with serving(service, KeyAuth(Keyring([KEY]))) as server:
        yield server.url


@pytest.fixture
def note(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "note.txt").write_text(SECRET)
    return tmp_path / "work" / "note.txt"


def play(service, family, *invocations):
    """The model makes one call in each turn, and then says that it is done."""
    if family == "granite":
        listed = (json.dumps([{"name": name, "arguments": given}]) for name, given in invocations)
        turns = [*(["<|tool_call|>", each] for each in listed), [DONE]]
    else:
        turns = [[thought("I will look."), "One moment.", calls(each)] for each in invocations]
        turns += [[thought("That is all."), DONE]]
    service.script = lambda request: turns[service.requests.index(request)]
    return turns


def check(run, service, turns):
    """Each prompt is the one before, then the very reply to that, then something new."""
    assert run.returncode == 0, run.stdout + run.stderr
    assert DONE in run.stdout
    assert len(service.requests) == len(turns)
    for (before, after), turn in zip(itertools.pairwise(service.requests), turns, strict=False):
        reply = [token for piece in turn for token in service.processor.tokenizer.encode(piece)]
        assert after.prompt[: len(before.prompt) + len(reply)] == [*before.prompt, *reply]
    assert service.stats().computed_tokens < len(service.requests[-1].prompt) + 50


@pytest.mark.parametrize("family", ["granite", "dsml"])
def test_claude_code_reads_a_file(service, family, url, tmp_path, note):
    turns = play(service, family, ("Read", {"file_path": str(note)}))
    check(claude(url, tmp_path, "Read the note."), service, turns)
    assert SECRET in service.prompt_text()
    assert "x-anthropic-billing-header" not in service.prompt_text()


def test_claude_code_loads_a_deferred_tool(service, family, url, tmp_path):
    turns = play(service, family, ("ToolSearch", {"query": "select:CronList"}), ("CronList", {}))
    check(claude(url, tmp_path, "What is scheduled?"), service, turns)
    first, *_, last = (service.processor.tokenizer.decode(each.prompt) for each in service.requests)
    assert ('"name": "CronList"' in first, '"name": "CronList"' in last) == (False, True)


@pytest.mark.parametrize("family", ["granite", "dsml"])
def test_codex_runs_a_command(service, family, url, tmp_path, note):
    turns = play(service, family, ("exec_command", {"cmd": "cat note.txt"}))
    check(codex(url, tmp_path, "Read the note."), service, turns)
    assert SECRET in service.prompt_text()


def test_codex_patches_a_file_and_loads_a_namespace(service, family, url, tmp_path):
    patch = '*** Begin Patch\n*** Add File: new.py\n+  print("hi")\n*** End Patch\n'
    search = ("tool_search", {"query": "get goal"})
    turns = play(
        service, family, ("apply_patch", {"input": patch}), search, ("goals::get_goal", {})
    )
    # It offers these kinds of tool only to models whose names it knows.
    check(codex(url, tmp_path, "Write a script.", model="gpt-5.5"), service, turns)
    assert (tmp_path / "work" / "new.py").read_text() == '  print("hi")\n'
    assert '"name": "goals::get_goal"' in service.prompt_text()
    assert '"goal":null' in service.prompt_text()


@pytest.mark.parametrize(
    ("agent", "name", "field"), [(claude, "Bash", "command"), (codex, "exec_command", "cmd")]
)
def test_neither_runs_a_call_that_was_cut_off(service, url, tmp_path, note, agent, name, field):
    whole = calls((name, {field: "cat note.txt"}))
    unclosed = "\n".join(whole.splitlines()[:-2])
    service.script = lambda request: [thought("Hm."), DONE if service.requests[1:] else unclosed]
    encode, generate = service.processor.tokenizer.encode, service.generate
    limit = len(encode(thought("Hm."))) + len(encode(unclosed))
    service.generate = lambda request: generate(
        request if service.requests else replace(request, max_tokens=limit)
    )
    run = agent(url, tmp_path, "Read the note.")
    assert "Output token limit hit" in service.prompt_text() or "max_output_tokens" in run.stderr
    assert SECRET not in service.prompt_text() + run.stderr


@pytest.mark.parametrize(
    ("agent", "words"), [(claude, "Prompt is too long"), (codex, "ran out of room")]
)
def test_they_recognise_an_overflow(agent, words, tmp_path):
    with closing(ScriptedEngine(max_context=1024)) as small, serving(small) as server:
        run = agent(server.url, tmp_path, "Hello.")
    assert words in run.stdout + run.stderr
