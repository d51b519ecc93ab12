import functools
import json
import re
from dataclasses import replace
from itertools import combinations

import jsonschema
import numpy as np
import pytest
from llguidance import LLTokenizer

from rorqual.core.errors import RequestError
from rorqual.frontend.conversation import Conversation, Grammar, JsonSchema, Regex, Tool, ToolChoice
from rorqual.frontend.grammars.schemas import as_required
from rorqual.frontend.settings import Settings
from rorqual.structured_output.compiler import compile_grammar
from tests.frontend.families import NAMES, UNTYPED, family_processor
from tests.frontend.talk import EDIT, READ, TEXT, Talk, user

pytestmark = pytest.mark.slow

BOOKING = {
    "type": "object",
    "properties": {
        "seat": {"$ref": "#/$defs/seat"},
        "bags": {"type": "integer", "minimum": 0, "maximum": 3},
        "note": TEXT,
    },
    "required": ["seat", "bags"],
    "additionalProperties": False,
    "$defs": {"seat": {"type": "string", "pattern": "^[1-9][A-F]$"}},
}
BOOK = Tool("book", "Book a seat.", BOOKING, strict=True, path="tools[1]")
GOOD, BAD = (
    ("book", {"seat": "4C", "bags": 1, "note": "a </ b"}),
    ("book", {"seat": "4C", "bags": 9}),
)
LOOSE = ("read", {"anything": [1], "path": "a"})
SOUND = ("read", {"path": "a"})


@functools.cache
def vocabulary(family):
    processor = family_processor(family)
    return LLTokenizer(
        processor.tokenizer.backend.to_str(), eos_token=min(processor.defaults.stop_tokens)
    )


def grammar(family, **fields):
    fields = {"tools": [READ, BOOK], "thinking": False} | fields
    generation = Talk(family).pipeline.prepare(
        "id", [Conversation([user("Go.")], **fields)], Settings()
    )
    return generation.replies[0].request.grammar


def compiled(family, **fields):
    return compile_grammar(vocabulary(family), grammar(family, **fields))


def judge(family, **fields):
    """Says whether the masks let a text through, token by token, and then let the reply end."""
    start = compiled(family, **fields)
    assert not start.is_error(), start.get_error()

    def allows(text):
        matcher = start.deep_copy()
        for token in [
            *family_processor(family).tokenizer.encode(text),
            vocabulary(family).eos_token,
        ]:
            if not matcher.compute_logit_bias()[token]:
                return False
            assert matcher.consume_token(token), matcher.get_error()
        return True

    return allows


def written(family, *calls):
    if family == "gemma4":
        calls = [(name, dict(sorted(given.items()))) for name, given in calls]
    text = family_processor(family).chat.traits.tool_parser.write(calls)
    # Where parameters have tags, a constrained string is JSON.
    text = text.replace('"true">4C', '"false">"4C"').replace('<|"|>4C<|"|>', '"4C"')
    return re.sub(r"(>\n?)4C", r'\1"4C"', text)


@pytest.mark.parametrize("family", [*NAMES, *UNTYPED])
def test_every_tool_choice(family):
    good, bad, loose = (written(family, each) for each in (GOOD, BAD, LOOSE))
    both, unknown = written(family, GOOD, LOOSE), written(family, ("other", {}))
    lead = "" if family == "llama3" else "Let me see.\n"
    texts = ["Hello <b> [x]\n", good, lead + good, lead + bad, loose, both, unknown]

    def allowed(*choice, **more):
        return [*map(judge(family, tool_choice=ToolChoice(*choice, **more)), texts)]

    assert allowed("auto") == [True, True, True, False, True, True, False]
    # A call without an opener is JSON like any other, and is then not read as a call.
    assert allowed("none") == [True, *[not lead] * 6]
    assert allowed("auto", ["book"]) == [True, True, True, False, False, False, False]
    assert allowed("auto", parallel=False) == [True, True, True, False, True, False, False]
    assert not allowed("required")[4]  # A required call follows its schema, strict or not.
    texts[4:6] = written(family, SOUND), written(family, GOOD, SOUND)
    assert allowed("required") == [False, True, not lead, False, True, True, False]
    assert allowed("required", ["read"]) == [False, False, False, False, True, False, False]


@pytest.mark.parametrize("family", [*NAMES, *UNTYPED])
def test_whatever_the_grammar_allows_is_read_as_a_valid_call(family):
    schema = BOOKING | {"properties": BOOKING["properties"] | {"note": {"enum": ["<a>", 'b"\n']}}}
    fields = {"tools": [replace(BOOK, parameters=schema)], "tool_choice": ToolChoice("required")}
    start = compiled(family, **fields)
    talk, random = Talk(family), np.random.default_rng(4)
    for _ in range(12):
        matcher, ids = start.deep_copy(), []
        while not matcher.is_accepting() or (len(ids) < 200 and not matcher.is_stopped()):
            mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
            ids.append(int(random.choice(np.flatnonzero(mask))))
            assert matcher.consume_token(ids[-1]), matcher.get_error()
            assert len(ids) < 2000, "the grammar lets free text through"
        whole = talk.ask([user("Go.")], *ids, thinking=False, **fields).whole
        assert (whole.finish, whole.text) == ("tool_calls", "")
        for call in whole.calls:
            jsonschema.validate(json.loads(call.arguments), schema)


