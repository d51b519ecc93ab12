import functools
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rorqual.core.errors import RequestError, StartupError
from rorqual.frontend.conversation import Conversation, Message
from rorqual.frontend.templates.chat_format import ChatFormat
from rorqual.frontend.templates.template import ChatTemplate, find_templates
from rorqual.frontend.text_processor import TextProcessor
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.util.cancellation import CancelScope
from tests.checkpoints import CHAT_TEMPLATE, GRANITE_MOE, SMOLLM2_135M, write_tokenizer
from tests.frontend.families import QWEN
from tests.frontend.talk import READ, Talk
from tests.scripted import real_processor

INDENTING = ChatTemplate("{{ value | tojson(indent=4) }}", {})
CHATS = [
    [("user", "Hi")],
    [("system", "Be brief."), ("user", "  2024?\n\n1"), ("assistant", "é😸"), ("user", "")],
    [
        ("user", "> if a < b || c[0] > d: print('<b>') <"),
        ("assistant", "|"),
        ("user", "<|not_a_token|>"),
    ],
]


@functools.cache
def reference(model):
    from transformers import PreTrainedTokenizerFast

    # AutoTokenizer would replace the pre-tokenizer of tokenizer.json with its class's own.
    return PreTrainedTokenizerFast.from_pretrained(Checkpoint.open(model).folder)


def render(source, *messages, **variables):
    conversation = Conversation(messages or [Message("user", "hi")], variables)
    tokenizer = Tokenizer(real_processor().tokenizer.backend, {"bos_token": "<s>"})
    return tokenizer.decode(ChatFormat(source, tokenizer).encode(conversation, 8192).ids)


@pytest.mark.slow
@pytest.mark.parametrize("open_reply", [True, False])
@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("model", [SMOLLM2_135M, GRANITE_MOE])
def test_real_templates_give_the_ids_of_transformers(model, chat, open_reply):
    variables = {"controls": {"length": "<short> é"}, "documents": [{"text": "a doc"}]}
    expected = reference(model).apply_chat_template(
        [{"role": role, "content": content} for role, content in chat],
        add_generation_prompt=open_reply,
        return_dict=False,
        **variables,
    )
    conversation = Conversation([Message(*turn) for turn in chat], variables, open_reply)
    assert real_processor(model).encode_chat(conversation, 8192) == expected


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOLLM2_135M, GRANITE_MOE])
def test_raw_prompts_give_the_ids_of_transformers(model):
    text = "<|im_start|>a  123<|end_of_text|>\n\n1 é"
    assert real_processor(model).encode_text(text, 8192) == reference(model).encode(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "{{ data | tojson }} {{ data | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}",
        "{% for i in range(9) %}\n  {% if i == 1 %}{% continue %}{% endif %}\n"
        "  {% if i == 3 %}{% break %}{% endif %}\n{{ i }}\n{% endfor %}\n",
        "{% set x = 1 %}{% generation %}\n{% set x = 2 %}a{{ x }}{% endgeneration %}\n{{ x }}",
        "{{ strftime_now('%Y') }}{{ bos_token }}{{ eos_token }}{{ tools }}{{ undefined_thing }}",
        "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}"
        "{{ m.name is defined }}{{ 'tool_calls' in m }}{% endfor %}{{ ns.n }}",
    ],
)
def test_the_template_language_is_that_of_transformers(source):
    data = {"z": "<é>", "a": [1, None]}
    expected = reference(SMOLLM2_135M).apply_chat_template(
        [{"role": "user", "content": "hi"}], chat_template=source, tokenize=False, data=data
    )
    template = ChatTemplate(source, real_processor().tokenizer.named)
    variables = {"messages": [{"role": "user", "content": "hi"}], "data": data}
    assert template.render(variables) == expected


@pytest.mark.slow
def test_a_developer_is_the_system_unless_the_template_knows_better():
    source = "{% for m in messages %}{{ m.role }} {{ m.content }}{% endfor %}"
    assert render(source, Message("developer", "x")) == "system x"
    assert render(source + "{# 'developer' #}", Message("developer", "x")) == "developer x"


