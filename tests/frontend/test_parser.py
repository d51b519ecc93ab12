# ruff: noqa: RUF001 (DeepSeek's control tokens are spelled with full-width bars)

import json
import re
from itertools import groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rorqual.frontend.conversation import Tool, ToolChoice
from rorqual.frontend.reply_parser import ReplyParser, ReplySpec
from rorqual.frontend.tool_parsers.sink import HELD_CHARACTERS
from rorqual.prompt.parts import CallArguments, CallEnd, CallStart, Reasoning, Text
from tests.frontend.families import NAMES, family_processor
from tests.frontend.talk import EDIT, READ, Talk, user

pytestmark = pytest.mark.slow

TOOLS = [READ, EDIT]
A, B = '{"path": "a"}', '{"path": "b", "new": "  x\\n"}'
DSML = (
    '<｜DSML｜ calls>\n<｜DSML｜ invoke name="read">\n'
    '<｜DSML｜ parameter name="path" string="true">a</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n'
    '<｜DSML｜ invoke name="edit">\n'
    '<｜DSML｜ parameter name="path" string="false">"b"</｜DSML｜ parameter>\n'
    '<｜DSML｜ parameter name="new" string="true">  x\n</｜DSML｜ parameter>\n'
    "</｜DSML｜ invoke>\n</｜DSML｜ calls>"
)


def call(name, arguments, key="arguments"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def hermes(*calls):
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in calls)


def deepseek(*calls):
    listed = "\n".join(f"<｜tool▁call▁begin｜>{each}<｜tool▁call▁end｜>" for each in calls)
    return f"<｜tool▁calls▁begin｜>{listed}<｜tool▁calls▁end｜>"


