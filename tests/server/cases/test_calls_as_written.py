"""A call that the model clearly meant is delivered, and one in doubt comes as text."""

import pytest

from tests.server.sdks import result, tool, user

pytestmark = pytest.mark.slow

STRING = {"type": "string"}
COPY = tool("copy", source=STRING, target=STRING)
COPIED = [("copy", {"source": "a.txt", "target": "b.txt"})]
FUNCTION = (
    "<function=copy>\n<parameter=source>\na.txt\n</parameter>\n"
    "<parameter=target>\nb.txt\n</parameter>\n</function>"
)


@pytest.fixture
def family():
    return "qwen-coder"


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def hermes(arguments):
    return tagged(f'{{"name": "copy", "arguments": {arguments}}}')


def check_delivered_and_hit(api, service, script, text=""):
    service.script = [script]
    question = user(f"Copy {len(service.requests)}.")
    first = api.ask(question, tools=[COPY])
    assert (first.text, first.called, first.finish) == (text, COPIED, "tool_calls")
    service.script = ["Done."]
    second = api.ask(question, first, result(first.calls[0].id, "ok"), tools=[COPY])
    assert second.cached_tokens >= first.prompt_tokens + first.output_tokens - 1


def test_a_parameter_needs_no_closer(api, service):
    for name in ("a.txt", "b.txt"):
        script = tagged(FUNCTION.replace(f"{name}\n</parameter>", name))
        check_delivered_and_hit(api, service, script)


def test_a_string_stays_one_however_its_schema_says_so(api, service):
    schemas = {"a": {"$ref": "#/$defs/v"}, "b": {"allOf": [STRING]}}
    pin = tool("pin", **schemas, c={"enum": ["3.9", "3.10"]}, d={"const": "3.10"})
    pin["parameters"]["$defs"] = {"v": STRING}
    values = "".join(f"<parameter={key}>\n3.10\n</parameter>\n" for key in "abcd")
    service.script = [tagged(f"<function=pin>\n{values}</function>")]
    assert api.ask(user("Pin."), tools=[pin]).called == [("pin", dict.fromkeys("abcd", "3.10"))]


def test_a_call_needs_no_opener(api, service):
    for ending in ("", "\n</tool_call>"):
        check_delivered_and_hit(api, service, f"I will.\n\n{FUNCTION}{ending}", "I will.")


def test_a_call_needs_no_end_of_the_reasoning(api, service):
    check_delivered_and_hit(api, service, f"<think>\nI should copy it.\n\n{tagged(FUNCTION)}")


@pytest.mark.parametrize("family", ["qwen"])
def test_nearly_valid_json_is_mended(api, service):
    for written in ('{"source": "a.txt", "target": "b.txt",}', str(COPIED[0][1])):
        check_delivered_and_hit(api, service, hermes(written))


@pytest.mark.parametrize("family", ["qwen"])
def test_a_call_in_doubt_comes_as_text_and_not_as_a_limit(api, service):
    for source in ("a", "a long line " * 100):
        service.script = [text := hermes(f'{{"source": "{source} "b" c", "target": "d"}}')]
        answer = api.ask(user("Copy."), tools=[COPY])
        assert (answer.text, answer.calls, answer.finish) == (text, [], "stop")
        if source == "a" or not api.streamed:
            assert "call_000" not in answer.raw.model_dump_json(warnings=False)


@pytest.mark.parametrize("family", ["qwen", "llama3", "dsml"])
def test_forbidding_calls_leaves_the_answer_whole(api, service):
    for text in ('{"legs": 0}', "[1, 2]", "<p>Hello</p>"):
        service.script = [text]
        answer = api.ask(user("Say."), tools=[COPY], choice="none", thinking=False)
        assert (answer.text, answer.calls, answer.finish) == (text, [], "stop")


def test_chat_names_a_call_with_its_namespace(chat_api, service):
    tools = [
        {"type": "namespace", "name": name, "tools": [{"type": "function", **COPY}]}
        for name in ("local", "remote")
    ]
    service.script = [tagged(FUNCTION.replace("copy", "remote::copy"))]
    first = chat_api.ask(user("Copy."), extra={"tools": tools})
    assert first.called == [("remote::copy", COPIED[0][1])]
    history = user("Copy."), first, result(first.calls[0].id, "ok")
    second = chat_api.ask(*history, extra={"tools": tools})
    assert second.cached_tokens >= first.prompt_tokens + first.output_tokens - 1
