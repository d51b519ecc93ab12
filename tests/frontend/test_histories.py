"""Awkward conversations are served by every kind of template, and no text is lost or moved."""

import json

import pytest

from benchmarks.templates import faults_of, stand_in
from rorqual.frontend.conversation import Conversation, Message, Tool
from tests.frontend.families import FAMILIES

# It refuses empty turns too, as Ministral's does.
PICKY = FAMILIES["mistral"].template.replace(
    "{%- elif m.role != next.role %}",
    "{%- elif not m.content %}{{ raise_exception('empty') }}{%- elif m.role != next.role %}",
)


@pytest.mark.parametrize(
    "source", [*(f.template for f in FAMILIES.values()), PICKY], ids=[*FAMILIES, "picky"]
)
def test_awkward_conversations_keep_their_text_roles_and_prefixes(source):
    assert faults_of(source) == []


def test_the_check_notices_a_template_that_loses_a_turn():
    source = FAMILIES["qwen"].template.replace("for m in messages", "for m in messages[:6]")
    assert any("lost" in fault for fault in faults_of(source))


def test_a_template_that_fails_on_a_schema_gets_a_plainer_one():
    walking = (
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
        "{% for key, p in t.function.parameters.properties | items %}"
        "{{ key + ': ' + p.type + p.description }}{% endfor %}{% endfor %}"
        "<tool_call>{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    processor = stand_in(walking)
    nullable = {"type": ["integer", "null"], "description": "Days."}
    tools = [Tool("f", "", {"properties": {"n": nullable}}), Tool("g", "", {"properties": None})]
    ids = processor.encode_chat(Conversation([Message("user", "Hi")], tools=tools), 4096)
    assert f"fn: integer{json.dumps(nullable)}g" in processor.tokenizer.decode(ids)
