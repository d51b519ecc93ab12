"""Calls as models really write them, in every dialect."""

import json
import tracemalloc

import pytest

from rorqual.frontend.conversation import Tool
from rorqual.frontend.tool_parsers.sink import HELD_CHARACTERS
from rorqual.prompt.parts import CallArguments, CallStart, Text
from tests.frontend.dialects import COPY, MARKER, PARSERS, STRING, parse, write

CALL = ("copy", {"source": "a.txt", "target": "b.txt"})
OPENED = [name for name in PARSERS if name not in ("harmony", "llama3")]
IN_TEXT = [*OPENED, "llama3"]
IN_JSON = [name for name in PARSERS if json.dumps(CALL[1]) in write(name, CALL)]
TAGGED = ["qwen-coder", "glm", "dsml"]


def read(dialect, text, **options):
    """Parse a reply, and check that it is the same character by character."""
    whole = parse(dialect, text, **options)
    assert parse(dialect, text, cut=list, **options) == whole
    return whole


@pytest.mark.parametrize("dialect", PARSERS)
def test_a_call_survives_the_loss_of_any_marker_that_holds_no_name(dialect):
    pieces = MARKER.split(write(dialect, CALL))
    for place in range(1, len(pieces), 2):
        if not any(name in pieces[place] for name in ("copy", "source", "target")):
            before, after = "".join(pieces[:place]), "".join(pieces[place + 1 :])
            if dialect == "qwen-coder":
                after = after.removeprefix("\n")
            found = read(dialect, before + after)
            assert (found.calls, found.text) == ([CALL], ""), before + after


@pytest.mark.parametrize("dialect", IN_TEXT)
def test_a_call_after_a_sentence_needs_no_opener(dialect):
    written = write(dialect, CALL).removeprefix(PARSERS[dialect].openers[0]).lstrip()
    found = read(dialect, f"I will copy it.\n\n{written}")
    assert (found.text, found.calls) == ("I will copy it.", [CALL])
    for text in (written.replace("copy", "other"), f"```\n{written}\n```", f"Try {written} there."):
        found = read(dialect, text, tokens=False)
        assert (found.text, found.calls) == (text, [])


@pytest.mark.parametrize("dialect", IN_TEXT)
def test_a_call_that_no_grammar_held_is_not_made_to_a_strict_tool(dialect):
    strict = [Tool("copy", "", COPY.parameters, strict=True)]
    written = write(dialect, CALL)
    unopened = "Now.\n" + written.removeprefix(PARSERS[dialect].openers[0]).lstrip()
    for text in (unopened, f"<think>Hm.\n{written}</think>"):
        assert read(dialect, text, tools=strict).calls == []


@pytest.mark.parametrize("dialect", OPENED)
@pytest.mark.parametrize("ending", ["", "\n</think>\n"])
@pytest.mark.parametrize("tokens", [True, False])
def test_calls_with_which_the_reasoning_ends_are_made(dialect, ending, tokens):
    calls = [CALL, ("copy", {"source": "a </think> b"})]
    found = read(dialect, f"<think>Hm.\n\n{write(dialect, *calls)}{ending}", tokens=tokens)
    assert found[:3] == ("Hm.", "", calls)


@pytest.mark.parametrize("dialect", OPENED)
def test_a_draft_in_the_reasoning_is_not_made(dialect):
    draft = write(dialect, ("copy", {"source": "wrong"}))
    for thought in (draft, f"Say {draft}\nNo.", draft[: draft.index("ong")], draft[:14]):
        found = read(dialect, f"<think>{thought}</think>{write(dialect, CALL)}", tokens=False)
        assert found[:3] == (thought.rstrip(), "", [CALL])
    assert read(dialect, f"<think>{draft}", truncated=True).calls == []


@pytest.mark.parametrize("dialect", OPENED)
def test_a_broken_call_in_unclosed_reasoning_is_text(dialect):
    broken = write(dialect, CALL).partition(".txt")[0]
    assert read(dialect, f"<think>Hm.\n{broken}")[:3] == ("Hm.", broken, [])


