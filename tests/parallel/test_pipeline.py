"""Pipelines whose stages are back ends in this process."""

from contextlib import closing, contextmanager
from dataclasses import replace
from threading import Event

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rorqual.backends import opening
from rorqual.backends.expert_parallel.rank import Rank
from rorqual.backends.pipeline import messages
from rorqual.backends.pipeline.balance import balance
from rorqual.backends.pipeline.micro_batches import micro_batches
from rorqual.backends.pipeline.stage import Stage
from rorqual.backends.step import Chunk, History, LogitsRequest, Step
from rorqual.backends.tracer import embedding_of, trace
from rorqual.core.errors import EngineError, StartupError
from rorqual.core.options import EngineOptions
from rorqual.core.request import Sampling
from rorqual.engine.startup import choose_drafter
from rorqual.models.dspark import load_drafter
from tests.checkpoints import write_tiny
from tests.driving import (
    Adversary,
    Driver,
    alone,
    drafting,
    random_tokens,
    request_for,
    verify_up_to,
)
from tests.models.test_mtp import write_with_head
from tests.models.v41.tiny import write_v41
from tests.parallel.ranks import OPTIONS, meeting, network, on_every_rank
from tests.waiting import eventually

slow = pytest.mark.slow
ASKED = [
    request_for(random_tokens(count, seed), 10, Sampling(seed=seed, repetition_penalty=1.2))
    for seed, count in enumerate((150, 7, 40))
]


def parts_of(model, **options):
    options, opened = EngineOptions(**OPTIONS | options), network(model)
    return opened, options, choose_drafter(opened, options, load_drafter(options.draft))


def open_whole(model, **options):
    return closing(opening.open_backend(*parts_of(model, **options)))


@contextmanager
def open_stages(model, count, link="memory", of_last=None, **options):
    """The pipeline's back end, and then the later stages."""

    def open_stage(index):
        rank = Rank(index=index, world_size=count, init_method=place)
        own = options | (of_last or {}) if index == count - 1 else options
        parts = parts_of(model, pipeline_parallel=count, **own)
        if index:
            return opening.open_later_stage(rank, *parts)
        stage = Stage(rank)
        try:
            return opening.open_backend(*parts, stage)
        except BaseException:
            stage.close()
            raise

    with meeting(link) as place:
        opened = on_every_rank(count, open_stage)
        try:
            for failure in (each for each in opened if isinstance(each, StartupError)):
                raise failure
            for failure in (each for each in opened if isinstance(each, Exception)):
                raise failure
            yield opened
        finally:
            for each in opened:
                if not isinstance(each, Exception):
                    each.close()


def check_the_same_bits(model, count, link="memory", **options):
    """With batches, cut prompts, drafts that fail, cache hits and pages that move both ways."""
    with (
        open_whole(model, **options) as whole,
        open_stages(model, count, link, **options) as (pipeline, *_),
    ):
        assert (pipeline.numerics_id, pipeline.parts) == (whole.numerics_id, whole.parts)
        cold = [alone(whole, request) for request in ASKED]
        driver = Driver(pipeline)
        for _ in range(2):
            replies = driver.run(*ASKED)
            assert [each.tokens for each in replies] == [each.tokens for each in cold]
        assert replies[0].cached >= 64
        assert any(token < 0 for step in driver.steps for c in step.chunks for token in c.tokens)

        drafter = pipeline if pipeline.limits.draft_block else Adversary(pipeline, *cold)
        driver = Driver(drafter, speculation=drafting(verify_up_to(3)))
        assert [each.tokens for each in driver.run(*ASKED)] == [each.tokens for each in cold]
        assert driver.drafts("drafter").verified > driver.drafts("drafter").accepted

        step = Step([Chunk(random_tokens(64), 0, [0, 1], [0, 1], snapshots={64: 1})])
        step.logits_requests = [LogitsRequest(63, Sampling())]
        for part in whole.parts:
            for backend in (whole, pipeline):
                backend.launch(step).wait()
            sections = [bytes(each) for each in whole.export_pages([1], part)]
            assert [bytes(each) for each in pipeline.export_pages([1], part)] == sections
            pipeline.import_pages([2], [memoryview(each) for each in sections], part)
            assert [bytes(each) for each in pipeline.export_pages([2], part)] == sections


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("dense"), num_hidden_layers=6)


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("recurrent"), "granitemoehybrid")


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("kind", ["dense", "recurrent"])
def test_stages_give_the_bits_and_pages_of_one_process(request, kind, count):
    check_the_same_bits(request.getfixturevalue(kind), count)