def tagged(name, **texts):
    parameters = "".join(
        f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def gemma(*calls):
    return "".join(f"<|tool_call>call:{each}<tool_call|>" for each in calls).replace("`", '<|"|>')


def glm(name, gap="", **texts):
    tags = (f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>{gap}" for k, v in texts.items())
    return f"<tool_call>{name}{gap}{''.join(tags)}</tool_call>"


def pythonic(*calls):
    return f"<|tool_call_start|>[{', '.join(calls)}]<|tool_call_end|>"


FENCED_EDIT = f"function<｜tool▁sep｜>edit\n```json\n{B}\n```"
BOTH = call("read", A), call("edit", B)
TWO_CALLS = [
    ("smollm2", hermes(*BOTH)),
    ("qwen", hermes(*BOTH)),
    ("granite", f"<|tool_call|>[{', '.join(BOTH)}]"),
    ("granite", f'<tool_call>[{{"arguments": {A}, "name": "read"}}, {BOTH[1]}]'),
    ("llama3", f"{call('read', A, 'parameters')}; {call('edit', B, 'parameters')}"),
    ("llama3", f"<|python_tag|>{call('read', A, 'parameters')}\n{BOTH[1]}"),
    ("mistral", f'[TOOL_CALLS] [{BOTH[0][:-1]}, "id": "abcdefghi"}}, {BOTH[1]}]'),
    ("mistral-named", f"[TOOL_CALLS]read[CALL_ID]abcdefghi[ARGS]{A}[TOOL_CALLS]edit[ARGS]{B}"),
    ("dsml", "</think>\n\n" + DSML),
    ("deepseek-v3", deepseek(f"function<｜tool▁sep｜>read\n```json\n{A}\n```", FENCED_EDIT)),
    ("deepseek-v3.1", deepseek(f"read<｜tool▁sep｜>{A}", f"edit<｜tool▁sep｜>{B}")),
    ("qwen-coder", tagged("read", path="a") + "\n" + tagged("edit", path="b", new="  x\n")),
    ("gemma4", gemma("read{path:`a`}", "edit{path:`b`,new:`  x\n`}")),
    ("glm-4.5", glm("read", "\n", path="a") + "\n" + glm("edit", "\n", path="b", new="  x\n")),
    ("glm-4.7", glm("read", path="a") + glm("edit", path="b", new="  x\n")),
    ("lfm2", pythonic('read(path="a")', r"edit(path='b', new='  x\n')")),
    ("smollm3", hermes(*BOTH)),
    ("nemotron", f"<TOOLCALL>[{', '.join(BOTH)}]</TOOLCALL>"),
]


def reply(family, *script, settings=None, tools=TOOLS, **fields):
    return Talk(family).ask([user("Go.")], *script, settings=settings, tools=tools, **fields).whole


def made(whole):
    return [(each.name, each.arguments) for each in whole.calls]


def parse(family, pieces, truncated=False):
    """The parts with their neighbours joined and without their random ids, and if cut off."""
    chat = family_processor(family).chat
    start = "reasoning" if family == "dsml" else "either"
    tools = {tool.name: tool for tool in TOOLS}
    parser = ReplyParser(
        ReplySpec(chat.markup, chat.traits.thinking, start, chat.traits.tool_parser, tools)
    )
    parts = [part for piece in pieces for part in parser.add(piece)]
    parts += parser.close(truncated=truncated)
    joined = []
    for kind, group in groupby(parts, type):
        texts = [p.call.name + p.call.arguments if hasattr(p, "call") else p.text for p in group]
        assert all(texts)
        joined.append((kind, "".join(texts)))
    return joined, parser.cut_off


@pytest.mark.parametrize(("family", "text"), TWO_CALLS)
def test_parallel_calls_in_each_syntax(family, text):
    whole = reply(family, text)
    assert (made(whole), whole.text, whole.finish) == ([("read", A), ("edit", B)], "", "tool_calls")
    assert [type(part) for part in whole.parts] == [CallStart, CallArguments, CallEnd] * 2
    assert [part.index for part in whole.parts] == [0, 0, 0, 1, 1, 1]
    assert whole.parts[0].call.id == whole.calls[0].id < whole.calls[1].id


@pytest.mark.parametrize(("family", "text"), TWO_CALLS)
def test_a_reply_cut_anywhere_shows_no_broken_call_and_no_markup(family, text):
    text = family_processor(family).chat.markup.as_parsed(text)
    begun = text.index("path") if family == "llama3" else text.index("read")
    for end in range(begun, text.rindex("x") + 1):
        parts, cut_off = parse(family, [text[:end]], truncated=True)
        ends = [each for kind, each in parts if kind is CallEnd]
        assert ends in ([], ["read" + A])
        assert cut_off or ends
        # All that may be left as text is the beginning of a plain opener.
        assert all("<tool_call>".startswith(each) for kind, each in parts if kind is Text)


@pytest.mark.parametrize(("family", "text"), TWO_CALLS)
@settings(max_examples=60)
@given(data=st.data())
def test_every_chunking_gives_the_same_parts(family, text, data):
    words = re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|.", "<think>a\n</think>\nb\n" + text, re.DOTALL)
    words = words[data.draw(st.sampled_from([0, 5, 7])) :]
    noise = st.sampled_from([*words, "", "\\", "\n", "😸", "<", "<tool_", "null"])
    for place, word in data.draw(st.lists(st.tuples(st.integers(0, 99), noise), max_size=3)):
        words[place % len(words)] = word
    text = family_processor(family).chat.markup.as_parsed("".join(words))
    text, truncated = data.draw(
        st.just((text, False))
        | st.tuples(st.integers(0, 400).map(lambda n: text[:n]), st.just(True))
    )
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    chunks = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    parts, cut_off = whole = parse(family, [text], truncated)
    assert parse(family, chunks, truncated) == parse(family, text, truncated) == whole

    kinds = "".join(
        {Reasoning: "r", Text: "t", CallStart: "(", CallEnd: ")"}.get(k, "a") for k, _ in parts
    )
    assert re.fullmatch(r"r?(t|\(a\))*" + (r"(\(a?)?" if cut_off else ""), kinds)
    "".join(each for _, each in parts).encode()  # No stand-in for a token is left.


@pytest.mark.parametrize("family", NAMES)
@settings(max_examples=40)
@given(
    arguments=st.dictionaries(
        st.text("abc_", min_size=1),
        st.recursive(
            st.text('ab "\\\n{}]<>&/😸\x01') | st.integers() | st.booleans() | st.none(),
            lambda inner: st.lists(inner) | st.dictionaries(st.text("k}"), inner),
            max_leaves=4,
        ),
        max_size=3,
    )
)
def test_a_tool_parser_reads_what_it_writes(family, arguments):
    chat = family_processor(family).chat
    text = chat.markup.as_parsed(chat.traits.tool_parser.write([("edit", arguments)] * 2))
    parts, _ = parse(family, text)
    for kind in (CallArguments, CallEnd):
        read = [json.loads(each.removeprefix("edit")) for k, each in parts if k is kind]
        assert [list(each.items()) for each in read] == [list(arguments.items())] * 2


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "string", "minLength": 1}, '"a"\n', '"a"\n'),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, {"a": null}]', [1, {"a": None}]),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        (True, "7.5", 7.5),
    ],
)
@pytest.mark.parametrize(("family", "write"), [("qwen-coder", tagged), ("glm-4.7", glm)])
def test_a_tagged_value_has_the_type_that_its_schema_gives(family, write, schema, text, value):
    tool = Tool("f", "", {"type": "object", "properties": {"x": schema}})
    [made_call] = reply(family, write("f", x=text), tools=[tool]).calls
    assert made_call.arguments == json.dumps({"x": value})


