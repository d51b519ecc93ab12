from dataclasses import replace
from datetime import datetime, timedelta

import pytest

from rorqual.core.options import PREFIX_RULES
from rorqual.frontend.conversation import Message
from rorqual.frontend.miss_analysis.detector import MissDetector, RecentRequests
from rorqual.frontend.miss_analysis.miss import ExpectedHit, Miss
from rorqual.prompt.parts import ToolCall
from tests.frontend.talk import EDIT, READ, Talk, assistant, shared, system, user

pytestmark = pytest.mark.slow

POLICY = " ".join(f"Rule {number} is about {word}." for number, word in enumerate("abcdefghij" * 2))
HISTORY = [user("Where is my bag?"), assistant("In Oslo."), user("Send it home.")]
NOON = datetime(2031, 3, 9, 12)


def check(miss, before, after, cause, where):
    token = shared(before.computed, after.prompt)
    assert (miss.cause, miss.where, miss.token) == (cause, where, token)
    assert miss.lost_tokens == min(len(before.computed), len(after.prompt)) - token


@pytest.mark.parametrize(
    ("cause", "old", "new"),
    [
        ("timestamp", "2031-03-09T12:00:01Z", "2031-03-09T12:00:47Z"),
        ("timestamp", "March 9, 2031", "March 10, 2031"),
        ("timestamp", "Sunday", "Monday"),
        ("timestamp", "1930824001", "1930824047"),
        ("id", "3f2b8c1e-77aa-4c1d-9e0f-5b6a7c8d9e0f", "a81d0c55-0b1c-4f6e-8a2b-1c2d3e4f5a6b"),
        ("id", "req_8Hq2LmZ", "req_Xk29Pw4"),
        ("edited_history", "polite", "terse"),
    ],
)
@pytest.mark.parametrize("history", [HISTORY, None])
def test_a_change_in_the_system_prompt(cause, old, new, history):
    """It is found within a conversation, and between two that have nothing else in common."""
    talk = Talk()
    before = talk.ask([system(f"Note: {old}. {POLICY}"), *(history or [user("Hello")])])
    talk.ask([user("An unrelated request.")])
    later = [*history, before.message, user("Now.")] if history else [user("What time is it?")]
    after = talk.ask([system(f"Note: {new}. {POLICY}"), *later])
    check(after.miss, before, after, cause, "messages[0].content")
    assert new not in str(after.miss)


def test_edits_are_placed_by_message_and_field():
    call = ToolCall("1", "read", '{"path": "one"}')
    turn = Message("assistant", "Look.", reasoning="Hm.", tool_calls=[call], path="input[7]")
    for change, where in [
        ({"content": "See."}, "input[7].content"),
        ({"reasoning": "Well."}, "input[7].reasoning"),
        ({"tool_calls": [replace(call, arguments='{"path": "two"}')]}, "input[7].tool_calls"),
    ]:
        talk = Talk("qwen")
        before, after = (
            talk.ask([user("Go."), each, Message("tool", "ok")])
            for each in (turn, replace(turn, **change))
        )
        check(after.miss, before, after, "edited_history", where)


def test_a_trimmed_history_and_an_edited_reply():
    talk = Talk()
    before = talk.ask([*HISTORY, assistant(POLICY), user("Thanks.")])
    after = talk.ask([*HISTORY[2:], assistant(POLICY), user("Thanks."), before.message, user("?")])
    check(after.miss, before, after, "edited_history", "messages[0].content")
    before = talk.ask([user("Count.")], "One two three four.")
    after = talk.ask([user("Count."), assistant("One, two three four."), user("Go on.")])
    check(after.miss, before, after, "edited_history", "messages[1].content")