@pytest.mark.parametrize("family", ["gemma4", "lfm2"])
def test_commas_stand_only_between_the_parameters_that_are_given(family):
    properties = {"a": TEXT, "b": {"type": "boolean"}, "c": {"enum": ["x", "y"]}, "d e": {}}
    whole = {"a": "'\"", "b": True, "c": "y", "d e": [{"k": None}, -1.5]}
    for required in ([], ["b"]):
        tool = Tool("f", "", {"properties": properties, "required": required}, strict=True)
        allows = judge(family, tools=[tool], tool_choice=ToolChoice("required"))
        for keys in (keys for size in range(5) for keys in combinations(whole, size)):
            text = written(family, ("f", {key: whole[key] for key in keys}))
            assert allows(text) == ({*required} <= {*keys})
        good = written(family, ("f", {"b": False, "c": "x"}))
        assert not allows(good.replace(",", ""))
        assert not allows(good.replace("x", "z"))


def test_glm_may_break_lines_before_its_reasoning_and_tags():
    allows = judge("glm-4.5", tool_choice=ToolChoice("required"), thinking=None)
    call = re.sub("(<arg_|</tool_call)", r"\n\1", written("glm-4.5", GOOD))
    assert allows(f"\n<think>Hm.</think>\n{call}\n{call}")


def test_granites_other_opener_is_no_way_around_the_schema():
    allows = judge("granite")
    good, bad = (written("granite", c).replace("<|tool_call|>", "<tool_call>") for c in (GOOD, BAD))
    assert (allows(good), allows(bad)) == (True, False)


@pytest.mark.parametrize("family", [*NAMES, *UNTYPED])
def test_forbidding_calls_bans_no_ordinary_character(family):
    allows = judge(family, tool_choice=ToolChoice("none"))
    assert all(map(allows, ['{"name": "Ada"}', " [1]", "<b>", "If a <b"]))
    openers = family_processor(family).chat.traits.tool_parser.openers
    assert not any(allows(lead + opener) for opener in openers for lead in ("", "So:\n"))


def test_tools_that_are_not_strict_cost_nothing():
    odd = Tool("odd", "", {"properties": {"a": {"uniqueItems": True, "pattern": "(?=x)"}}})
    assert grammar("qwen", tools=[READ, odd]) is None
    assert "uniqueItems" not in grammar("qwen", tools=[odd, BOOK])


@pytest.mark.parametrize(
    ("format_", "good", "bad"),
    [
        (JsonSchema(), '{"a": [1]}', "[1]"),
        (JsonSchema(), '{\n  "a":1\n}', "{" + " " * 200 + "}"),
        (JsonSchema(BOOKING), '{"seat":"4C","bags":0}', '{"seat":"4Z","bags":0}'),
        (Regex(r"\d+/\w"), "12/a", "12/a "),
        (Grammar('start: "yes" | "no"'), "no", "maybe"),
        (Grammar('root ::= "a" [0-9]+'), "a12", "a"),
    ],
)
def test_formats_leave_reasoning_free(format_, good, bad):
    allows = judge("smollm2", tools=[], format=format_)
    assert (allows(good), allows(bad)) == (True, False)
    thought = "Say { or </b>?\n</think>\n\n"
    allows = judge("dsml", tools=[], format=format_, thinking=True)
    assert [allows(thought + good), allows(thought + bad), allows(good)] == [True, False, False]
    allows = judge("qwen", tools=[], format=format_, thinking=None)
    assert [allows(f"<think>{thought}{good}"), allows(f"<think>{thought}{bad}")] == [True, False]
    assert allows(good)


def test_a_format_beside_tools():
    allows = judge("smollm2", format=JsonSchema())
    assert [*map(allows, ["{}", written("smollm2", GOOD), "Hello"])] == [True, True, False]
    text = json.dumps({"example": '<tool_call>{"name"'}).replace("\\", "")
    said = Talk().ask([user("Go.")], text + ': "read"}', tools=[READ], format=Regex(".*"))
    assert (said.whole.text, said.whole.calls) == (text + ': "read"}', [])


