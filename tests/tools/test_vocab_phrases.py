"""`rorqual vocab phrases`, and drafts from what it writes."""

import json
import random
from array import array
from contextlib import closing

import pytest

from rorqual import LLM
from rorqual.cli import main
from rorqual.core.errors import StartupError
from rorqual.core.options import StoreOptions
from rorqual.core.request import Scope
from rorqual.engine.speculative.phrases import PhraseTable
from rorqual.frontend.text_processor import TextProcessor
from rorqual.loading import open_processor
from rorqual.store.keys import tenant_id
from rorqual.store.purging.log import Order
from rorqual.store.store import Store
from rorqual.tools.vocab.corpus import Corpus
from rorqual.tools.vocab.phrases import Replies, mine_contexts, write_phrases
from rorqual.tools.vocab.traffic import Turn, read_turns
from tests.corpora import CLIENTS, code_of, graded, log_of, write_bpe, write_corpus
from tests.driving import Driver, alone, drafting, open_backend, request_for, verify_up_to


def table_of(replies, prompt=(1,), tenants=("acme",)):
    turns = ([Turn(array("I", prompt), array("I", reply))] for reply in replies)
    return PhraseTable(mine_contexts(Replies.of(enumerate(turns))), tenants)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_bpe(tmp_path_factory.mktemp("bpe"))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


def mine(model, corpus, out, *more):
    main(["vocab", "phrases", str(model), "--corpus", str(corpus), "--out", str(out), *more])


def test_a_longer_context_overrules_a_shorter_one():
    table = table_of([[5, 6, 7, 8]] * 9 + [[4, 6, 7, 9]] * 4)
    assert [table.predict([first, 6, 7])[0] for first in (5, 4, 3)] == [8, 9, 8]
    assert table.guess([1, 4], 2, (), 0.1).tokens == [6, 7, 9]
    assert table.guess([99], 1, (), 0.1) is None


def test_what_one_conversation_repeats_is_not_kept():
    table = table_of([[5, 6] * 20, [7, 8], [7, 8]])
    assert (table.predict([5])[1], table.predict([7])[0]) == (0, 8)


def test_chances_are_those_of_the_source():
    chance = random.Random(0)
    replies = [[5, 6 if chance.random() < 0.7 else 7, 8] for _ in range(1000)]
    token, claimed = table_of(replies).predict([1, 5])
    assert (token, claimed) == (6, pytest.approx(0.7, abs=0.03))


def test_lookup_is_outvoted_only_by_a_surer_phrase():
    table = table_of([[5, 6, 7]] * 9)
    assert table.guess([5], 1, [(9, 0.3), (9, 0.99)], 0.1).tokens == [6, 7]
    assert table.guess([5], 1, [(9, 0.995), (9, 0.9)], 0.1).tokens == [9, 9]
    assert table.guess([5], 1, [(6, 0.5), (7, 0.5), (3, 0.5)], 0.1).tokens == [6, 7, 3]


def test_the_file_is_private_and_holds_only_the_named_tenants_text(model, tmp_path, capsys):
    secret = {"role": "assistant", "content": "quantum zebras juggle"}
    theirs = [{"tenant": "b", "messages": [*graded(n)["messages"][:2], secret]} for n in range(9)]
    theirs += [{"messages": each["messages"]} for each in theirs]  # These are `default`'s.
    ours = [graded(n) | {"tenant": "a"} for n in range(20)]
    corpus, out = write_corpus(tmp_path / "log.jsonl", ours + theirs), tmp_path / "p.json"
    mine(model, corpus, out, "--tenant", "a", "--json")
    report = json.loads(capsys.readouterr().out)
    assert (report["conversations"], report["predicted_share"] > 0.8) == (20, True)
    assert out.stat().st_mode & 0o777 == 0o600
    tokenizer = open_processor(str(model)).tokenizer
    table = PhraseTable.read(out, 512, tokenizer.pieces)
    assert (table.serves("a"), table.serves("b")) == (True, False)
    assert table.predict(tokenizer.encode("quantum zebras"))[1] == 0
    guess = table.guess(tokenizer.encode('"note'), 0, (), 0.3)
    assert tokenizer.decode(guess.tokens) == '": "Well done."}<|im_end|>'


def test_another_tenants_bad_request_is_passed_over(tmp_path):
    log = [*map(graded, range(5)), {"tenant": "b", "messages": 7}]
    path = write_corpus(tmp_path / "log.jsonl", log)
    assert len(Corpus.open(path, ["default"])) == 5
    with pytest.raises(StartupError, match="6 entries are of other tenants, such as 'b'"):
        Corpus.open(path, ["mistyped"])


@pytest.mark.parametrize("client", CLIENTS)
def test_a_log_gives_away_nothing_that_only_one_conversation_has(model, tmp_path, client):
    log = write_corpus(tmp_path / "log.jsonl", log_of(client))
    mine(model, log, out := tmp_path / "p.json", "--tenant", "default")
    tokenizer = open_processor(str(model)).tokenizer
    table = PhraseTable.read(out, 512, tokenizer.pieces)
    for number in range(10):
        guess = table.guess(tokenizer.encode(f"Your code is {code_of(number)[:6]}"), 0, (), 0)
        assert code_of(number)[6:] not in tokenizer.decode(guess.tokens if guess else [])


