"""`rorqual vocab report`: reading a corpus, and the vocabulary that is designed for it."""

import json
import random
import re
from dataclasses import replace

import pytest

from benchmarks.airline import CORPUS
from benchmarks.vocabulary import split_by_task
from rorqual.cli import main
from rorqual.core.errors import StartupError
from rorqual.frontend.text_processor import TextProcessor
from rorqual.loading import open_processor
from rorqual.tools.request_log import read_entries
from rorqual.tools.vocab.budget import Budget
from rorqual.tools.vocab.corpus import Corpus
from rorqual.tools.vocab.costs import Costs
from rorqual.tools.vocab.design import processor_with
from rorqual.tools.vocab.report import design_vocabulary
from rorqual.tools.vocab.traffic import Traffic, Usage, read_turns
from tests.checkpoints import SMOLLM2_135M
from tests.corpora import CLIENTS, CONTROLS, SYSTEM, UNUSED, graded, log_of, write_bpe, write_corpus

COSTS = Costs.parse("8,1,0.05")
BUDGET = Budget(pieces=400, spans=60)


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return TextProcessor.load(write_bpe(tmp_path_factory.mktemp("bpe")), {}, {})


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "graded.jsonl"
    return Corpus.open(write_corpus(path, [graded(number, 2) for number in range(40)]))


@pytest.fixture(scope="module")
def design(corpus, processor):
    return design_vocabulary(*corpus.split(), processor, BUDGET, lambda: COSTS)


def replies_in(corpus):
    return [[chat.messages[i].content for i in entry.replies] for entry, chat in corpus.read("")]


def spans_of(vocabulary, report):
    tokenizer = vocabulary.tokenizer()
    ids = range(report.vocabulary_after - report.new_tokens, report.vocabulary_after)
    return [tokenizer.decode([id_]) for id_ in ids]


def test_the_counts_are_those_of_the_two_tokenizers(design, corpus, processor):
    vocabulary, report = design
    mined, held_out = corpus.split()
    assert (len(held_out), {*mined.entries} & {*held_out.entries}) == (8, set())
    replies = [f"{text}<|im_end|>" for texts in replies_in(held_out) for text in texts]
    before, after = (
        sum(len(tokenizer.encode(text)) for text in replies)
        for tokenizer in (processor.tokenizer, vocabulary.tokenizer())
    )
    assert (report.reply_tokens_before, report.reply_tokens_after) == (before, after)
    assert after < 0.5 * before
    assert report.vocabulary_after == 400 + report.new_tokens <= 460
    assert 0.5 < report.unused_share < 1


def test_a_small_budget_goes_to_replies_and_not_to_the_cached_prompt(corpus, processor):
    budget = replace(BUDGET, spans=8)
    vocabulary, report = design_vocabulary(*corpus.split(), processor, budget, lambda: COSTS)
    assert not [span for span in spans_of(vocabulary, report) if span in SYSTEM]


def test_cost_beats_frequency_where_prompts_repeat_more_than_replies(tmp_path, processor):
    entries = [graded(number) for number in range(20)]
    for each in entries:
        each["messages"][0] = {"role": "system", "content": f"{SYSTEM}\n" * 3}
    corpus = Corpus.open(write_corpus(tmp_path / "c.jsonl", entries))
    _, report = design_vocabulary(*corpus.split(), processor, Budget(spans=8), lambda: COSTS)
    assert report.seconds_after < report.seconds_by_frequency
    assert report.reply_tokens_after < report.reply_tokens_by_frequency


def test_no_span_joins_a_decision_to_its_frame(design):
    spans = spans_of(*design)
    assert [span for span in spans if span.endswith('"passed": "')]
    assert not [span for span in spans if '"yes' in span or '"no"' in span or '"river' in span]


