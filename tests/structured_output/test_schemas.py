"""What is enforced of a JSON Schema, judged by the `jsonschema` package."""

import datetime
import decimal
import enum
import fractions
import json
import random
import re
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLTokenizer

from rorqual.core.errors import RequestError
from rorqual.frontend.conversation import Conversation, JsonSchema, Message, Tool, ToolChoice
from rorqual.frontend.grammars import schemas
from rorqual.frontend.grammars.replies import text_grammar
from rorqual.frontend.settings import Settings
from rorqual.structured_output.compiler import compile_grammar
from tests.frontend.families import bytewise_processor
from tests.scripted import ScriptedService
from tests.server.dsml import calls

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
# Written by Zod 4's `toJSONSchema`, and for Zod 3 by `zod-to-json-schema`, of `z.object({v})`.
ZOD = json.loads(Path(__file__).with_name("zod.json").read_text())
PROCESSOR = bytewise_processor("dsml")
END = min(PROCESSOR.defaults.stop_tokens)
VOCABULARY = LLTokenizer(PROCESSOR.tokenizer.backend.to_str(), eos_token=END)


class Compiled:
    def __init__(self, grammar):
        self.unenforced = []
        self._start = compile_grammar(VOCABULARY, grammar, self.unenforced.extend)

    def allows_text(self, text):
        matcher, ids = self._start.deep_copy(), PROCESSOR.tokenizer.encode(text)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def allows(self, value):
        return self.allows_text(json.dumps(value))


def compiled(schema, strict=False):
    return Compiled(text_grammar(JsonSchema(schema, "s", strict)))


def required_call(*tools):
    """Compile for a model that writes each parameter by itself."""
    choice, messages = ToolChoice("required"), [Message("user", "hi")]
    chat = Conversation(messages, tools=tools, tool_choice=choice, thinking=False)
    pipeline = ScriptedService(processor=PROCESSOR, max_context=1 << 16).pipeline()
    return Compiled(pipeline.prepare("id", [chat], Settings()).replies[0].request.grammar)


def holding(**properties):
    return {"type": "object", "properties": properties}


VALUES = [None, True, 0, 1.5, "", "a", "ab", [], [1], [1, 1], [1, "a"], {}, {"a": 1}, {"b": 1}]
VALUES += [{"a": "x"}, {"a": 1, "b": 1}, {"ab": 1}, {"A": 1}, {"": 1}, {"a": {"a": {}}}]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "format": "path", "contentEncoding": "binary", "deprecated": True},
        {"type": "string", "uniqueItems": True, "discriminator": {}, "x-mine": {"not": 1}},
        {"$schema": "https://example.invalid/mine", "type": "string"},
        {"propertyNames": TEXT, "additionalProperties": NUMBER},
        {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": NUMBER},
        {"propertyNames": {"$ref": "#/$defs/k"}, "$defs": {"k": {"type": "string", "const": "a"}}},
        {"propertyNames": {"pattern": "^[a-z]+$"}, "properties": {"A": NUMBER}},
        {"propertyNames": {"minLength": 1, "maxLength": 1}},
        {"propertyNames": False},
        {"uniqueItems": False, "if": TEXT, "dependencies": {}, "contains": TEXT, "minContains": 0},
        {"uniqueItems": True, "maxItems": 1.0},
        holding(a={"not": {}}),
        {"not": {"type": ["number", "null"]}},
        {"not": {"required": ["a", "b"]}},
        holding(a={}, b={}) | {"dependentRequired": {"a": ["b"]}},
        holding(a={}, b={}) | {"dependentSchemas": {"b": holding(a=TEXT)}},
        holding(a=NUMBER) | {"unevaluatedProperties": False},
        {"prefixItems": [NUMBER], "unevaluatedItems": TEXT},
        holding(a={"$ref": "#"}),
        holding(a=NUMBER, b={"$ref": "#/properties/a"}),
        holding(a={"$ref": "#n"}) | {"$defs": {"x": {"$anchor": "n", **NUMBER}}},
        holding(a={"$ref": "n.json"}) | {"$id": "urn:x", "$defs": {"x": {"$id": "n.json", **TEXT}}},
        {"type": "string", "$defs": {"unused": {"uniqueItems": True, "$ref": "#/nowhere"}}},
        {"anyOf": [TEXT, NUMBER], "oneOf": [{"const": "a"}, {"const": 0}]},
    ],
)
def test_what_can_be_said_in_other_words_is_enforced_exactly_even_when_strict(schema):
    grammar, validator = compiled(schema, strict=True), jsonschema.Draft202012Validator(schema)
    assert [v for v in VALUES if grammar.allows(v)] == [v for v in VALUES if validator.is_valid(v)]


