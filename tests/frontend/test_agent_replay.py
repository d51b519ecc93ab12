"""Agents' conversations, replayed by a careless client through the real engine's cache."""

import asyncio
import json
import random
from contextlib import closing
from dataclasses import replace
from itertools import islice

import pytest

from benchmarks.airline import CORPUS, derive_tools, interleave, read_conversations
from rorqual.core.options import PREFIX_RULES
from rorqual.server.formats import read_conversation
from tests.frontend.families import bytewise_processor, family_processor
from tests.frontend.talk import ask_soon, shared
from tests.scripted import ScriptedEngine

CITIES = ["Oslo", "Tromsø", "Kyōto", "São Paulo", "Quito"]
POLICY = "You book whale-watching trips. Look a booking up before you change it, and be brief."


def made_conversation(number):
    """Make a customer's talk with an agent, which calls one tool or several before it answers."""
    choose, messages = random.Random(number), [{"role": "system", "content": POLICY}]
    for turn in range(choose.randint(2, 4)):
        city, booking = choose.choice(CITIES), f"B{number}-{turn}"
        messages.append({"role": "user", "content": f"Move {booking} to {city}, please.\n"})
        arguments = {
            "find_booking": {"booking": booking, "with_history": turn > 0},
            "list_trips": {"city": city, "days": [turn, turn + 1], "most": 2.5},
            "move_booking": {"booking": booking, "to": {"city": city, "seats": turn + 1}},
            "leave_message": {"text": f'Said "{city}"\n', "booking": booking},
        }
        for _ in range(choose.randint(0, 2)):
            calls = [
                {
                    "id": f"call_{len(messages)}_{name}",
                    "function": {"name": name, "arguments": json.dumps(arguments[name])},
                }
                for name in choose.sample(list(arguments), choose.randint(1, 2))
            ]
            text = choose.choice([None, "One moment."])
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
            messages += [
                {"role": "tool", "tool_call_id": call["id"], "content": '{"ok": true}'}
                for call in calls
            ]
        messages.append({"role": "assistant", "content": f"{booking} now leaves from {city}."})
    return messages


def as_hermes_in_compact_json(message):
    """Spell the calls as the template does not, so that only the generated tokens can hit."""
    calls = (
        {"name": call["function"]["name"], "arguments": json.loads(call["function"]["arguments"])}
        for call in message.get("tool_calls") or ()
    )
    written = (f"<tool_call>{json.dumps(c, separators=(',', ':'))}</tool_call>" for c in calls)
    return (message["content"] or "") + "".join(written)


def as_granite_writes(message):
    calls = [
        {"arguments": json.loads(call["function"]["arguments"]), "name": call["function"]["name"]}
        for call in message.get("tool_calls") or ()
    ]
    return (message["content"] or "") + (f"<tool_call>{json.dumps(calls)}" if calls else "")


def made(**options):
    conversations = list(map(made_conversation, range(6)))
    return follow_ups(
        conversations, bytewise_processor("qwen"), as_hermes_in_compact_json, **options
    )


def recorded(**options):
    return follow_ups(
        read_conversations(), family_processor("granite"), as_granite_writes, **options
    )


def needs_corpus(test):
    absent = pytest.mark.skipif(not CORPUS.exists(), reason=f"{CORPUS} is absent")
    return pytest.mark.slow(absent(test))


def follow_ups(
    conversations, processor, spell, count=None, rules=PREFIX_RULES, steps=None, **limits
):
    """Give each turn but a conversation's first, with the turn before it."""
    tools = derive_tools(conversations)
    last, pairs = {}, []

    async def play(pipeline):
        for step in islice(interleave(conversations[:count], tools), steps):
            engine.script = [spell(step.reply)]
            said = await ask_soon(pipeline, read_conversation(json.dumps(step.body).encode()))
            assert len(said.whole.calls) == len(step.reply.get("tool_calls") or ())
            if step.conversation in last:
                pairs.append((last[step.conversation], said))
            last[step.conversation] = said

    with closing(ScriptedEngine(processor=processor, max_context=32768, **limits)) as engine:
        asyncio.run(play(replace(engine.pipeline(), rules=rules)))
    return pairs


def with_recurrent_state(conversations, processor):
    """Give what each follow-up could reuse and what it did, for a model that always reasons."""

    def spell(message):
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
        written = processor.chat.traits.tool_parser.write(calls) if calls else ""
        return "I should think first. " * 6 + f"\n</think>\n\n{message['content'] or ''}{written}"

    pairs = follow_ups(conversations, processor, spell, page_tokens=32, recurrent_blocks=4096)
    assert all(last.whole.reasoning for last, _ in pairs)
    return [(shared(now.prompt, last.computed), now.cached) for last, now in pairs]


@pytest.mark.slow
def test_a_recurrent_model_computes_little_of_a_turn_again():
    conversations = list(map(made_conversation, range(6)))
    counts = with_recurrent_state(conversations, bytewise_processor("qwen3.5"))
    assert 0 < max(reusable - cached for reusable, cached in counts) <= 64


@needs_corpus
def test_a_recurrent_model_reuses_nearly_all_of_the_recorded_turns():
    counts = with_recurrent_state(read_conversations(), family_processor("qwen3.5"))
    reusable = sum(each for each, _ in counts)
    assert 0.98 <= sum(map(min, counts)) / reusable < 1


def test_every_turn_reuses_all_of_the_last_prompt_and_reply():
    pairs = made()
    assert sum(len(last.whole.calls) > 1 for last, _ in pairs) > 2
    assert all(now.cached >= len(last.computed) for last, now in pairs)
    assert not any(now.miss for _, now in pairs)


@pytest.mark.parametrize("rule", ["billing", "tool-order", "schema-order", "replay"])
def test_without_a_rule_turns_lose_tokens(rule):
    pairs = made(count=2, rules=PREFIX_RULES - {rule})
    assert any(now.cached < len(last.computed) and now.miss for last, now in pairs)


@needs_corpus
def test_every_recorded_turn_reuses_all_of_the_last_prompt_and_reply():
    pairs = recorded()
    assert len(pairs) == 1229 - 100
    assert min(now.cached / len(last.prompt) for last, now in pairs) >= 0.98
    assert all(now.cached >= len(last.computed) for last, now in pairs)
    assert not any(now.miss for _, now in pairs)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [("billing", "id"), ("tool-order", "changed_tools"), ("schema-order", "changed_tools")],
)
@needs_corpus
def test_the_recorded_turns_need_each_rule(rule, cause):
    pairs = recorded(count=2, rules=PREFIX_RULES - {rule}, steps=8)
    assert max(now.cached / len(last.prompt) for last, now in pairs) < 0.7
    assert {now.miss.cause for _, now in pairs} == {cause}