@slow
@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "qwen4_exp_text"])
def test_windows_shared_layers_and_streams_pass_a_cut(tmp_path, family):
    check_the_same_bits(write_tiny(tmp_path, family), 2)


@slow
def test_decoder_replay_and_a_block_drafter_run_on_the_last_stage(tmp_path):
    check_the_same_bits(write_v41(tmp_path), 2)


@slow
def test_an_mtp_head_runs_on_the_last_stage_over_gloo(tmp_path):
    check_the_same_bits(write_with_head(tmp_path, "qwen3_5_text")[0], 2, "gloo")


@pytest.mark.slow
def test_an_image_s_rows_reach_the_stages_across_a_cut_in_the_prompt(tiny_vlm):
    with open_whole(tiny_vlm) as whole, open_stages(tiny_vlm, 2) as (pipeline, _):
        width = embedding_of(trace(network(tiny_vlm).forward)[0]).inputs
        rows = np.random.default_rng(0).standard_normal((30, width), np.float32)
        chunk = Chunk(random_tokens(60), 0, [0, 1], embeddings=dict(enumerate(rows, 10)))
        step = Step([chunk], [LogitsRequest(59, Sampling(), keep_logits=True)])
        assert pipeline.launch(step).wait().tokens == whole.launch(step).wait().tokens


def test_each_of_two_stages_holds_at_most_three_fifths_of_the_weights(dense):
    with open_stages(dense, 2) as (_, last):
        held = last.stage.held_bytes
    assert max(held) <= 0.6 * sum(held)


def test_the_first_stage_begins_a_step_while_the_last_is_still_in_the_one_before(dense):
    def step_of(tokens, start, masked=False):
        chunks = [Chunk([token], start, [page]) for page, token in enumerate(tokens)]
        return Step(chunks, [LogitsRequest(row, Sampling(), masked=masked) for row in (0, 1)])

    with open_stages(dense, 2) as (pipeline, last):
        hear, starts, overtaken = last.stage.peers.on_message, [], Event()
        send = last.send

        def note(data):
            hear(data)
            starts.append(data)
            if len(starts) == 3:
                overtaken.set()

        def hold_back_the_second(*message):
            if next(answers) == 1:
                assert overtaken.wait(60)
            send(*message)

        answers = iter(range(4))
        last.stage.peers.on_message, last.send = note, hold_back_the_second
        launched = [pipeline.launch(step_of([5, 6], 0)), pipeline.launch(step_of([~0, ~1], 1))]
        assert [len(each.wait().tokens) for each in launched] == [2, 2]


def test_masks_reach_the_last_stage_and_a_step_without_them_fails_alone(dense):
    chunks = [Chunk([5], 0, [page]) for page in range(3)]
    step = Step(chunks, [LogitsRequest(row, Sampling(), masked=row != 1) for row in range(3)])
    only = [(1 << token).to_bytes(40, "little") for token in (11, 222)]
    with open_stages(dense, 3) as (pipeline, *_):
        forgotten, launched = pipeline.launch(step), pipeline.launch(step)
        launched.allow([only[0], b"", only[1]])
        assert [token.id for token in launched.wait().tokens[::2]] == [11, 222]
        with pytest.raises(ValueError, match="lacks a mask"):
            forgotten.wait()