LOOP = {"$defs": {"n": holding(a={"$ref": "#/$defs/n", "required": ["b"]})}, "$ref": "#/$defs/n"}
EITHER = [{"required": ["a"]}, {"required": ["b"]}]


@pytest.mark.parametrize(
    ("part", "lost", "kept", "refused"),
    [
        ({"pattern": r"^(?!\.)(?!.*(\.\.))[a-z.]+\b$"}, ["pattern"], "..", "A"),
        ({"pattern": r"^[(?=](?<=\()x$"}, ["pattern"], "=x", "x"),
        ({"pattern": r"(a)\1", "maxLength": 2}, ["pattern"], "zz", "aaa"),
        ({"type": "string", "format": "uri", "pattern": "^@a$"}, ["format"], "@a", "a:b"),
        ({"items": NUMBER, "uniqueItems": True}, ["uniqueItems"], [1, 1], ["a"]),
        ({"oneOf": EITHER}, ["oneOf"], {"a": 1, "b": 1}, {}),
        ({"if": TEXT, "then": {"const": "a"}, "minLength": 1}, ["if"], "b", ""),
        ({"type": "number", "minimum": 1, "maximum": 1e30}, ["maximum"], 2, 0),
        (holding(a=TEXT, b={}, c={}) | {"minProperties": 2}, ["minProperties"], {}, {"a": 1}),
        ({"$ref": "https://example.invalid/a", "type": "array"}, ["$ref"], [], 1),
        ({"type": "string", "required": True, "enum": ["a"]}, [], "a", "b"),
        (
            {"patternProperties": {"a": TEXT, "b": TEXT}, "additionalProperties": False}
            | holding(x=NUMBER),
            ["patternProperties", "additionalProperties"],
            {"a": "x"},
            {"x": "x"},
        ),
    ],
)
def test_only_what_cannot_be_enforced_is_given_up_and_named(part, lost, kept, refused):
    sound = {"oneOf": [{"type": "string", "pattern": "^x$"}, NUMBER]}
    grammar = compiled(schema := holding(v=part, w=sound) | {"required": ["v"]})
    assert grammar.unenforced == [f"s.properties.v.{keyword}" for keyword in lost]
    values = {"v": kept}, {"v": refused}, {"v": kept, "w": "x"}, {"v": kept, "w": "y"}
    assert [*map(grammar.allows, values)] == [True, False, True, False]
    if lost:
        with pytest.raises(RequestError) as refusal:
            compiled(schema, strict=True)
        assert refusal.value.field == grammar.unenforced[0]


def test_a_keyword_that_its_draft_does_not_know_constrains_nothing():
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "contains": TEXT}
    assert compiled(schema, strict=True).allows([1])


def test_a_loop_that_llguidance_cannot_close_is_opened():
    grammar = compiled(LOOP)
    assert grammar.unenforced == ["s.$defs.n.properties.a.$ref"]
    assert [*map(grammar.allows, [{"a": {"b": 1}}, {"a": {}}])] == [True, False]


