"""Awkward conversations are served by every kind of template, and no text is lost or moved."""

import pytest

from benchmarks.templates import faults_of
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