def test_a_lost_stage_fails_every_step_and_transfer(dense):
    step = Step([Chunk([5], 0, [0])], [LogitsRequest(0, Sampling(), masked=True)])
    with open_stages(dense, 3) as (pipeline, middle, _):
        launched = pipeline.launch(step)
        middle.close()
        for call in (launched.wait, lambda: pipeline.export_pages([0])):
            with pytest.raises(EngineError, match="has broken"):
                call()


def test_a_history_travels_once_and_the_last_stage_drops_it_when_it_is_gone(dense, monkeypatch):
    def chosen(history):
        """Choose a token, of which the most used is favoured."""
        sampling = Sampling(temperature=0, frequency_penalty=-2)
        read = LogitsRequest(0, sampling, history=history)
        return pipeline.launch(Step([Chunk([8], 0, [0])], [read])).wait().tokens[0].id

    def encode(message, encode=messages.encode):
        sizes.append(len(data := encode(message)))
        return data

    sizes = []
    monkeypatch.setattr(messages, "encode", encode)
    with open_stages(dense, 3) as (pipeline, _, last):
        history = History([4] * 5000 + [5] * 4990)
        assert chosen(history) == 4
        sizes.clear()
        history += [5] * 50
        assert chosen(history) == 5
        assert max(sizes) < 2000
        assert chosen([6] * 50) == 6
        mirrored = last._histories._histories
        assert [len(each) for each in mirrored.values()] == [len(history)]
        del history
        eventually(lambda: not mirrored)


def test_unlike_stages_and_too_many_are_refused(dense):
    with (
        pytest.raises(StartupError, match="differ in their numerics id"),
        open_stages(dense, 2, of_last={"kv": "q8"}),
    ):
        pass
    with pytest.raises(StartupError, match="at most 6 stages"), open_stages(dense, 7):
        pass
    with pytest.raises(StartupError, match="do not combine"):
        EngineOptions(pipeline_parallel=2, expert_parallel=2)


def test_stages_are_balanced_by_time_unless_one_would_hold_too_much():
    even = [{layer: 1} for layer in range(20)]
    assert balance([[1] * 20] * 2, even) == [0, 10, 20]
    assert balance([[1] * 19 + [3]] * 2, even) == [0, 11, 20]
    assert balance([[1.25] * 20, [1] * 20], even) == [0, 9, 20]  # A slower machine.
    assert balance([[1] * 19 + [15]] * 2, even) == [0, 12, 20]
    assert balance([[1] * 4] * 2, [{"table": 9}, {1: 1}, {2: 1}, {3: 1}]) == [0, 1, 4]


@given(st.lists(st.integers(1, 90), min_size=1, max_size=12), st.integers(1, 5))
def test_micro_batches_hold_every_row_once_and_in_order(lengths, count):
    chunks = [Chunk(random_tokens(n, n), 3, [i], tentative=1) for i, n in enumerate(lengths)]
    rows = [(*c.pages, c.start + i, t) for c in chunks for i, t in enumerate(c.tokens)]
    reads = [LogitsRequest(row, Sampling(seed=row)) for row in range(0, len(rows), 7)]
    batches = micro_batches(Step(chunks, reads, copies=[(1, 2)]), count)
    found, found_reads = [], []
    for each in batches:
        found_reads += [replace(r, row=r.row + len(found)) for r in each.logits_requests]
        found += [(*c.pages, c.start + i, t) for c in each.chunks for i, t in enumerate(c.tokens)]
    assert (found, found_reads) == (rows, reads)
    assert [each.copies for each in batches] == [[(1, 2)], *[[]] * (len(batches) - 1)]
    sizes = [sum(len(chunk.tokens) for chunk in each.chunks) for each in batches]
    assert len(batches) <= count
    assert max(sizes) <= len(rows) / count + 33