@pytest.mark.parametrize(
    ("schema", "field"),
    [
        (holding(v={"type": "text"}), "s.properties.v.type"),
        (holding(v={"$ref": "#/$defs/absent"}), "s.properties.v.$ref"),
        (holding(v=5), "s.properties"),
        ({"type": "string", "minLength": 2, "maxLength": 1}, "s"),
    ],
)
def test_a_schema_at_fault_is_refused_as_a_format_but_not_as_a_tools(schema, field):
    with pytest.raises(RequestError) as refusal:
        compiled(schema)
    assert refusal.value.field == field
    tool = Tool("f", "", holding(x=schema) | {"required": ["x"]}, path="t")
    grammar = required_call(tool)
    assert grammar.unenforced[0].startswith("t.parameters")
    assert grammar.allows_text(calls(("f", {"x": {}})))


class Colour(enum.Enum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = pydantic.Field([], description="Hers.", deprecated=True)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


PYDANTIC = [
    *(Path, bytes, pydantic.UUID4, pydantic.SecretStr, pydantic.HttpUrl, pydantic.IPvAnyAddress),
    *(decimal.Decimal, fractions.Fraction, re.Pattern, datetime.timedelta, pydantic.Json[int]),
    *(dict[Colour, int], dict[uuid.UUID, int], tuple[int, str], Cat, pydantic.ByteSize),
    Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    Annotated[dict[str, int], pydantic.Field(min_length=1)],
    set[int],
]


@pytest.mark.parametrize("kind", PYDANTIC, ids=str)
def test_what_pydantic_writes_is_enforced_but_for_sets(kind):
    schema = pydantic.create_model("Model", v=(kind, ...)).model_json_schema()
    lost = [".properties.v.uniqueItems"] if kind == set[int] else []
    assert compiled(schema, strict=not lost).unenforced == [f"s{each}" for each in lost]
    tool = Tool("f", "", schema, path="t")
    assert required_call(tool).unenforced == [f"t.parameters{each}" for each in lost]


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch", "twig"] = "branch"
    parts: list[Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]]


def test_a_tagged_union_is_enforced_with_its_tag_even_if_it_is_recursive():
    grammar = compiled(Branch.model_json_schema(), strict=True)
    twig = {"kind": "twig", "parts": [{"kind": "leaf"}]}
    parts = [twig, {}, {"kind": "twig"}, twig | {"parts": [{"kind": "root"}]}]
    assert [grammar.allows(twig | {"parts": [part]}) for part in parts] == [
        True,
        False,
        False,
        False,
    ]
    overlapping = [holding(k={"enum": tags}) | {"required": ["k"]} for tags in ([1, 2], [2, 3])]
    assert compiled({"oneOf": overlapping}).unenforced == ["s.oneOf"]


def test_what_zod_writes_is_enforced_but_for_look_around_and_sets():
    lost = {name: compiled(schema).unenforced for name, schema in ZOD.items()}
    patterns = ["zod4 emoji", "zod4 duration", "zod4 hostname"]
    patterns += [f"zod{n} {name}" for n in (3, 4) for name in ("password", "word")]
    expected = {name: ["s.properties.v.pattern"] for name in patterns}
    expected["zod3 set"] = ["s.properties.v.uniqueItems"]
    assert {name: fields for name, fields in lost.items() if fields} == expected


def test_a_parameter_may_refer_to_any_part_of_its_tools_schema():
    zod = required_call(Tool("f", "", ZOD["zod3 node"], strict=True))
    tree = {"n": 1, "kids": [{"n": 2, "kids": []}]}
    assert zod.allows_text(calls(("f", {"v": tree})))
    assert not zod.allows_text(calls(("f", {"v": tree | {"kids": [1]}})))
    recursive = required_call(Tool("f", "", Cat.model_json_schema(), strict=True))
    assert recursive.allows_text(calls(("f", {"kind": "cat"})))
    assert not recursive.allows_text(calls(("f", {"kind": "x"})))
    assert not recursive.allows_text(calls(("f", {})))


