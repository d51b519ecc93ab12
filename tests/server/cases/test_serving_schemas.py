"""Schemas as libraries write them, and llama.cpp's ways to constrain a reply."""

import json
from contextlib import closing
from urllib.parse import unquote

import pytest

from tests.frontend.families import bytewise_processor
from tests.scripted import ScriptedEngine
from tests.server.sdks import Chat, Messages, Responses, tool, user

pytestmark = pytest.mark.slow

HEADER = "x-rorqual-unenforced"
EMAIL = {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"}
FORMAT = {
    Chat: ("response_format", "json_schema"),
    Responses: ("text", "format"),
    Messages: ("output_config", "format"),
}


@pytest.fixture(scope="module")
def service():
    with closing(ScriptedEngine(processor=bytewise_processor("qwen-coder"))) as engine:
        yield engine


def ask(api, body):
    """Give the answer, and the fields that its header names."""
    seen = []
    api.client._client.event_hooks["response"] = [seen.append]
    answer = api.send(body)
    return answer, seen[0].headers[HEADER].split(", ") if HEADER in seen[0].headers else []


def formatted(api, strict=False, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    body = api.body(user("hi"), schema=schema)
    outer, inner = FORMAT[type(api)]
    body[outer][inner] |= {"strict": True} if strict else {}
    return body


def test_a_format_that_is_not_strict_is_served_with_all_that_can_be_enforced(api, service):
    service.script = ['{"to": "an!n@sea.org", "n": x7}']
    answer, named = ask(api, formatted(api, to=EMAIL, n={"type": "integer"}))
    assert json.loads(answer.text) == {"to": "ann@sea.org", "n": 7}
    assert named == [".".join([*FORMAT[type(api)], "schema.properties.to.pattern"])]
    with pytest.raises(api.sdk.BadRequestError, match=r"'pattern' at properties\.to cannot"):
        api.send(formatted(api, strict=True, to=EMAIL))


def test_what_constrains_nothing_is_accepted_even_when_strict(api, service):
    properties = {name: {"type": "string", "format": name} for name in ("path", "binary", "uuid4")}
    properties["map"] = {"type": "object", "propertyNames": {"type": "string"}}
    service.script = [text := '{"path": "a", "binary": "b", "uuid4": "c", "map": {"d": 1}}']
    answer, named = ask(api, formatted(api, strict=True, **properties))
    assert (answer.text, named) == (text, [])


@pytest.mark.parametrize("choice", ["required", "mail"])
def test_a_required_call_follows_what_can_be_enforced_of_its_schema(api, service, choice):
    mail = tool("mail", to=EMAIL, note={"type": "string", "format": "path"})
    parameters = (
        '<parameter=to>\n"an!n@sea.org"\n</parameter>\n<parameter=note>\n3.10\n</parameter>'
    )
    service.script = [f"<tool_call>\n<function=mail>\n{parameters}\n</function>\n</tool_call>"]
    answer, [named] = ask(api, api.body(user("hi"), tools=[mail], choice=choice))
    assert answer.called == [("mail", {"to": "ann@sea.org", "note": "3.10"})]
    assert named.startswith("tools[0].")
    assert named.endswith(".properties.to.pattern")
    with pytest.raises(api.sdk.BadRequestError, match="'mail': the keyword 'pattern'"):
        api.ask(user("hi"), tools=[mail | {"strict": True}], choice=choice)


def test_the_header_is_safe_and_bounded_whatever_the_names(chat_api):
    names = ["a\r\nset-cookie: b, c", "😸" * 5000, *(f"{n}" * 90 for n in range(200))]
    body = formatted(chat_api, **{name: {"uniqueItems": True} for name in names})
    _, named = ask(chat_api, body | {"max_tokens": 1})
    assert unquote(named[0]).endswith(f".{names[0]}.uniqueItems")
    assert named[1].endswith("%F0%9F%98%B8.uniqueItems")
    assert named[-1] == "..."
    assert len(header := ", ".join(named)) <= 2048
    assert header.isascii()
    assert header.isprintable()


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"grammar": 'root ::= "yes" | "no"'}, "no"),
        ({"json_schema": {"type": "integer"}}, "42"),
        ({"regex": "[0-9]+"}, "42"),
        ({"ebnf": 'root ::= "yes" | "no"'}, "no"),
        ({"grammar": "", "n_predict": 4}, "Well"),
    ],
)
def test_llama_cpps_constraints_are_honoured(api, service, fields, text):
    service.script = ["Well: no: 42"]
    assert api.ask(user("hi"), extra=fields).text == text


@pytest.mark.parametrize("streamed", [False])
def test_a_schema_is_never_ignored_for_standing_in_another_place(chat_api, service):
    service.script, schema = ["Well: 42"], {"type": "integer"}
    for format_ in (
        {"schema": schema},
        {"json_schema": {"schema": schema}},
        {"type": "json_object", "json_schema": {"schema": schema}},
        {"type": "json_schema", "json_schema": {"name": "n"}, "schema": schema},
    ):
        assert chat_api.ask(user("hi"), extra={"response_format": format_}).text == "42"
    bare = {"type": "json_schema", "json_schema": {"properties": {"a": schema}}}
    with pytest.raises(chat_api.sdk.BadRequestError, match=r"json_schema\.schema is required"):
        chat_api.ask(user("hi"), extra={"response_format": bare})


@pytest.mark.parametrize("streamed", [False])
@pytest.mark.parametrize("api", [Chat, Responses], indirect=True)
def test_tools_may_be_spelled_as_anthropic_does(api, service):
    call = "<function=pin>\n<parameter=v>\n3.10\n</parameter>\n</function>"
    service.script = [f"<tool_call>\n{call}\n</tool_call>"]
    tools = [{"name": "pin", "input_schema": tool("pin", v={"type": "string"})["parameters"]}]
    for choice in ({"type": "auto"}, {"type": "any"}, {"type": "tool", "name": "pin"}):
        answer = api.ask(user("hi"), extra={"tools": tools, "tool_choice": choice})
        assert answer.called == [("pin", {"v": "3.10"})]