def test_changed_tools_and_settings():
    talk = Talk("granite")
    before = talk.ask(HISTORY, tools=[READ])
    after = talk.ask(HISTORY, tools=[READ, replace(EDIT, path="tools[1]")])
    check(after.miss, before, after, "changed_tools", "tools[1]")
    talk = Talk("granite")
    before, after = (talk.ask(HISTORY, variables={"documents": [{"text": t}]}) for t in "ab")
    check(after.miss, before, after, "changed_settings", "")


def test_what_the_template_changes():
    talk = Talk("qwen")
    before = talk.ask([user("Hi")], f"<think>{POLICY}</think>", "A long answer, at last. " * 4)
    after = talk.ask([user("Hi"), before.message, user("More")])
    check(after.miss, before, after, "template", "messages[1]")

    now = [NOON]
    talk = Talk("granite", rules=PREFIX_RULES - {"date"}, clock=lambda: now[0])
    before = talk.ask(HISTORY)
    now[0] += timedelta(days=1)
    assert talk.ask([*HISTORY, before.message, user("More")]).miss.cause == "timestamp"


@pytest.mark.parametrize(("idle", "cause"), [(59, "evicted"), (61, "expired")])
def test_what_the_cache_let_go(idle, cause):
    now = [NOON]
    talk = Talk(retention=60, clock=lambda: now[0])
    before = talk.ask([system(POLICY), *HISTORY])
    now[0] += timedelta(seconds=idle)
    talk.cache[:] = [before.prompt[:10]]
    miss = talk.ask([system(POLICY), *HISTORY, before.message, user("More")]).miss
    assert str(miss) == f"cause={cause}; token=10; lost={len(before.computed) - 10}"


def test_ordinary_traffic_is_no_miss():
    talk = Talk()
    chats = [[system(POLICY), user(text)] for text in ("Hi", "Hi", "Where is my bag?", "Cancel it")]
    for turn in range(3):
        for number, chat in enumerate(chats):
            said = talk.ask(chat, f"Answer {number} to turn {turn}.")
            assert said.miss is None
            assert talk.ask(chat, "Tried again.").miss is None
            assert talk.ask([*chat[:-1], user("Or rather, something else.")]).miss is None
            chat += [said.message, user("Yes.")]


def test_one_scope_learns_nothing_of_another():
    talk = Talk()
    talk.ask([system(f"At 12:00:01. {POLICY}"), *HISTORY])
    changed = [system(f"At 12:00:02. {POLICY}"), *HISTORY]
    assert talk.ask(changed, settings={"cache_salt": "other"}).miss is None
    talk.pipeline = talk.pipeline.for_tenant("other")
    assert talk.ask(changed).miss is None


def test_recent_requests_are_bounded():
    recent = RecentRequests(size=20_000, per_scope=4)
    talk, chat = Talk(miss_detector=MissDetector(recent)), [user("Hi")]
    for _ in range(5):
        chat += [talk.ask(chat).message, user("More")]
    scope = talk.service.requests[0].scope
    assert len(recent.of(scope)) == 1
    for number in range(9):
        talk.ask([user(f"Question {number}")])
    assert len(recent.of(scope)) == 4
    for number in range(40):
        talk.ask(chat, settings={"cache_salt": str(number)})
    held = [each for n in range(40) for each in recent.of(scope._replace(salt=str(n)))]
    assert not recent.of(scope)
    assert 15_000 < sum(each.fingerprint.size for each in held) <= 20_000


def crowd(talk):
    """More requests than are taken as candidates for being the latest."""
    for number in range(5):
        talk.ask([user(f"Unrelated {number}.")])


def test_the_same_tokens_are_served_without_the_detector():
    def converse(talk):
        first = talk.ask([system("At 12:00:01."), *HISTORY], "Fi", "ne.")
        rest = [*HISTORY, first.message, user("More")]
        return [first, *(talk.ask([system(f"At 12:00:0{n}."), *rest]) for n in (1, 2))]

    observed, unobserved = converse(Talk()), converse(Talk(miss_detector=None))
    assert observed[-1].miss.cause == "timestamp"
    assert unobserved == [replace(said, miss=None) for said in observed]