def test_what_spans_parameters_is_named_where_a_model_writes_them_one_by_one():
    listed = Tool(
        "f", "", holding(a=NUMBER) | {"minProperties": 1, "propertyNames": TEXT}, path="f"
    )
    either = Tool("g", "", holding(a=NUMBER) | {"anyOf": EITHER}, path="g")
    grammar = required_call(listed, either, Tool("h", "", {"type": "object"}))
    fields = ["f.parameters.minProperties", "g.parameters.properties", "g.parameters.anyOf"]
    assert grammar.unenforced == fields
    made = [("f", {"a": 1}), ("f", {"a": []}), ("g", {"b": 1}), ("h", {"any": "thing"})]
    assert [grammar.allows_text(calls(call)) for call in made] == [True, False, True, True]
    with pytest.raises(RequestError, match="'minProperties' cannot be enforced"):
        required_call(replace(listed, strict=True))


def test_tools_that_are_not_strict_never_make_a_grammar_too_large(monkeypatch):
    monkeypatch.setattr(schemas, "_LENIENT_BYTES", 100)
    grammar = required_call(*(Tool(name, "", holding(a=NUMBER), path=name) for name in "fg"))
    assert grammar.unenforced == ["g.parameters"]
    assert [grammar.allows_text(calls((name, {"a": []}))) for name in "fg"] == [False, True]


def drawn(rng, depth, odd):
    """Draw a schema, in which a share `odd` of the keywords have values of any kind."""
    if not depth or rng.random() < 0.1:
        return rng.choice([True, False, {}, TEXT, NUMBER, {"$ref": "#/$defs/x"}])

    def one():
        return drawn(rng, depth - 1, odd)

    makers = {
        "type": lambda: rng.choice(["object", "array", "string", ["number", "object"]]),
        "enum": lambda: rng.sample(VALUES, 3),
        "required": lambda: rng.sample("ab", rng.randint(0, 2)),
        "pattern": lambda: rng.choice(["^a", "b$", "(?!a)", ""]),
        "dependentRequired": lambda: {"a": ["b"]},
        "discriminator": lambda: {"propertyName": "a"},
        "uniqueItems": lambda: True,
        "$ref": lambda: "#/$defs/x",
    }
    for make, keywords in [
        (one, "items not if then contains propertyNames additionalProperties"),
        (one, "unevaluatedProperties unevaluatedItems"),
        (lambda: [one(), one()], "allOf anyOf oneOf prefixItems"),
        (lambda: {rng.choice("ab"): one()}, "properties patternProperties dependentSchemas"),
        (lambda: rng.randint(0, 2), "minLength maxItems minProperties minimum minContains"),
    ]:
        makers |= dict.fromkeys(keywords.split(), make)
    keywords = rng.sample(sorted(makers), rng.randint(1, 4))
    return {k: rng.choice(VALUES) if rng.random() < odd else makers[k]() for k in keywords}


@pytest.mark.slow
def test_drawn_schemas_let_nothing_invalid_through_unless_they_say_so():
    rng, judged = random.Random(0), 0
    for _ in range(1500):
        schema = {"allOf": [drawn(rng, 2, 0)], "$defs": {"x": holding(a={"$ref": "#/$defs/x"})}}
        try:
            grammar = compiled(schema)
        except RequestError as refusal:
            grammar, complaint = None, str(refusal)
        if not grammar:
            assert re.search("Unsatisfiable|nothing can match", complaint), schema
        elif not grammar.unenforced:
            validator, judged = jsonschema.Draft202012Validator(schema), judged + 1
            assert all(map(validator.is_valid, filter(grammar.allows, VALUES))), schema
    assert judged > 500


@pytest.mark.slow
def test_no_schema_however_odd_keeps_a_tool_that_is_not_strict_from_being_called():
    rng = random.Random(0)
    for _ in range(300):
        schema = drawn(rng, 3, 0.3)
        schema = holding(a=drawn(rng, 2, 0.3)) | (schema if isinstance(schema, dict) else {})
        assert required_call(Tool("f", "", schema)).allows_text("Hello") is False
