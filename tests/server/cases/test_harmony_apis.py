"""gpt-oss's format on each API, whole and streamed."""

import json

import pytest

from tests.frontend.test_harmony import CALL, FINAL, PREAMBLE, THOUGHT
from tests.server.sdks import result, tool, user

pytestmark = pytest.mark.slow

READ = tool("read", path={"type": "string"})


@pytest.fixture
def family():
    return "harmony"


def test_a_tool_loop(api, service):
    service.script = [THOUGHT + PREAMBLE + CALL + "<|call|>"]
    first = api.ask(user("Go."), tools=[READ], thinking=True)
    assert (first.reasoning, first.text, first.finish) == ("Hm.", "On it.", "tool_calls")
    assert first.called == [("read", {"path": "a"})]
    assert "Reasoning: high" in service.prompt_text()

    service.script = [THOUGHT + FINAL + "Done.<|return|>"]
    history = user("Go."), first, result(first.calls[0].id, "Elm")
    second = api.ask(*history, tools=[READ], thinking=True)
    assert (second.reasoning, second.text, second.finish) == ("Hm.", "Done.", "stop")
    assert second.cached_tokens >= first.prompt_tokens + first.output_tokens - 1


def test_the_engine_holds_the_final_message_to_a_schema(api, service):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    service.script = [THOUGHT + FINAL, "Here:", '{"n": 7}', "Enjoy."]
    answer = api.ask(user("Go."), schema=schema, thinking=True)
    assert (answer.reasoning, json.loads(answer.text), answer.finish) == ("Hm.", {"n": 7}, "stop")
