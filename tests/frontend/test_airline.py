"""Recorded agents' conversations, through Granite's template and the real engine's cache."""

import asyncio
import json
from contextlib import closing
from dataclasses import replace
from itertools import islice

import pytest

from benchmarks.airline import CORPUS, derive_tools, interleave, read_conversations
from rorqual.core.options import PREFIX_RULES
from rorqual.server.formats import read_conversation
from tests.frontend.families import family_processor
from tests.frontend.talk import ask_soon
from tests.scripted import ScriptedEngine

pytestmark = pytest.mark.skipif(not CORPUS.exists(), reason=f"{CORPUS} is absent")


def as_granite_writes(message):
    calls = [
        {"arguments": json.loads(call["function"]["arguments"]), "name": call["function"]["name"]}
        for call in message.get("tool_calls") or ()
    ]
    return (message["content"] or "") + (f"<tool_call>{json.dumps(calls)}" if calls else "")


def follow_ups(count, rules=PREFIX_RULES, steps=None):
    """Each turn but a conversation's first, with the turn before it."""
    conversations = read_conversations()
    tools = derive_tools(conversations)
    last, pairs = {}, []

    async def play(pipeline):
        for step in islice(interleave(conversations[:count], tools), steps):
            engine.script = [as_granite_writes(step.reply)]
            said = await ask_soon(pipeline, read_conversation(json.dumps(step.body).encode()))
            assert len(said.whole.calls) == len(step.reply.get("tool_calls") or ())
            if step.conversation in last:
                pairs.append((last[step.conversation], said))
            last[step.conversation] = said

    with closing(
        ScriptedEngine(processor=family_processor("granite"), max_context=32768)
    ) as engine:
        asyncio.run(play(replace(engine.pipeline(), rules=rules)))
    return pairs


def test_every_turn_reuses_all_of_the_last_prompt_and_reply():
    pairs = follow_ups(100)
    assert len(pairs) == 1229 - 100
    assert min(now.cached / len(last.prompt) for last, now in pairs) >= 0.98
    assert all(now.cached >= len(last.computed) for last, now in pairs)
    assert not any(now.miss for _, now in pairs)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [("billing", "id"), ("tool-order", "changed_tools"), ("schema-order", "changed_tools")],
)
def test_each_rule_is_needed_for_that(rule, cause):
    pairs = follow_ups(2, PREFIX_RULES - {rule}, steps=8)
    assert max(now.cached / len(last.prompt) for last, now in pairs) < 0.7
    assert {now.miss.cause for _, now in pairs} == {cause}