@pytest.mark.slow
def test_variables_cannot_replace_messages_or_special_tokens():
    source = "{{ bos_token }}{{ messages[0].content }}{{ mood }}"
    assert render(source, bos_token="x", messages=[], mood="!") == "<s>hi!"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ 1 + messages }}", "unsupported operand"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages[0].clear() }}", "unsafe"),
        ("{{ messages[0].__class__.__mro__ }}", "unsafe"),
        ("{{ namespace().__class__.__mro__ }}", "unsafe|no attribute"),
        ("{% for m in messages %}{{ loop._iterator.x }}{% endfor %}", "unsafe"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested too deeply"),
    ],
)
def test_a_failing_template_is_the_requests_error(source, complaint):
    with pytest.raises(RequestError, match=complaint):
        render(source)


def test_a_template_that_does_not_parse_stops_the_start():
    with pytest.raises(StartupError, match="invalid at line 2"):
        ChatTemplate("a\n{% for %}", {})


def test_where_templates_are_found(tmp_path):
    assert find_templates(tmp_path) == {}
    both = {"default": "D", "tool_use": "T"}
    named = [{"name": name, "template": source} for name, source in both.items()]
    for stored, expected in (("S", {"default": "S"}), (named, both), (both, both)):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": stored}))
        assert find_templates(tmp_path) == expected
    (tmp_path / "chat_template.jinja").write_text("F")
    assert find_templates(tmp_path) == {"default": "F"}


@pytest.mark.parametrize("in_files", [True, False])
def test_a_request_with_tools_takes_the_template_that_transformers_does(in_files, tmp_path):
    from transformers import AutoTokenizer

    write_tokenizer(tmp_path, 320)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    theirs.chat_template = {"default": CHAT_TEMPLATE, "tool_use": QWEN, "rag": "R"}
    (tmp_path / "chat_template.jinja").unlink()
    theirs.save_pretrained(tmp_path, save_jinja_files=in_files)
    talk = Talk(processor=TextProcessor.load(tmp_path, {}, {}))
    function = {"name": READ.name, "description": READ.description, "parameters": READ.schema}
    for tools, shown in (([], None), ([READ], [{"type": "function", "function": function}])):
        assert talk.text([Message("user", "Hi")], tools=tools) == theirs.apply_chat_template(
            [{"role": "user", "content": "Hi"}], shown, add_generation_prompt=True, tokenize=False
        )


@pytest.mark.slow
@given(
    value=st.recursive(
        st.text(st.characters()) | st.integers() | st.floats() | st.booleans() | st.none(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
@example(value=["\ud800", float("nan"), {}, [[]], 10**30, 1e-7])
def test_indented_json_is_pythons_to_the_byte(value):
    rendered = INDENTING.render({"value": value})
    assert rendered == json.dumps(value, indent=4, ensure_ascii=False)


@pytest.mark.parametrize(
    "source",
    [
        "{% for each in many %}{{ long }}{% endfor %}",
        "{% macro f() %}{% for each in many %}{{ long }}{% endfor %}{% endmacro %}{{ f()[:1] }}",
        "{% set s = namespace(t='') %}{% for n in many %}{% set s.t = s.t ~ long %}{% endfor %}",
        "{{ (long * (many | length))[:1] }}",
        "{{ (deep | tojson(indent=4))[:1] }}",
    ],
)
def test_variables_cannot_make_a_template_fill_the_memory(source):
    deep = functools.reduce(lambda inner, _: [inner], range(100), [0] * 100_000)
    with pytest.raises(RequestError, match="over 33554432 characters"):
        ChatTemplate(source, {}).render({"long": "x" * 2**22, "many": [0] * 20, "deep": deep})


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in many %}{% for b in many %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(depth | default(0)) }}",
    ],
)
def test_a_template_stops_when_its_time_is_up(source):
    variables = {"many": [0] * 10_000, "depth": 20}
    render_all = functools.partial(ChatTemplate(source, {}).render, variables)
    with pytest.raises(RequestError, match="seconds of processor time"):
        CancelScope(0.01).run(render_all)
