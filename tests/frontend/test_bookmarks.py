"""A follow-up turn does no work for old messages, and gives the prompt of a cold rendering."""

from dataclasses import replace
from random import Random

import jinja2
import pytest

from rorqual.frontend.conversation import Conversation, Message, Tool
from rorqual.frontend.prefix_rules.histories import Histories
from rorqual.frontend.templates import normalise, template
from rorqual.frontend.templates.bookmarks import VARIABLE, Bookmarks
from rorqual.frontend.templates.template import ChatTemplate
from rorqual.prompt.parts import ToolCall
from tests.frontend.talk import Talk

EACH = "{% for m in messages %}BODY{% endfor %}"
COUNTER = "{% set ns = namespace(n=0) %}"
COUNT = "{% set ns.n = ns.n + m.content %}"
RESUMED = [
    EACH.replace("BODY", body)
    for body in (
        "{{ loop.index }}{{ loop.first }}{{ m }}{{ loop.last }}{{ extra }}",
        "{{ loop.previtem }}{{ loop.nextitem }}",
        "{{ loop.first or messages[loop.index0 - 1] }}{{ loop.last or messages[loop.index] }}",
        "{% if m.content %}{% continue %}{% endif %}{% for n in range(2) %}{{ m }}{% endfor %}",
    )
] + [
    COUNTER + EACH.replace("BODY", COUNT + "{{ ns.n }}") + "{{ ns.n }}",
    COUNTER + "{% macro f(m) %}" + COUNT + "{{ extra }}{% endmacro %}"
    "{% if false %}{% elif true %}{% for m in messages[1:] %}{{ f(m) }}{% endfor %}{% endif %}"
    "{{ ns.n }}",
]
REPEATED = [
    EACH.replace("BODY", body)
    for body in (
        "{{ loop.revindex }}",
        "{{ loop['length'] }}",
        "{{ messages | length }}",
        "{{ messages[-1] }}",
        "{{ messages[loop.index0 - 1] }}",
        "{{ messages[loop.index0 + 2] }}",
        "{{ messages[loop.index:] }}",
    )
] + [
    "{% set n = messages | length %}" + EACH.replace("BODY", "{{ n }}"),
    "{% macro f() %}{{ messages[-1] }}{% endmacro %}" + EACH.replace("BODY", "{{ f() }}"),
    "{% macro f() %}{{ messages[-1] }}{% endmacro %}{% set g = f %}"
    + EACH.replace("BODY", "{{ g() }}"),
    "{% set all = namespace(of=messages) %}" + EACH.replace("BODY", "{{ all.of[-1] }}"),
    "{% set c = cycler(1, 2, 3) %}" + EACH.replace("BODY", "{{ c.next() }}"),
    "{% for m in messages | reverse %}{{ m }}{% endfor %}",
    "{% for m in messages if m != messages[-1] %}{{ m }}{% endfor %}",
    "{% set text %}" + EACH.replace("BODY", "{{ m }}") + "{% endset %}{{ text | length }}",
]


@pytest.fixture
def passes(monkeypatch):
    monkeypatch.setattr(template, "checkpoint", lambda: calls.append(1))
    return (calls := [])


@pytest.mark.parametrize("source", RESUMED + REPEATED)
def test_a_template_writes_what_plain_jinja_does(source, passes):
    ours, random = ChatTemplate(source, {}), Random(1)
    plain = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).from_string(source)
    variables, bookmarks, spared = {"messages": [], "extra": 1}, Bookmarks(), False
    for _ in range(60):
        messages = [*variables["messages"]]
        match (
            random.choice(["on"] * 6 + ["retry", "back", "edit", "variable"]) if messages else "on"
        ):
            case "on":
                messages += [{"content": random.randrange(4)} for _ in range(random.randint(1, 3))]
            case "back":
                del messages[-1]
            case "edit":  # To a value that Python takes for equal.
                place = random.randrange(len(messages))
                messages[place] = {"content": float(messages[place]["content"])}
            case "variable":
                variables["extra"] = random.choice([1, 1.0, True])
        variables["messages"], bookmarks = messages, Bookmarks(bookmarks.left)
        passes.clear()
        assert ours.render(variables | {VARIABLE: bookmarks}) == plain.render(variables)
        spared |= len(passes) < len(messages) / 2
    assert spared or source in REPEATED


def exchange(number):
    calls = [ToolCall(f"{number}{n}", "read", "{}") for n in "ab"]
    said = [Message("assistant", "Now."), Message("assistant", "", tool_calls=calls)]
    return [*said, *(Message("tool", c.id, tool_call_id=c.id) for c in reversed(calls))]


def test_a_follow_up_normalises_and_renders_only_its_new_messages(passes, monkeypatch):
    warm = Talk("llama3").pipeline
    cold, merged = replace(warm, _histories=Histories(size=0)), normalise._merged
    monkeypatch.setattr(normalise, "_merged", lambda turn: passes.append(1) or merged(turn))
    turns, work = [Message("user", "Go")], []
    for number in range(20):
        turns += exchange(number)
        header = Message("system", f"x-anthropic-billing-header: cch={number};\nBe brief.")
        conversation = Conversation([header, *turns])
        expected = cold.tokenize(conversation)
        passes.clear()
        assert warm.tokenize(conversation) == expected
        work.append(len(passes))
    assert work[-1] == work[4]


def test_a_loaded_schema_is_shown_as_it_is_spelled_now():
    pipeline, prompts = Talk("llama3").pipeline, []
    for default in (1, 1.0):
        loading = Message("user", "Here.", loads=[Tool("late", "", {"default": default})])
        messages = [Message("user", "Go"), *exchange(0), loading, *exchange(1), *exchange(2)]
        prompts.append(pipeline.tokenize(Conversation(messages)))
    assert prompts[0] != prompts[1]