@pytest.mark.parametrize("between", ["", "<|end|>", "<|start|>assistant"])
def test_a_harmony_call_needs_no_end_of_the_analysis(between):
    found = read("harmony", f"<|channel|>analysis<|message|>Hm.{between}{write('harmony', CALL)}")
    assert found[:3] == ("Hm.", "", [CALL])


@pytest.mark.parametrize("dialect", OPENED)
@pytest.mark.parametrize(
    "prose",
    [
        "Like this:\n```xml\n{call}\n```",
        "````\n```\n{call}\n```\n````\nSee?",
        "~~~\n{call}\n~~~",
        "Write `{call}`.",
        "You could write {call} to copy it.",
        "The tag {opener} opens a call.",
        "{opener} is the tag.",
    ],
)
def test_prose_about_calls_stays_prose(dialect, prose):
    text = prose.format(call=write(dialect, CALL), opener=PARSERS[dialect].openers[0])
    assert read(dialect, text)[1:3] == (text, [])
    wait = ("wait", {})
    assert read(dialect, f"{text}\n{write(dialect, wait)}")[1:3] == (text, [wait])


@pytest.mark.parametrize("dialect", OPENED)
@pytest.mark.parametrize("lead", ["Let me see ", "A stray ` here.", "```sh\nls\n"])
def test_a_call_that_ends_the_reply_counts_wherever_it_stands(dialect, lead):
    assert read(dialect, lead + write(dialect, CALL))[1:3] == (lead.rstrip("\n"), [CALL])


@pytest.mark.parametrize("dialect", [name for name in PARSERS if name != "gemma4"])
@pytest.mark.parametrize("tokens", [True, False])
def test_a_value_may_hold_the_dialects_own_markup(dialect, tokens):
    example = write(dialect, CALL)
    closers = example.rpartition("b.txt")[2]
    for value in (example, f"# Calls\n{example}\nThat is all.\n", f"End with\n{closers}\nalways."):
        calls = [("copy", {"source": value, "target": "b", "times": 1, "flags": []})]
        calls *= 1 if dialect == "harmony" else 2
        assert read(dialect, write(dialect, *calls), tokens=tokens)[1:3] == ("", calls)


@pytest.mark.parametrize("dialect", TAGGED)
def test_an_example_in_a_broken_call_is_not_made(dialect):
    whole = write(dialect, ("copy", {"source": f"See:\n{write(dialect, ('wait', {}))}\n"}))
    broken = whole.replace("source", "<", 1)
    assert read(dialect, broken)[1:3] == (broken, [])


@pytest.mark.parametrize("dialect", ["hermes", "qwen-coder", "glm", "gemma4"])
def test_a_call_after_a_broken_one_is_made(dialect):
    broken = write(dialect, CALL).replace("source", '<"')
    assert read(dialect, f"{broken}\n{write(dialect, CALL)}")[1:3] == (broken, [CALL])


@pytest.mark.parametrize("dialect", IN_JSON)
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"source": "a", "flags": [1, {"b": 2,},],\n}', {"source": "a", "flags": [1, {"b": 2}]}),
        ("""{'source': 'say "a",} it\\'s'}""", {"source": 'say "a",} it\'s'}),
        ('{"source": "a\n\tb\\d"}', {"source": "a\n\tb\\d"}),
        ('{source: "True", "flags": [True, None]}', {"source": "True", "flags": [True, None]}),
        ('"{\\"source\\": \\"a\\",}"', {"source": "a"}),
        ('{"source": "{a}"', {"source": "{a}"}),
        ('{"source": "a"}}', {"source": "a"}),
        (r'{"source": "C:\users\"\dir"}', {"source": r'C:\users"\dir'}),
        (r'{"source": "C:\new\dir"}', None),
        (r'{"source": "\d+\b"}', None),
        (r"{'source': 'C:\data\temp'}", None),
        (r"""{"source": "it\'s"}""", None),
        ('{"source": "say "a" now"}', None),
        ("{'source': 'it's'}", None),
        ('{"source": "a" "target": "b"}', None),
        ('{"source": "a"}, "target": "b"}', None),
        ('{"source": "a", "source": "b"}', None),
        ('{"source": "a", "flags": [1, 2', None),
        ('{"flags": {"b": 1, "source": "a"}', None),
        ('{"source": a}', None),
        ('{"source": "a', None),
        ("[1]", None),
    ],
)
def test_nearly_valid_json_is_mended_or_else_text(dialect, written, meant):
    found = read(dialect, write(dialect, CALL).replace(json.dumps(CALL[1]), written))
    if meant:
        assert found[1:3] == ("", [("copy", meant)])
    else:
        assert [kind for kind, _ in found.parts] == [Text]
        assert written in found.text


