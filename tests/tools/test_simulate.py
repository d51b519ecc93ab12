"""`rorqual simulate`, on traces whose answers can be worked out."""

import builtins
import json
import random
import sys
from collections import Counter
from collections.abc import Sized
from dataclasses import asdict, replace

import pytest

from rorqual.cli import main
from rorqual.tools.plan.measures import waits
from rorqual.tools.plan.profile import V41, Losses
from rorqual.tools.plan.store import BlockStore, hits
from rorqual.tools.simulator.baselines import BALANCERS
from rorqual.tools.simulator.demand import at_load, load_of
from rorqual.tools.simulator.outcome import simulate
from rorqual.tools.simulator.worker import SimulatedWorker
from rorqual.tools.simulator.world import Setup
from rorqual.tools.traces.timeline import Arrival, Timeline
from tests.browser import chromium

approx = pytest.approx

# A step takes 10 ms, and each further token in it 1 ms.
SLOW = replace(V41, step=0.01, row=0.001, early_row=0.001, pair=0, key=0, read=0, page_tokens=16)


def chats(count=40, turns=5, gap=20.0, seed=0):
    """Each turn adds to the one before."""
    rng, requests = random.Random(seed), []
    for chat in range(count):
        at, tokens = rng.uniform(0, gap * turns), 0
        for _ in range(turns):
            at, tokens = at + rng.uniform(gap, 2 * gap), tokens + rng.randrange(200, 9000)
            blocks = [chat * 10_000 + block for block in range(tokens // 64)]
            requests.append((at, tokens, rng.randrange(1, 120), blocks))
    return requests


def timeline_of(requests, **options):
    return Timeline([Arrival(s, i, o, 0, ids) for s, i, o, ids in sorted(requests)], 64, **options)


def ceiling(timeline):
    return sum(hits(timeline, BlockStore(timeline.block_tokens))) / timeline.input_tokens


def test_a_lone_request_takes_what_its_steps_cost():
    setup = Setup(prefill=0, decode=1, profile=SLOW)
    [served] = simulate(timeline_of([(0, 450, 101, [])]), setup).served
    assert served.first_at == approx(3 * (0.01 + 149 * 0.001), rel=0.025)
    assert served.done_at - served.first_at == approx(100 * 0.01)


@pytest.mark.slow
def test_the_built_in_profile_has_the_published_speeds():
    context, setup = list(range(77_000 // 64)), Setup(prefill=1, decode=1)
    turns = [(100, 92_000, 1, context[:-220]) for _ in range(40)]
    warm = simulate(timeline_of([(0, 77_000, 1, context), *turns]), setup)
    computed = sum(each.input_tokens - each.cached_tokens for each in warm.served[1:])
    assert computed / (warm.measures.seconds - 100) == approx(60_000, rel=0.03)
    streams = [(100, 77_000, 2000, context)] * 61
    full = simulate(timeline_of([(0, 77_000, 1, context), *streams]), setup).measures
    assert 1 / full.per_token_seconds["p50"] == approx(230, rel=0.03)
    assert 61 * 2000 / (full.seconds - 100) == approx(14_000, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("balancer", BALANCERS)
def test_an_unbounded_store_gives_every_hit_under_any_balancer(report, write_trace, balancer):
    path = write_trace(requests := chats())
    result = report(f"simulate {path} --prefill 3 --decode 2 --balancer {balancer}")
    assert result["hit_rate"] == ceiling(timeline_of(requests)) > 0.6
    assert (result["requests"], result["output_tokens"]) == (200, sum(r[2] for r in requests))
    assert result["cost"] == approx(5 * 3 * result["seconds"] / 3600)
    assert all(0 < share < 1 for share in result["utilisation"].values())


@pytest.mark.slow
def test_hits_fall_with_the_room_and_the_retention(report, write_trace):
    line = f"simulate {write_trace(chats())} --memory 48M"
    results = [report(line, "--store-size", size) for size in ("1G", "300M", "0")]
    whole, part, none = (each["hit_rate"] for each in results)
    assert whole > part + 0.03 > none + 0.2
    assert 250 << 20 < results[1]["stored_bytes"] <= 300 << 20
    assert report(line, "--retention", "10s")["hit_rate"] == none


@pytest.mark.slow
def test_requests_that_come_together_compute_their_prefix_once():
    requests = [(0, 6400 + 500, 5, list(range(100)))] * 6
    outcome = simulate(timeline_of(requests), Setup(prefill=6, decode=1, store_bytes=0))
    assert sorted(each.cached_tokens for each in outcome.served) == [0] + [6400] * 5


def test_a_conversation_awaits_each_reply():
    timeline = timeline_of([(0, 100, 500, []), (0.1, 200, 5, [])], conversational=True)
    first, second = simulate(timeline, Setup(prefill=1, decode=1)).served
    assert second.arrived_at == first.done_at > 1


@pytest.mark.slow
def test_scarce_memory_preempts_and_what_cannot_fit_is_refused(report, write_trace):
    requests = [(0, 500, 3000, [])] * 8 + [(1, 20_000, 1, [])]
    result = report(f"simulate {write_trace(requests)} --memory {890 * 10_000}")
    assert (result["requests"], result["refused"], result["output_tokens"]) == (8, 1, 24_000)
    assert result["preemptions"]


@pytest.mark.slow
def test_repeated_steps_take_as_long_as_single_ones(monkeypatch):
    timeline, setup = timeline_of(chats(8, gap=0.05)), Setup(prefill=1, decode=1)
    quick = simulate(timeline, setup).served
    monkeypatch.setattr(SimulatedWorker, "_most_repeats", lambda worker, plan: 0)
    for one, other in zip(quick, simulate(timeline, setup).served, strict=True):
        assert tuple(one) == approx(tuple(other), abs=1e-4)


@pytest.mark.slow
def test_the_scaler_follows_a_surge():
    surge = [(100 + n / 2, 2000, 2, []) for n in range(600)]
    timeline = timeline_of([(0, 100, 1, []), *surge, (4000, 100, 1, [])])
    outcome = simulate(timeline, Setup(prefill=1, decode=1, most_prefill=16, profile=SLOW))
    assert outcome.paid["prefill"].most_at_once() == 6  # It needs four, at four fifths of each.
    assert outcome.paid["prefill"].seconds < 3 * outcome.measures.seconds
    assert outcome.served[-2].first_at - outcome.served[-2].arrived_at < 5


@pytest.mark.slow
def test_a_trace_is_retimed_to_a_load():
    setup = Setup(prefill=2, decode=2)
    timeline = at_load(timeline_of(chats(100)), setup, 0.6)
    assert load_of(timeline, setup) == approx(0.6)
    assert simulate(timeline, setup).utilisation("prefill") == approx(0.6, abs=0.05)


@pytest.mark.slow
def test_the_search_finds_the_smallest_fleet_that_meets_the_targets(report, write_trace):
    line = f"simulate {write_trace(chats(16, gap=0.06))}"
    found = report(line, "--first-token", "0.3s", "--per-token", "2.3ms", "--percentile", 90)

    def meets(prefill, decode):
        result = report(line, "--prefill", prefill, "--decode", decode)
        first, later = (result[f"{name}_token_seconds"]["p90"] for name in ("first", "per"))
        return first <= 0.3 and later <= 0.0023

    prefill, decode = found["prefill"], found["decode"]
    assert min(prefill, decode) > 1
    assert meets(prefill, decode)
    assert not any(
        meets(fewer, prefill + decode - 1 - fewer) for fewer in range(1, prefill + decode - 1)
    )


@pytest.mark.slow
def test_a_fleets_losses_are_found_from_its_replay(report, refusal, write_trace, tmp_path):
    line = f"simulate {write_trace(requests := chats(6, gap=1))}"
    real = simulate(
        timeline_of(requests),
        Setup(prefill=1, decode=1, profile=V41.slowed(Losses(1.4, 1.8, 0.02))),
    )
    (path := tmp_path / "replay").write_text(
        json.dumps(asdict(real.measures) | {"waits": waits(real.served)})
    )
    fitted = report(line, "--fit", path)
    assert tuple(fitted["losses"].values()) == approx((1.4, 1.8, 0.02), rel=0.05)
    given = report(line, "--slowdown", "1.4,1.8", "--overhead", "20ms")
    assert given["first_token_seconds"] == approx(real.measures.first_token_seconds)
    assert "no whole replay of these" in refusal(line, "--fit", path, "--requests", 5)
    path.write_text("{}")
    assert "is no result of" in refusal(line, "--fit", path)


def test_a_target_that_no_fleet_meets(write_trace, capsys):
    with pytest.raises(SystemExit):
        main(["simulate", str(write_trace(chats(3))), "--per-token", "1ms"])
    assert "no fleet meets the targets: even" in capsys.readouterr().err


def work_of(timeline, setup):
    """The calls that a run makes, and the items that builtins walk within a single call."""
    work = Counter()

    def note(frame, event, callee):
        work["calls"] += 1
        if event == "c_call" and callee.__name__ == "copy":
            work["items"] += len(callee.__self__)

    def counted(builtin):
        def walk(items, *others, **options):
            if isinstance(items, Sized):
                work["items"] += len(items)
            return builtin(items, *others, **options)

        return walk

    with pytest.MonkeyPatch.context() as patch:
        for name in ("sum", "min", "max", "sorted"):
            patch.setattr(builtins, name, counted(getattr(builtins, name)))
        sys.setprofile(note)
        try:
            simulate(timeline, setup)
        finally:
            sys.setprofile(None)
    return work


@pytest.mark.slow
@pytest.mark.parametrize("balancer", BALANCERS)
@pytest.mark.parametrize("speed", [1, 1000], ids=["idle", "overloaded"])
def test_work_grows_in_proportion_to_the_trace(speed, balancer):
    # The quota, the memory and the store all fill early in the shorter trace.
    profile = replace(SLOW, memory=890 * 3000, streams=4)
    setup = Setup(prefill=1, decode=1, profile=profile, balancer=balancer, store_bytes=890 * 1000)

    def work(count):
        requests = [(n / speed, 250, 3, [3 * n, 3 * n + 1, 3 * n + 2]) for n in range(count)]
        return work_of(timeline_of(requests), setup)

    work(1)  # The first run imports modules.
    short, long = work(60), work(240)
    assert long["calls"] == approx(4 * short["calls"], rel=0.1)
    assert long["items"] == approx(4 * short["items"], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("mooncake_synthetic.jsonl", 1500),
        ("weka_agentic.jsonl.xz", 400),
        ("azure_2023_code.csv", 500),
    ],
)
def test_published_traces_reach_their_ceilings(report, traces, name, count):
    result = report(f"simulate {traces / name} --prefill 4 --decode 4 --requests {count}")
    assert result["requests"] == count
    assert result["hit_rate"] == approx(
        ceiling(Timeline.read(traces / name).first(count)), abs=2e-3
    )


@pytest.mark.slow
def test_the_page_of_plots(write_trace, tmp_path, capsys):
    trace = write_trace(chats(10)).rename(tmp_path / "<img src=x>.jsonl")
    main(["simulate", str(trace), "--multiply", "2", "--html", str(html := tmp_path / "run.html")])
    with chromium() as browser:
        page, asked = browser.new_page(viewport={"width": 360, "height": 800}), []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(html.as_uri())
        assert page.locator("h1").inner_text() == f"Simulation of {trace.name}"
        told = page.locator("dd").all_inner_texts()
        assert told == [line[13:] for line in capsys.readouterr().out.splitlines()]
        widths = page.locator("polyline").evaluate_all("all => all.map(l => l.getBBox().width)")
        assert (len(widths), page.locator("svg").count()) == (12, 7)
        assert min(widths) > 200
        assert page.locator("html").evaluate("html => html.scrollWidth") == 360
    assert asked == [html.as_uri()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "bad",
    [
        "--prefill -1",
        "--decode 0",
        "--decode 99999",
        "--max-decode 0",
        "--memory 0",
        "--memory 1K",
        "--link 0",
        "--store-size big",
        "--retention 3",
        "--multiply 0",
        "--multiply 99999999",
        "--requests 0",
        "--shrink 3",
        "--speed 0",
        "--slowdown 0,1",
        "--slowdown 2",
        "--overhead late",
        "--load 80",
        "--load 0%",
        "--load 80% --first-token 1s",
        "--first-token 0ms",
        "--per-token soon",
        "--html /no/such/folder/page.html",
    ],
)
def test_an_impossible_value_is_refused_by_its_flag(refusal, write_trace, bad):
    assert bad.split()[0] in refusal(f"simulate {write_trace(chats(1))} {bad}")
