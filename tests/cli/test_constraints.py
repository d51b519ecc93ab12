"""Whatever constraint a caller sends to a real server, it lives, and others are served."""

import asyncio
import json
import signal

import openai
import pytest

from benchmarks.constraints import fuzz
from tests.checkpoints import SMOLLM2_135M
from tests.cli.test_serve import STORY, chat, serve
from tests.engine.test_grammar_sandbox import AMBIGUOUS, RUNAWAY, linked_definitions

pytestmark = pytest.mark.slow

SECRET = "é" * 70
RULES = [f'r{i}: "a" r{i + 1}?' for i in range(3000)]
OPTIONAL = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(500)}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log = tmp_path_factory.mktemp("constraints") / "log"
    with serve(log, SMOLLM2_135M, "--store", "none") as (process, client):
        yield client
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    text = log.read_text()
    assert not [sign for sign in ("Traceback", "panic", "é", " 500 ", "ERROR") if sign in text]


@pytest.fixture
def client(server):
    yield server
    answer = chat(server, STORY, extra_body={"guided_regex": "yes|no"})
    assert answer.choices[0].message.content in ("yes", "no")


def constrained(client, max_tokens=16, **fields):
    answer = chat(client, STORY, max_tokens=max_tokens, seed=1, extra_body=fields)
    return answer.choices[0].message.content


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"guided_json": linked_definitions(1000)}, "deeper than the limit of 8M of stack"),
        ({"guided_regex": RUNAWAY}, "limits? of (3 seconds|192M)"),
        ({"guided_json": {"required": SECRET}}, "the keyword 'required' cannot be enforced"),
        ({"guided_regex": "a" * (5 << 20)}, "larger than the limit of 4M"),
        ({"guided_json": json.loads('{"items":' * 200 + "{}" + "}" * 200)}, "limit of 128 levels"),
    ],
    ids=["linked", "runaway", "panic", "large", "nested"],
)
def test_a_constraint_past_a_limit_gets_a_400_that_names_it(client, fields, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        constrained(client, **fields)


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"guided_json": OPTIONAL}, "{"),
        ({"guided_json": linked_definitions(100) | {"type": "object"}}, "{"),
        ({"guided_regex": r"((\w+ ?){1,20}\.?){1,20}"}, ""),
    ],
    ids=["optional properties", "linked", "nested repeats"],
)
def test_a_large_but_sound_constraint_is_served(client, fields, start):
    text = constrained(client, **fields)
    assert text
    assert text.startswith(start)


def test_thousands_of_chained_rules_are_served_or_refused(client):
    grammar = "\n".join(["start: r0", *RULES, 'r3000: "a"'])
    with pytest.raises(openai.BadRequestError, match="limit"):
        constrained(client, guided_grammar=grammar)


def test_one_keyword_among_hundreds_of_linked_definitions_is_named(client):
    schema = linked_definitions(600)
    schema["$defs"]["d599"]["properties"]["list"] = {"type": "array", "uniqueItems": True}
    strict = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    with pytest.raises(
        openai.BadRequestError, match=r"'uniqueItems' at \$defs.d599.properties.list"
    ):
        constrained(client, response_format=strict)


def test_a_stream_runs_beside_costly_masks_which_end_at_their_limit(client):
    fields = {"guided_grammar": AMBIGUOUS, "ignore_eos": True}
    with chat(client, STORY, max_tokens=2000, n=64, stream=True, extra_body=fields) as costly:
        other = chat(client, STORY, max_tokens=40, extra_body={"ignore_eos": True})
        assert other.usage.completion_tokens == 40
        with pytest.raises(openai.APIError, match="50 ms a token"):
            list(costly)


def test_generated_constraints_are_served_or_refused(client):
    url = str(client.base_url).removesuffix("/v1/")
    outcomes = asyncio.run(fuzz(url, 600, range(40)))
    assert set(outcomes) <= {"served", "refused", "refused by a limit", "left"}
    assert min(outcomes["served"], outcomes["refused"] + outcomes["refused by a limit"]) >= 5