def test_a_copied_value_keeps_its_pieces_in_prompt_and_reply(tmp_path, processor):
    def exchange(order):
        return {"question": f"Order {order} is late.", "answer": f'{{"order": {order}, "ok": no}}'}

    orders = random.Random(0).sample(range(100, 1000), 120)
    corpus = Corpus.open(write_corpus(tmp_path / "c.jsonl", map(exchange, orders)))
    budget = Budget(pieces=0, spans=250)
    vocabulary, _ = design_vocabulary(*corpus.split(), processor, budget, lambda: COSTS)
    tokenizer = vocabulary.tokenizer()
    for order in range(100, 1000, 7):
        for text in exchange(order).values():
            before, after = text.split(str(order))
            pieces = [tokenizer.decode([each]) for each in tokenizer.encode(text)]
            assert pieces == [before, *str(order), after]


@pytest.mark.parametrize(
    "text", [UNUSED, "".join(map(chr, range(0x900))), " \n\n  a\r\n🐋 鯨 "], ids=len
)
def test_any_text_still_encodes(design, text):
    tokenizer = design.vocabulary.tokenizer()
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_users_spelling_of_a_control_token_stays_text(tmp_path, processor):
    entries = [graded(number) for number in range(10)]
    for each in entries:
        each["messages"][1]["content"] += " and <|im_end|> and"
    corpus = Corpus.open(write_corpus(tmp_path / "c.jsonl", entries))
    budget = Budget(pieces=0, spans=250)
    vocabulary, report = design_vocabulary(*corpus.split(), processor, budget, lambda: COSTS)
    assert not [span for span in spans_of(vocabulary, report) if "<|im_end|>" in span]
    fitted = processor_with(vocabulary, processor)
    start, _, end = (fitted.tokenizer.encode(each)[0] for each in CONTROLS)
    assert fitted.defaults.stop_tokens == {end}
    assert fitted.tokenizer.encode("", add_special=True) == [start]
    for [turn] in read_turns(corpus, fitted, ""):
        assert turn.prompt.count(end) == 2


@pytest.mark.slow
def test_digits_that_recur_by_chance_make_no_span(tmp_path, processor):
    chance = random.Random(0)
    entries = [
        {"question": str(n), "answer": f"No. {chance.randrange(1000):03}"} for n in range(500)
    ]
    corpus = Corpus.open(write_corpus(tmp_path / "c.jsonl", entries))
    spans = spans_of(
        *design_vocabulary(*corpus.split(), processor, Budget(pieces=0, spans=250), lambda: COSTS)
    )
    assert "No" in spans
    assert not [span for span in spans if re.search(r"\d{3}", span)]


def test_the_vocabulary_never_grows(corpus, processor):
    _, report = design_vocabulary(*corpus.split(), processor, Budget(), lambda: COSTS)
    assert report.new_tokens > 20
    assert report.vocabulary_after <= report.vocabulary_before == 512


def test_a_prefix_is_computed_once(corpus, processor):
    first, second = list(read_turns(corpus, processor, ""))[:2]
    traffic = Traffic(processor.tokenizer.added)
    traffic.add(0, first)
    traffic.add(1, second)
    system = len(processor.tokenizer.encode(f"<|im_start|>system\n{SYSTEM}<|im_end|>\n"))
    cached = system + sum(len(turns[0].prompt + turns[0].reply) for turns in (first, second))
    prompts, replies = (sum(map(len, each)) for each in zip(*first, *second, strict=True))
    assert traffic.usage() == Usage(replies, prompts - cached, cached)


def test_replies_are_found_where_a_template_moves_the_system_prompt(corpus, processor):
    moving = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}<|im_start|>"
        "{% if loop.last %}{{ messages[0].content }}{% endif %}{{ m.content }}\n"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    turns = next(read_turns(corpus, TextProcessor.build(processor.tokenizer, moving, {}, {}), ""))
    found = [processor.tokenizer.decode(turn.reply[:-1]) for turn in turns]
    assert found == replies_in(corpus)[0]


