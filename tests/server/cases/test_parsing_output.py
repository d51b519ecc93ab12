import json
import random

import pytest

from tests.server.dsml import calls, thought
from tests.server.sdks import Messages, tool, user

pytestmark = pytest.mark.slow

STRING = {"type": "string"}
BASH = tool("bash", command=STRING)
MARK = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"


def cut_at_random(text, rate, seed):
    """Pieces that are tokenised apart. A control token stays whole."""
    draw = random.Random(seed).random
    marked = (char + "\0" * (draw() < rate) for char in text.replace(MARK, "\1"))
    return [piece.replace("\1", MARK) for piece in "".join(marked).split("\0") if piece]


def test_a_call_survives_any_chunking(api, service):
    written = "On it." + calls(("bash", {"command": "make 2>&1"}))
    for seed, rate in enumerate([0, 0.1, 0.2, 0.3, 0.5, 0.7, 1]):
        service.script = cut_at_random(written, rate, seed)
        answer = api.ask(user(f"Build {seed}."), tools=[BASH], thinking=False)
        assert (answer.text, answer.called) == ("On it.", [("bash", {"command": "make 2>&1"})])


def test_white_space_in_a_parameter_survives(api, service):
    service.script = [calls(("bash", {"command": "  return 1\n"}))]
    answer = api.ask(user("hi"), tools=[BASH], thinking=False)
    assert answer.called == [("bash", {"command": "  return 1\n"})]


def test_a_call_that_is_cut_off_is_never_presented_as_finished(api, service):
    service.script = ["On it.", calls(("bash", {"command": "rm -r build/" + "old/" * 20}))]
    whole = api.ask(user("hi"), tools=[BASH], thinking=False)
    assert whole.finish == "tool_calls"
    cut = api.ask(user("hi"), tools=[BASH], thinking=False, max_tokens=whole.output_tokens - 40)
    assert (cut.finish, cut.text, cut.calls) == ("length", "On it.", [])


def test_each_api_reports_a_cut_off_call_in_its_own_words(chat_api, responses, messages, service):
    service.script = [calls(("bash", {"command": "old/" * 200}))]
    options = {"tools": [BASH], "thinking": False, "max_tokens": 100}
    assert chat_api.ask(user("hi"), **options).raw.choices[0].finish_reason == "length"
    assert messages.ask(user("hi"), **options).raw.stop_reason == "max_tokens"
    response = responses.ask(user("hi"), **options).raw
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert [(item.type, item.status) for item in response.output] == [
        ("function_call", "incomplete")
    ]


TWICE = [("bash", {"command": "ls"}), ("bash", {"command": "pwd"})]


def test_two_calls_to_one_tool_stay_apart(api, service):
    service.script = [calls(*TWICE)]
    answer = api.ask(user("hi"), tools=[BASH], thinking=False)
    assert (answer.called, answer.finish) == (TWICE, "tool_calls")
    assert answer.calls[0].id != answer.calls[1].id


@pytest.mark.parametrize("streamed", [True])
def test_each_calls_first_delta_introduces_it(chat_api, service):
    service.script = [calls(*TWICE)]
    body = chat_api.body(user("hi"), tools=[BASH], thinking=False)
    choices = [chunk.choices[0] for chunk in chat_api.resource.create(**body, stream=True)]
    deltas = [call for choice in choices for call in choice.delta.tool_calls or ()]
    assert {delta.index for delta in deltas} == {0, 1}
    for index, (_, arguments) in enumerate(TWICE):
        first, *rest = own = [delta for delta in deltas if delta.index == index]
        assert first.id
        assert (first.type, first.function.name) == ("function", "bash")
        assert not any(delta.id or delta.function.name for delta in rest)
        assert json.loads("".join(delta.function.arguments for delta in own)) == arguments
    assert choices[-1].finish_reason == "tool_calls"


@pytest.mark.parametrize("family", ["granite"])
def test_a_character_arrives_whole_or_not_at_all(api, service):
    tokenizer = service.processor.tokenizer
    by_bytes = {tokenizer.pieces[id_]: id_ for id_ in range(service.info.vocab_size)}
    head, tail = by_bytes["😸".encode()[:3]], by_bytes["😸".encode()[3:]]
    service.script = ["a", head, tail]
    assert api.ask(user("hi")).text == "a😸"
    service.script = ["a", head]
    answer = api.ask(user("hi"))
    assert (answer.text, answer.finish) == ("a", "stop")


def test_a_stop_string_across_tokens(api, service):
    service.script = ["ok E", "ND N", "OW more", " and more" * 2000]
    answer = api.ask(user("hi"), stop=["END NOW"], thinking=False)
    assert (answer.text, answer.finish, service.open) == ("ok ", "stop", 0)
    assert answer.output_tokens < 10
    if isinstance(api, Messages):
        assert (answer.raw.stop_reason, answer.raw.stop_sequence) == ("stop_sequence", "END NOW")

    service.script = ["ok E", "ND"]
    assert api.ask(user("hi"), stop=["END NOW"], thinking=False).text == "ok END"


def test_a_schema_binds_the_answer_and_not_the_reasoning(api, service):
    schema = tool("any", legs={"type": "integer"})["parameters"] | {"additionalProperties": False}
    service.script = [thought("A whale has {no} legs."), "Sure!", '{"legs":', "none", "0}", "Bye!"]
    answer = api.ask(user("hi"), schema=schema, thinking=True)
    assert (answer.reasoning, answer.finish) == ("A whale has {no} legs.", "stop")
    assert json.loads(answer.text) == {"legs": 0}