def test_chances_are_corrected_on_held_out_conversations(model, tmp_path):
    processor = TextProcessor.load(model, {}, {})
    corpus = Corpus.open(write_corpus(tmp_path / "c.jsonl", map(graded, range(30))))
    write_phrases(corpus, processor, ["a"], out := tmp_path / "p.json")
    fresh = Corpus.open(write_corpus(tmp_path / "d.jsonl", map(graded, range(30, 90))))
    chances, right = Replies.of(enumerate(read_turns(fresh, processor, ""))).tried(
        PhraseTable.read(out, 512, None)
    )
    assert chances.mean() == pytest.approx(right.mean(), abs=0.02)


def test_a_file_for_another_tokenizer_or_purpose_is_refused(model, tmp_path):
    corpus = write_corpus(tmp_path / "c.jsonl", map(graded, range(9)))
    mine(model, corpus, out := tmp_path / "p.json", "--tenant", "a")
    mine(model, corpus, out, "--tenant", "b")  # It may replace its own kind.
    for size, pieces in (300, None), (512, dict.fromkeys(range(512), b"a")):
        with pytest.raises(StartupError, match="another tokenizer"):
            PhraseTable.read(out, size, pieces)
    with pytest.raises(StartupError, match="no result of"):
        PhraseTable.read(model / "config.json", 512, None)


@pytest.mark.parametrize(
    ("out", "tenant", "complaint"),
    [
        ("p.json", (), "--tenant"),
        ("p.txt", ("--tenant", "a"), "must end in .json"),
        ("no/p.json", ("--tenant", "a"), "there is no folder"),
        ("c.json", ("--tenant", "a"), "holds no phrases"),
    ],
)
def test_bad_options_are_refused(model, tmp_path, capsys, out, tenant, complaint):
    corpus = write_corpus(tmp_path / "c.json", map(graded, range(9)))
    with pytest.raises(SystemExit):
        mine(model, corpus, tmp_path / out, *tenant)
    assert complaint in capsys.readouterr().err


@pytest.mark.slow
def test_phrases_change_no_bit_and_serve_only_their_tenants_until_a_purge(tiny_dense):
    def request(tenant, salt=""):
        return request_for([3, 4, 5], 40, scope=Scope(tenant, salt))

    with open_backend(tiny_dense, threads=1) as backend:
        cold = alone(backend, request("acme"))
        spoiled = [7 if at % 9 == 8 else token for at, token in enumerate(cold.ids)]
        table = table_of([spoiled] * 5, [3, 4, 5])
        driver = Driver(backend, speculation=drafting(verify_up_to(9), table))
        driver.run(request("other"))
        driver.loop.erase("other".__eq__)
        assert driver.drafts("phrases").drafted == 0
        [reply] = driver.run(request("acme"))
        counts = driver.drafts("phrases")
        assert reply.tokens == cold.tokens
        assert 10 < counts.accepted < counts.verified
        driver.loop.erase("acme".__eq__)
        driver.run(request("acme"))
        assert driver.drafts("phrases") == counts


@pytest.mark.slow
def test_the_draft_option_takes_the_file(tiny_dense, model, tmp_path):
    asked = [{"role": "user", "content": "Say it."}]
    settings = {"temperature": 0, "max_tokens": 40, "structured_outputs": {"regex": "[a-z]{30}"}}
    with LLM(tiny_dense, draft="off", store="none", threads=1) as llm:
        reply = llm.chat(asked, **settings)
    entries = [{"question": f"{number}. Say it.", "answer": reply.text} for number in range(9)]
    corpus = write_corpus(tmp_path / "c.jsonl", entries)
    for source, name in (tiny_dense, "own.json"), (model, "other.json"):
        mine(source, corpus, tmp_path / name, "--tenant", "default")
    with LLM(tiny_dense, draft=tmp_path / "own.json", store="none", threads=1) as llm:
        assert llm.chat(asked, **settings).token_ids == reply.token_ids
        drafts = {each.source: each for each in llm._pipeline.service.stats().drafts}
        assert drafts["phrases"].drafted > 0
    with pytest.raises(StartupError, match="another tokenizer"):
        LLM(tiny_dense, draft=tmp_path / "other.json", store="none")


@pytest.mark.slow
def test_a_purge_outlasts_a_restart_but_not_a_new_mining(tiny_dense, tmp_path):
    corpus, out = write_corpus(tmp_path / "c.jsonl", map(graded, range(9))), tmp_path / "p.json"
    store = str(tmp_path / "store")

    def is_served_after_purging(tenant):
        with closing(Store.open(StoreOptions(locations=(store,)))) as opened:
            opened.tier_ios[0].tier.put(Order.new(tenant_id(tenant)).name, [])
        options = {"draft": out, "store": store, "threads": 1, "memory": "16M"}
        with LLM(tiny_dense, **options) as llm:
            return llm._pipeline.service._loop.speculator._phrases.serves("acme")

    mine(tiny_dense, corpus, out, "--tenant", "acme", "--tenant", "beta")
    assert [is_served_after_purging(each) for each in ("x", "beta", "x")] == [True, False, False]
    mine(tiny_dense, corpus, out, "--tenant", "acme", "--tenant", "beta")
    assert is_served_after_purging("x")


def test_phrases_wait_until_the_log_of_purges_is_read():
    purged = {"acme": None}
    table = PhraseTable([], ["acme"], purged.get)
    assert not table.serves("acme")
    purged["acme"] = False
    assert table.serves("acme")