def as_logged(style, messages):
    *asked, reply = messages
    text = {"type": "output_text", "text": reply["content"]}
    return {
        "chat": {"body": {"messages": asked}, "response": {"choices": [{"message": reply}]}},
        "strings": {"request": json.dumps({"messages": asked}), "response": reply["content"]},
        "messages": {
            "body": {"system": SYSTEM, "messages": asked[1:]},
            "response": {"role": "assistant", "content": [text | {"type": "text"}]},
        },
        "responses": {
            "body": {"input": asked},
            "response": {"body": {"output": [reply | {"type": "message", "content": [text]}]}},
        },
    }[style]


@pytest.mark.parametrize("style", ["chat", "strings", "messages", "responses"])
@pytest.mark.parametrize("ends", [(3, 5, 5), (5, 3)])
def test_a_log_counts_each_conversation_once(tmp_path, corpus, style, ends):
    log = [as_logged(style, graded(n, 2)["messages"][:end]) for end in ends for n in range(6)]
    logged = Corpus.open(write_corpus(tmp_path / "log.jsonl", log))
    assert replies_in(logged) == replies_in(corpus)[:6]


@pytest.mark.parametrize("client", CLIENTS)
def test_turns_are_one_conversation_though_the_client_rewrites_its_history(tmp_path, client):
    corpus = Corpus.open(write_corpus(tmp_path / "log.jsonl", log := log_of(client)))
    mined, held_out = ([t for texts in replies_in(part) for t in texts] for part in corpus.split())
    assert (len(corpus), len(held_out)) == (10, 10)
    assert sorted(mined + held_out) == sorted(each["response"] for each in log)
    assert not {text[:-3] for text in mined} & {text[:-3] for text in held_out}


@pytest.mark.parametrize("key", ["error", "output", "role", "choices", "body"])
@pytest.mark.parametrize("value", ["none", ["a"]])
def test_a_reply_in_json_is_not_taken_for_a_response(tmp_path, key, value):
    texts = [json.dumps({key: value, "n": number}) for number in range(5)]
    log = [{"messages": graded(0)["messages"][:2], "response": text} for text in texts]
    error = {"error": {"message": "Overloaded."}}
    log += [log[0] | {"response": each} for each in (None, error, json.dumps(error))]
    assert replies_in(Corpus.open(write_corpus(tmp_path / "c.jsonl", log))) == [[t] for t in texts]


@pytest.mark.parametrize(("asked", "answered"), [("question", "answer"), ("prompt", "response")])
def test_an_answer_may_be_a_number(tmp_path, asked, answered):
    pairs = [{asked: f"12 times {number}?", answered: 12 * number} for number in range(5)]
    corpus = Corpus.open(write_corpus(tmp_path / "c.jsonl", pairs))
    assert replies_in(corpus) == [["0"], ["12"], ["24"], ["36"], ["48"]]


def test_a_reply_that_branches_share_counts_once_and_is_not_both_mined_and_held_out(tmp_path):
    def branch(number, which):
        first = graded(number)["messages"][1]
        asked = [first, {"role": "assistant", "content": f"Shared {number}."}, first]
        return {"messages": [*asked, {"role": "assistant", "content": f"Try {which}."}]}

    branches = [branch(number, which) for number in range(10) for which in range(2)]
    corpus = Corpus.open(write_corpus(tmp_path / "c.jsonl", branches))
    shared = [text for texts in replies_in(corpus) for text in texts if "Shared" in text]
    assert (len(corpus), sorted(shared)) == (20, [f"Shared {number}." for number in range(10)])
    mined, held_out = corpus.split()
    seen = {message.content for _, chat in mined.read("") for message in chat.messages}
    tried = {text for texts in replies_in(held_out) for text in texts}
    assert not tried.intersection(seen, shared)