def test_a_conversation_is_found_behind_later_ones_by_its_messages():
    talk = Talk()
    before = talk.ask([system("At 12:00:01."), *HISTORY])
    crowd(talk)
    after = talk.ask([system("At 12:00:02."), *HISTORY, before.message, user("More")])
    check(after.miss, before, after, "timestamp", "messages[0].content")


def test_an_edit_is_found_though_another_conversation_began_alike():
    talk = Talk()
    opening = [user("Hi"), assistant("Fine.")]
    before = talk.ask([*opening, *HISTORY, assistant("Sent."), user("Thanks.")])
    for number in range(5):
        talk.ask([*opening, HISTORY[0]], f"In hall {number}.")
    talk.ask(opening[:1])
    after = talk.ask([*opening, *HISTORY, assistant("Lost."), user("Thanks.")])
    check(after.miss, before, after, "edited_history", "messages[5].content")


def test_the_latest_request_is_compared_though_others_share_more_messages():
    talk = Talk()
    for number in range(5):
        talk.ask([system(f"Be agent {number}."), user("Hi")])
    before = talk.ask([system(f"At 12:00:01. {POLICY}"), user("Hello")])
    after = talk.ask([system(f"At 12:00:02. {POLICY}"), user("Hi")])
    check(after.miss, before, after, "timestamp", "messages[0].content")


def test_the_longest_earlier_turn_says_what_was_lost():
    talk, chat = Talk(), [system(POLICY), user("Hi")]
    for _ in range(5):
        chat += [assistant("Fine."), user("More")]
    before = talk.ask(chat)
    for end in range(len(chat) - 2, 0, -2):
        talk.ask(chat[:end])
    talk.cache.clear()
    miss = talk.ask([*chat, before.message, user("More")]).miss
    assert (miss.cause, miss.lost_tokens) == ("evicted", len(before.computed))


def test_only_the_conversation_that_is_followed_furthest_can_be_retold():
    """Another may hold the same later words, but this one was never a turn of it."""
    talk = Talk()
    talk.ask([user("A"), assistant("One."), user("Yes.")])
    talk.ask([user("B"), assistant("Two."), user("No.")])
    assert talk.ask([user("B"), assistant("Two."), user("Yes."), assistant("One.")]).miss is None
    talk.ask([user("C"), assistant("Three."), user("No.")])
    assert talk.ask([user("C"), assistant("Three."), user("Yes."), assistant("One.")]).miss is None


def test_sharing_a_small_part_of_a_text_is_no_miss():
    talk = Talk()
    texts = (" ".join(f"{word} {number}" for number in range(300)) for word in ("cod", "eel"))
    assert [talk.ask([user(f"{text} {POLICY}")]).miss for text in texts] == [None, None]


def test_a_short_question_in_other_words_is_no_miss():
    talk, question = Talk(), "tell me when the next flight from Oslo to Rome leaves, and its gate."
    assert [talk.ask([user(f"{start} {question}")]).miss for start in ("Now", "So")] == [None, None]


def test_the_opening_of_a_reply_to_a_warmed_prompt_is_no_loss():
    talk = Talk()
    talk.ask([system(POLICY)], settings={"max_tokens": 0})
    assert talk.ask([system(POLICY), user("Hi")]).miss is None


def test_what_the_cache_had_after_all_is_not_lost():
    miss = Miss(cause="id", where="", token=10, lost_tokens=90)
    expected_hit = ExpectedHit(reusable=10, divergence=miss)
    assert expected_hit.miss(None) == expected_hit.miss(0) == miss
    assert expected_hit.miss(40) == replace(miss, token=40, lost_tokens=60)
    assert expected_hit.miss(99) is None
    assert ExpectedHit(reusable=100).miss(36) is None
    assert ExpectedHit(reusable=100).miss(35).lost_tokens == 65
