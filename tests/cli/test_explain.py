import json

import pytest

from rorqual.cli import main
from rorqual.frontend.conversation import Conversation
from tests.checkpoints import SMOLLM2_135M
from tests.frontend.talk import assistant, shared, system, user
from tests.scripted import real_processor

RULES = "Answer briefly, and never guess a price, a date or a name that you were not given. " * 3
TURNS = [
    {"role": "user", "content": "Où est mon sac?"},
    {"role": "assistant", "content": "In Oslo."},
    {"role": "user", "content": "Send it home."},
    {"role": "assistant", "content": "Done."},
    {"role": "user", "content": "Thanks."},
]


def at(time):
    return f"It is {time}. {RULES}"


def chat(time, turns):
    return {"messages": [{"role": "system", "content": at(time)}, *TURNS[:turns]]}


# One conversation, through each API in turn.
LOG = [
    chat("12:00", 1),
    {"system": at("12:00"), "messages": TURNS[:3], "max_tokens": 9},
    {"instructions": at("12:07"), "input": TURNS},
]


def lines(entries, **options):
    return "".join(json.dumps(entry, ensure_ascii=False, **options) + "\n" for entry in entries)


@pytest.fixture
def explain(tmp_path, capsys):
    def run(content, *options):
        path = tmp_path / "requests.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        main(["explain", str(path), *options])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in options else printed

    return run


@pytest.mark.slow
def test_with_a_model_the_counts_are_exact(explain):
    def ids(time, turns):
        say = {"user": user, "assistant": assistant}
        messages = [system(at(time)), *(say[t["role"]](t["content"]) for t in TURNS[:turns])]
        return real_processor().encode_chat(Conversation(messages), 999)

    first, second, third = ids("12:00", 1), ids("12:00", 3), ids("12:07", 5)
    token = shared(second, third)
    lost = len(second) - token
    miss = {"cause": "timestamp", "where": "instructions", "token": token}
    assert explain(lines(LOG), "--model", SMOLLM2_135M, "--json") == {
        "estimated": False,
        "requests": 3,
        "prompt_tokens": len(first + second + third),
        "reused_tokens": len(first) + token,
        "lost_tokens": lost,
        "lost_by_cause": {"timestamp": lost},
        "misses": [{"line": 3, **miss, "lost_tokens": lost}],
        "skipped": [],
    }


@pytest.mark.slow
def test_without_one_they_are_said_to_be_estimates(explain):
    printed = explain(lines(LOG))
    assert printed.startswith("line 3: timestamp in instructions")
    assert "estimates" in printed
    assert "Oslo" not in printed
    assert "12:07" not in printed
    exact = explain(lines(LOG), "--model", SMOLLM2_135M, "--json")["lost_tokens"]
    assert explain(lines(LOG), "--json")["lost_tokens"] == pytest.approx(exact, rel=0.3)


def test_entries_may_say_when_and_for_whom(explain):
    log = [
        {"time": "2031-03-09T12:00:00Z", "url": "/v1/chat/completions", "body": chat("12:00", 1)},
        {"timestamp": 1930824060, "tenant": "other", "body": json.dumps(chat("12:01", 1))},
        {"time": 1930827700000, "request": chat("12:00", 3)},
    ]
    assert explain(lines(log), "--json")["misses"] == []
    [miss] = explain(lines(log), "--json", "--retention", "1h")["misses"]
    assert (miss["line"], miss["cause"], miss["token"]) == (3, "expired", 0)


def test_rules_can_be_switched_off(explain):
    billed = [
        {"system": f"x-anthropic-billing-header: cch={cch};\n{RULES}", "messages": TURNS}
        for cch in ("1a2b3", "9f8e7")
    ]
    assert explain(lines(billed), "--json")["lost_by_cause"] == {}
    assert [*explain(lines(billed), "--json", "--disable-rule", "billing")["lost_by_cause"]] == [
        "id"
    ]


@pytest.mark.parametrize(
    "content",
    [
        lines(LOG).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lines(LOG).encode("utf-16"),
        lines(LOG, indent=2),
        json.dumps(LOG, indent=1),
    ],
)
def test_other_ways_to_save_the_file(explain, content):
    plain, report = explain(lines(LOG), "--json"), explain(content, "--json")
    assert report | {"misses": []} == plain | {"misses": []}


def test_a_bad_line_is_named_and_the_rest_are_read(explain):
    bad = '{"messages": [{"role": "us\n7\n{"prompt": "a"}\n' + lines([LOG[0] | {"time": "noon"}])
    report = explain(bad + lines(LOG), "--json")
    assert [each["line"] for each in report["skipped"] + report["misses"]] == [1, 2, 3, 4, 7]
    assert "line 3: skipped: messages is required" in explain(bad + lines(LOG))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [("", "holds no chat request"), ("a,b\n", "line 1: not valid JSON"), (b"{}\n\xe9", "line 2")],
)
def test_a_file_that_cannot_be_read(explain, capsys, content, complaint):
    with pytest.raises(SystemExit, match="1"):
        explain(content)
    assert complaint in capsys.readouterr().err