@pytest.mark.parametrize(
    ("family", "text", "arguments"),
    [
        ("gemma4", gemma("read{}"), {}),
        ("gemma4", gemma('read{ a b : `"\\n},` , `c:`:None,}'), {"a b": '"\\n},', "c:": None}),
        ("gemma4", gemma('read{a:[{b:-1.5e3},"\\n"]}'), {"a": [{"b": -1500}, "\n"]}),
        ("glm-4.7", glm("read"), {}),
        ("lfm2", pythonic("read()"), {}),
        ("lfm2", pythonic("\nread( a = {'b': [True, null,]}, )", ""), {"a": {"b": [True, None]}}),
        ("lfm2", pythonic(r"read(a='\'\"\x41\u00e9\U0001f638\d\u12')"), {"a": "'\"Aé😸\\d\\u12"}),
        ("lfm2", pythonic('read(a="it\'s\n)]")'), {"a": "it's\n)]"}),
        ("lfm2", "<|tool_call_start|>[read(a=1)<|tool_call_end|>", {"a": 1}),
    ],
)
def test_literals_become_json(family, text, arguments):
    whole = reply(family, text)
    assert ([json.loads(each.arguments) for each in whole.calls], whole.text) == ([arguments], "")


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("gemma4", gemma("read{path:a}")),
        ("gemma4", gemma("read{path:1 2}")),
        ("gemma4", gemma("read{path:`a,new:1}")),
        ("gemma4", gemma("read{path:" + "[" * 2000 + "]" * 2000 + "}")),
        ("glm-4.7", "<tool_call>read<arg_key>path</arg_key>a</tool_call>"),
        ("glm-4.7", "<tool_call>read<arg_key>path</arg_key><arg_value>a"),
        ("lfm2", pythonic("read('a')")),
        ("lfm2", pythonic("read(path=1+2)")),
        ("lfm2", pythonic("read(path=open('a'))")),
        ("lfm2", pythonic("read(path='it's')")),
        ("lfm2", pythonic("read(path='a')b')")),
    ],
    ids=lambda text: text[:50],
)
def test_what_is_no_literal_makes_no_call(family, text):
    whole = reply(family, text)
    assert (whole.calls, whole.text, whole.finish) == ([], text, "stop")


def test_gemmas_channel_is_reasoning():
    whole = reply("gemma4", "<|channel>thought\nHm.\n<channel|>Look." + gemma("read{path:`a`}"))
    assert (whole.reasoning, whole.text, made(whole)) == ("Hm.", "Look.", [("read", A)])
    assert reply("gemma4", "<|channel>thought\n<channel|>Yes.").parts == [Text("Yes.")]


def test_text_and_long_arguments_are_passed_on_as_they_come():
    long = "b" * HELD_CHARACTERS
    pieces = ["Look.\n<tool_", 'call>\n{"name": "edit", "arguments": {"new": "a', long, "cd"]
    chat = family_processor("smollm2").chat
    parser = ReplyParser(ReplySpec(chat.markup, tool_parser=chat.traits.tool_parser))
    first, second, (start, third), fourth = map(parser.add, pieces)
    assert (first, second, type(start)) == ([Text("Look.")], [], CallStart)
    assert "".join(part.text for part in (third, *fourth)) == f'{{"new": "a{long}c'


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        (call("read", json.dumps(A)), A),
        (call("read", "null"), "{}"),
        ('{"name": "read"}', "{}"),
        ('{"type": "function", "name": "read", "parameters": {}}', "{}"),
        (call("read", A)[:-1], A),
        (call("read", '{"path":"\\d\n"}'), '{"path":"\\\\d\\n"}'),
        (call("read", '{"path": "</tool_call><think>"}'), '{"path": "</tool_call><think>"}'),
    ],
)
def test_slips_are_repaired_where_the_intent_is_clear(written, arguments):
    whole = reply("qwen", hermes(written))
    assert (made(whole), whole.text) == ([("read", arguments)], "")