@pytest.mark.parametrize(
    ("written", "calls"),
    [
        ("{'name': 'copy', 'arguments': {'source': 'a'},}", [("copy", {"source": "a"})]),
        ('{"name": "copy", "arguments": {"source": "a"', [("copy", {"source": "a"})]),
        ('{"type": "function", "function": {"name": "wait", "arguments": "{}"}}', [("wait", {})]),
        ('{"name": "copy", "source": "a"}', []),
        ('{"name": "copy"', []),
    ],
)
@pytest.mark.parametrize("dialect", ["hermes", "qwen-coder"])
def test_the_object_around_the_arguments(dialect, written, calls):
    assert read(dialect, f"<tool_call>{written}</tool_call>").calls == calls


def test_json_that_names_a_tool_hides_no_later_call():
    listing = '{"name": "copy", "source": "built in"}'
    assert read("hermes", f"{listing}\n{write('hermes', CALL)}")[1:3] == (listing, [CALL])


@pytest.mark.parametrize("dialect", TAGGED)
def test_a_value_that_a_grammar_held_to_json_may_hold_its_closer(dialect):
    given = {"flags": [write(dialect, CALL)]}
    strict = Tool("copy", "", {"properties": {"flags": {"type": "array"}}}, strict=True)
    assert read(dialect, write(dialect, ("copy", given)), tools=[strict]).calls == [("copy", given)]


def test_glm_may_run_the_first_key_into_the_name():
    text = write("glm", CALL).replace("copy<arg_key>", "copy")
    assert read("glm", text)[1:3] == ("", [CALL])


def test_a_tool_is_found_by_a_short_name_that_is_its_alone():
    tools = [Tool("query", namespace="db"), Tool("get", namespace="a"), Tool("get", namespace="b")]
    found = read("hermes", write("hermes", ("query", {}), ("get", {})), tools=tools)
    assert found.calls == [("db::query", {}), ("get", {})]
    assert read("hermes", write("hermes", ("functions.wait", {}))).calls == [("wait", {})]


@pytest.mark.parametrize("dialect", TAGGED)
@pytest.mark.parametrize("key", ["source", "target"])
def test_a_misspelled_closer_never_becomes_part_of_a_value(dialect, key):
    closer = PARSERS[dialect].parameter_closer
    before, value, after = write(dialect, CALL).partition(CALL[1][key])
    for wrong in (f"</{key}>", closer[:-1], f"{closer[:-1]}={key}>", "</arg_key>", "</think>"):
        text = before + value + after.replace(closer, wrong, 1)
        assert read(dialect, text)[1:3] == (text, [])
    page = before + "<p>a</p>" + after.replace(closer, "", 1).replace("\n\n", "\n")
    assert read(dialect, page).calls == [("copy", CALL[1] | {key: "<p>a</p>"})]


def test_a_carriage_return_of_the_markup_never_becomes_part_of_a_value():
    assert read("qwen-coder", write("qwen-coder", CALL).replace("\n", "\r\n")).calls == []


def test_a_tools_definition_is_no_call():
    text = json.dumps({"name": "wait", "description": "Waits.", "parameters": {"type": "object"}})
    assert read("llama3", text)[1:3] == (text, [])


def test_space_around_a_key_is_no_part_of_it():
    assert read("qwen-coder", write("qwen-coder", CALL).replace("=source", "= source ")).calls == [
        CALL
    ]