@pytest.mark.parametrize(
    ("part", "path"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "minLength": 1, "pattern": "(?=a)"}, "pattern"),
        (
            {"type": "array", "items": {"anyOf": [TEXT, {"not": {"const": 1}}]}},
            "items.anyOf[1].not",
        ),
        ({"type": "text"}, "type"),
        ({"$ref": "#/$defs/absent"}, "$ref"),
        ({"type": "object", "propertyNames": {"not": {"const": "a"}}}, "propertyNames"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_named_to_the_keyword(part, path):
    schema = BOOKING | {"properties": BOOKING["properties"] | {"extra": part}}
    with pytest.raises(RequestError) as error:
        compiled("qwen", tools=[EDIT, replace(BOOK, parameters=schema)])
    assert error.value.field == f"tools[1].parameters.properties.extra.{path}"
    message = str(error.value)
    assert all(word in message for word in ("'book'", "extra", repr(path.split(".")[-1])))
    assert "\n" not in message
    with pytest.raises(RequestError) as error:
        compiled("qwen", format=JsonSchema(schema, "text.format"))
    assert error.value.field == f"text.format.properties.extra.{path}"


def test_dsml_cannot_enforce_what_spans_parameters():
    tool = replace(BOOK, parameters=BOOKING | {"minProperties": 3})
    assert compiled("qwen", tools=[replace(BOOK, parameters={"minProperties": 1})])
    with pytest.raises(RequestError, match="'book': the keyword 'minProperties'"):
        compiled("dsml", tools=[tool])


@pytest.mark.parametrize(
    "format_", [Regex("(a"), Regex("(?<=a)b"), Grammar("start: nothing"), Grammar("root ::= (")]
)
def test_a_bad_pattern_or_grammar_is_refused_in_one_line(format_):
    with pytest.raises(RequestError, match=r"\Athe \w+ cannot be enforced: .+\Z") as error:
        compiled("smollm2", format=format_)
    assert error.value.field == format_.path


def test_strict_arguments_must_be_an_object():
    with pytest.raises(RequestError, match="'book': the keyword 'type'"):
        compiled("qwen", tools=[replace(BOOK, parameters={"type": "array"})])


@pytest.mark.parametrize("family", ["granite", "dsml"])
def test_many_strict_tools(family):
    tools = [
        replace(BOOK, name=f"book{n}", parameters=BOOKING | {"title": str(n)}) for n in range(128)
    ]
    allows = judge(family, tools=tools)
    assert allows("Sure.\n" + written(family, ("book127", GOOD[1]), ("book1", GOOD[1])))
    assert not allows("Sure.\n" + written(family, ("book127", BAD[1])))


@pytest.mark.parametrize("family", ["qwen-coder", "glm-4.7", "dsml", "gemma4", "lfm2"])
def test_a_held_call_keeps_the_models_own_spelling_of_strings(family):
    properties = {
        "a": {"anyOf": [TEXT, {"type": "null"}], "default": None},
        "b": {"$ref": "#/$defs/version"},
        "c": {"type": ["string", "null"], "enum": ["x", "xy", "", None]},
        "d": {"description": "Anything."},
        "e": {"const": "\x7f"},
    }
    schema = {"properties": properties, "$defs": {"version": {"enum": ["3.9", "3.10"]}}}
    fields = {"tools": [Tool("f", "", schema)], "tool_choice": ToolChoice("required")}
    allows, talk = judge(family, **fields), Talk(family)
    for given in (
        {"a": 'say "7"', "b": "3.10", "c": "xy", "d": "words", "e": "\x7f"},
        {"a": None, "c": None, "d": [1]},
        {"a": "7", "c": ""},
    ):
        text = written(family, ("f", given))
        assert allows(text), text
        [call] = talk.ask([user("Go.")], text, thinking=False, **fields).whole.calls
        assert json.loads(call.arguments) == given
    for given in ({"b": "3.1"}, {"b": None}, {"c": "y"}):
        assert not allows(written(family, ("f", given)))


@pytest.mark.parametrize(
    "properties", [{f"{n}": {} for n in range(2000)}, {"a": {"enum": [*map(str, range(30_000))]}}]
)
def test_a_required_call_to_a_huge_tool_has_free_arguments(properties):
    huge = Tool("f", "", {"properties": properties})
    assert [tool.strict for tool in as_required({"f": huge, "read": READ}).values()] == [
        False,
        True,
    ]


@pytest.mark.parametrize("choice", [ToolChoice(), ToolChoice("auto", ["book"])])
def test_llama_may_answer_in_json_beside_held_calls(choice):
    allows, talk = judge("llama3", tool_choice=choice), Talk("llama3")

    def said(text):
        assert allows(text), text
        whole = talk.ask([user("Go.")], text, tools=[READ, BOOK], tool_choice=choice).whole
        return whole.text, [(call.name, json.loads(call.arguments)) for call in whole.calls]

    good, bad = written("llama3", GOOD), written("llama3", BAD)
    unheld = bad.replace("parameters", "arguments")
    for text in ('{"legs": 0}', '{"name": "Ada", "age": 3}', '{"name": "book"}', unheld):
        assert said(text) == (text, [])
    for old, new in [("", ""), ('": "book", ', '":"book",'), ('{"n', '{"type": "function", "n')]:
        assert said(good.replace(old, new)) == ("", [GOOD])
        assert not allows(bad.replace(old, new))
    assert not allows("\n" + bad)