@pytest.mark.parametrize("arguments", ['{"path": a}', '{"path": "a",,}', '{"path": NaN}', "[1]"])
def test_a_call_with_broken_arguments_is_never_finished(arguments):
    whole = reply("qwen", text := hermes(call("read", arguments)))
    assert (whole.parts, whole.finish) == ([Text(text)], "stop")


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("smollm2", "Write <tool_call> and then JSON.\n\n"),
        ("smollm2", "The tag is <tool_call>"),
        ("smollm2", "\n a <tool_"),
        ("qwen", 'See:\n<tool_call>\n{"colour": 1}'),
        ("llama3", ' {"name": "Ada", "parameters": {}}'),
        ("llama3", '{"path": "a"} and more'),
        ("llama3", "{"),
        ("glm-4.7", "Write <tool_call> and then a name."),
    ],
)
def test_what_is_no_call_stays_text(family, text):
    whole = reply(family, text)
    assert (whole.parts, whole.finish) == ([Text(text)], "stop")


def test_without_tools_markup_is_text():
    assert reply("smollm2", hermes(BOTH[0]), tools=[]).parts == [Text(hermes(BOTH[0]))]


def test_text_around_calls():
    whole = reply("qwen", f"First.\n\n{hermes(BOTH[0])}\n\nThen.")
    assert (whole.text, made(whole)) == ("First.\nThen.", [("read", A)])
    assert reply("dsml", "</think>First.\n\n" + DSML + "dropped").text == "First."


def test_reasoning():
    said = Talk("qwen").ask([user("Go.")], "<think>\nHm,\n\nso.\n</think>\n\nYes.</think>\n")
    assert said.whole.parts == [Reasoning("Hm,\n\nso."), Text("Yes.\n")]
    ids = [token.id for token in said.whole.tokens]
    assert (
        said.reasoning_tokens == ids.index(family_processor("qwen").chat.markup.ids["</think>"]) + 1
    )
    assert reply("dsml", "Hm.</think>Yes.").parts == [Reasoning("Hm."), Text("Yes.")]
    assert reply("dsml", "Yes.", thinking=False).parts == [Text("Yes.")]
    assert reply("qwen", "Use <think> tags.").parts == [Text("Use <think> tags.")]


def test_only_the_token_is_a_marker():
    whole = reply("dsml", "a </th", "ink> b</think>c <｜DS", "ML｜ calls>")
    assert whole.parts == [Reasoning("a </think> b"), Text("c <｜DSML｜ calls>")]


def test_calls_end_reasoning_unless_an_answer_follows():
    whole = reply("dsml", "Hm.\n\n" + DSML)
    assert (whole.reasoning, len(whole.calls)) == ("Hm.", 2)
    whole = reply("qwen", f"<think>{hermes(BOTH[0])}</think>No.")
    assert whole.parts == [Reasoning(hermes(BOTH[0])), Text("No.")]


def test_stop_strings_count_in_the_text_alone():
    script = f"<think>path</think>pat{hermes(BOTH[0])}"
    whole = reply("qwen", script, settings={"stop": "path"})
    assert (whole.reasoning, whole.text, made(whole)) == ("path", "pat", [("read", A)])
    whole = reply("qwen", "the path " + hermes(BOTH[0]), settings={"stop": ["zzz", "path"]})
    assert (whole.parts, whole.finish, whole.stop_string) == ([Text("the ")], "stop", "path")


def test_one_call_at_most_needs_no_grammar():
    choice = ToolChoice(parallel=False)
    said = Talk("qwen").ask([user("Go.")], hermes(*BOTH), tools=TOOLS, tool_choice=choice)
    assert (made(said.whole), said.whole.finish) == ([("read", A)], "tool_calls")
    assert said.grammar is None


def test_custom_tools_and_namespaces():
    tools = [Tool("patch", custom=True), Tool("query", namespace="db")]
    script = hermes(call("patch", '{"input": "-a\\n+\\"b\\""}'), call("db::query", "{}"))
    whole = reply("qwen", script, tools=tools)
    patch, query = whole.calls
    assert (patch.custom, patch.arguments, whole.parts[1].text) == (True, '-a\n+"b"', '-a\n+"b"')
    assert (query.namespace, query.name) == ("db", "query")


@pytest.mark.parametrize(
    ("written", "path"),
    [
        (r'{"path": "C:\users\u"}', r"C:\users\u"),
        (r'{"path": "\ufeed\ufee\u00e9"}', "\ufeed\\ufee\xe9"),
        (r'"{\"path\": \"a\ud83d\"}"', "a\ufffd"),  # As a string, with half a pair.
    ],
)
def test_broken_unicode_escapes_are_repaired(written, path):
    text = hermes(call("read", written))
    parts, cut_off = whole = parse("smollm2", [text])
    assert (json.loads(dict(parts)[CallArguments]), cut_off) == ({"path": path}, False)
    assert parse("smollm2", text) == whole