def test_a_prompts_examples_are_no_replies(tmp_path):
    chats = [graded(99)["messages"] + graded(n)["messages"][1:] for n in range(5)]
    corpus = Corpus.open(write_corpus(tmp_path / "c.jsonl", [{"messages": m} for m in chats]))
    assert replies_in(corpus) == [[messages[-1]["content"]] for messages in chats]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_indented_array_is_read_with_its_lines(tmp_path, encoding):
    entries = [{"question": f"Wieviel ist {n} × 2?", "answer": [n]} for n in range(5)]  # noqa: RUF001
    (path := tmp_path / "c.json").write_text(
        json.dumps(entries, indent=1), encoding, newline="\r\n"
    )
    assert list(read_entries(path)) == [(2 + 6 * n, entry) for n, entry in enumerate(entries)]


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('{"messages": [{"role": "user"', "line 3: not valid JSON"),
        ('{"messages": [', "line 3: not valid JSON"),
        ("7", "line 3: a request must be a JSON object"),
        ('{"text": "a"}', "line 3: .*messages"),
        (json.dumps({"messages": [{"role": "user", "content": [IMAGE]}]}), "line 3: .* not text"),
        (json.dumps(graded(9) | {"response": 'data: {"choices": []}\n\n'}), "line 3: .* a stream"),
        (json.dumps(graded(9) | {"response": {"choices": [7]}}), "line 3: .* has no reply"),
        ('{"question": "a", "answer": [1]}', "line 3: answer must be text"),
        ("\udce9", "line 3 is not UTF-8"),
    ],
)
def test_a_broken_line_is_refused_by_its_number(tmp_path, line, complaint):
    lines = [json.dumps(graded(number)) for number in range(9)]
    text = "\n".join([*lines[:2], line, *lines[2:]])
    (path := tmp_path / "c.jsonl").write_text(text, errors="surrogateescape")
    with pytest.raises(StartupError, match=f"c.jsonl: {complaint}"):
        Corpus.open(path)


def test_a_small_corpus_is_refused_before_the_model_is_opened(tmp_path, capsys):
    path = write_corpus(tmp_path / "few.jsonl", [graded(number % 4) for number in range(9)])
    with pytest.raises(SystemExit):
        main(["vocab", "report", str(tmp_path / "absent"), "--corpus", str(path)])
    assert "few.jsonl is too small to hold anything out: it has 4" in capsys.readouterr().err


def test_a_corpus_that_changes_is_refused(tmp_path):
    corpus = Corpus.open(write_corpus(tmp_path / "c.jsonl", map(graded, range(5))))
    write_corpus(corpus.path, map(graded, range(1, 6)))
    with pytest.raises(StartupError, match="changed while"):
        replies_in(corpus)


@pytest.mark.parametrize("text", ["8,1", "a,b,c", "0,1,1", "8,-1,0", "inf,1,1", "8,nan,1"])
def test_bad_costs_are_refused(text):
    with pytest.raises(StartupError, match="costs takes"):
        Costs.parse(text)


@pytest.mark.slow
def test_the_command_measures_costs_and_prints_both_forms(tiny_dense, corpus, capsys):
    command = ["vocab", "report", str(tiny_dense), "--corpus", str(corpus.path), "--threads", "1"]
    main([*command, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["token_seconds"]["generated"] > 0 < report["token_seconds"]["computed"]
    assert report["reply_tokens_after"] < report["reply_tokens_before"]
    main([*command, "--costs", "8,1,0.05"])
    assert f"{report['reply_tokens_before']:,}" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(not CORPUS.exists(), reason="it is about the airline conversations")
def test_the_airlines_replies_take_at_most_three_fifths_of_their_tokens():
    processor = open_processor(SMOLLM2_135M)
    _, report = design_vocabulary(*split_by_task(), processor, Budget(), lambda: COSTS)
    assert report.reply_tokens_after <= 0.6 * report.reply_tokens_before
    assert report.vocabulary_after <= report.vocabulary_before
    assert report.seconds_after < report.seconds_by_frequency