DEFINITIONS = {"text": STRING, "again": {"$ref": "#/$defs/text"}, "loop": {"$ref": "#/$defs/loop"}}


@pytest.mark.parametrize("dialect", [*TAGGED, "gemma4", "pythonic"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/$defs/again"}, "3.10"),
        ({"allOf": [{"$ref": "#/$defs/text"}, {"minLength": 1}]}, "3.10"),
        ({"allOf": [{"type": ["string", "number"]}, STRING]}, "3.10"),
        ({"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]}, "3.10"),
        ({"oneOf": [{"const": "3.10"}, {"const": "3.11"}]}, "3.10"),
        ({"enum": ["3.9", "3.10"]}, "3.10"),
        ({"const": "3.10"}, "3.10"),
        ({"type": "string", "nullable": True}, "3.10"),
        ({"type": ["string", "boolean"]}, "3.10"),
        ({"type": ["string", "number"]}, 3.1),
        ({"enum": [3.1, None]}, 3.1),
        ({"$ref": "#/$defs/loop"}, 3.1),
        ({"$ref": "#/$defs/absent", "type": 7, "allOf": 1}, 3.1),
    ],
)
def test_a_value_has_the_type_of_its_resolved_schema(dialect, schema, value):
    text = write(dialect, ("f", {"x": 12345})).replace("12345", "3.10")
    flat = {"properties": {"x": schema}}
    for root in (flat, {"allOf": [flat]}, {"additionalProperties": schema}):
        tools = [Tool("f", "", root | {"$defs": DEFINITIONS})]
        assert read(dialect, text, tools=tools).calls == [("f", {"x": value})]


@pytest.mark.parametrize("dialect", TAGGED)
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string", "nullable": True}, "null or not", "null or not"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["None", "All"]}, "None", "None"),
        ({"type": "integer"}, "7", 7),
        ({"type": "boolean"}, "FALSE", False),
        ({"type": "object"}, "{'a': [True, None],}", {"a": [True, None]}),
    ],
)
def test_raw_text_is_read_as_its_type(dialect, schema, text, value):
    tools = [Tool("f", "", {"properties": {"x": schema}})]
    found = read(dialect, write(dialect, ("f", {"x": text})), tools=tools)
    assert found.calls == [("f", {"x": value})]


@pytest.mark.parametrize("dialect", PARSERS)
def test_a_long_call_that_breaks_is_never_valid_json_and_becomes_text(dialect):
    long = "x" * 2 * HELD_CHARACTERS
    text = write(dialect, ("copy", {"source": long, "target": "b"})).replace("target", "source")
    found = read(dialect, text)
    assert [kind for kind, _ in found.parts] == [CallStart, CallArguments, Text]
    with pytest.raises(json.JSONDecodeError):
        json.loads(found.parts[1][1])
    assert long in found.parts[1][1]
    assert text.endswith(found.text)
    assert long in found.text


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["hermes", "qwen-coder", "glm", "gemma4"])
def test_work_is_linear_in_the_length_of_a_reply(dialect):
    """Work is counted in bytes allocated, since to read text again copies it."""
    begun = write(dialect, CALL).partition("a.txt")[0]
    *_, closer = MARKER.findall(whole := write(dialect, CALL))
    ending = whole.rpartition("b.txt")[2]

    def work(lead, unit, count):
        allocated = []

        def cut(text):
            for at in range(0, len(text), 4):
                tracemalloc.clear_traces()
                yield text[at : at + 4]
                allocated.append(tracemalloc.get_traced_memory()[1])

        tracemalloc.start()
        try:
            parse(dialect, lead + unit * count + ending, cut=cut)
            return sum(allocated) + tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    for lead, unit in [
        *((lead, begun) for lead in ("", "<think>", "```\n")),
        *((begun, unit) for unit in ("word ", closer, ending + "x")),
        ("", "\n"),
    ]:
        count = 3000 // len(unit)
        assert work(lead, unit, 8 * count) < 24 * work(lead, unit, count), (lead, unit)
