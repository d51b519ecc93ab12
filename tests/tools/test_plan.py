import pytest

from rorqual.cli import main
from rorqual.tools.plan.profile import measured_profile
from rorqual.util.units import parse_amount, parse_share

approx = pytest.approx

DAY = 86400
# One GPU in each pool, which costs 48 a day and fetches 8.64 + 86.4 + 17.28.
SMALL = (
    "plan --input-tokens 172.8M --output-tokens 8.64M --hit-rate 50% --prefill-rate 1000 "
    "--decode-rate 100 --prices 0.1,1,2 --gpu-hour 1"
)


def test_it_reproduces_the_published_v41_cluster(report):
    output = 1185 * 14_000 * DAY
    line = f"plan --input-tokens {155e12 - output} --output-tokens {output} --hit-rate 96%"
    line += " --prefill-rate 60,000 --decode-rate 14k --prices 0.003,0.15,0.60"
    plan = report(line)
    assert plan["output_tokens"] == approx(1.433e12, abs=5e8)
    assert plan["miss_tokens"] == approx(6.14e12, abs=5e9)
    assert (round(plan["prefill_gpus"]), plan["decode_gpus"]) == (1185, approx(1185))
    assert plan["revenue_per_day"] == approx(2.22e6, abs=5e3)
    shares = [
        round(100 * part / plan["revenue_per_day"]) for part in plan["revenue_by_kind"].values()
    ]
    assert shares == [20, 41, 39]
    assert plan["revenue_per_million"] == approx(0.0143, abs=5e-5)
    assert report(line, "--gpus", 2400)["break_even"]["gpu_hour"] == approx(38.61, abs=0.005)


@pytest.mark.parametrize(("gpu_hour", "cost"), [("$3", 0.73), ("6", 1.46)])
def test_a_billion_tokens_cost_what_the_worked_example_says(report, gpu_hour, cost):
    line = f"plan --input-tokens 990M --output-tokens 10M --hit-rate {970 / 990} --prices"
    line += f" 0.003,0.15,0.60 --prefill-rate 80000 --decode-rate 16000 --gpu-hour {gpu_hour}"
    plan = report(line)
    assert plan["busy_gpu_seconds"] == approx(875)
    assert plan["cost_per_day"] == approx(cost, abs=0.005)
    assert plan["revenue_per_day"] == approx(11.91)
    assert round(plan["break_even"]["gpu_hour"]) == 49
    assert report(f"{line} --peak-hours 8 --peak-price 2")["revenue_per_day"] == approx(23.82)


def test_v3_in_february_2025(report):
    plan = report(
        f"plan --input-tokens 608B --output-tokens 168B --hit-rate {342 / 608} "
        f"--prices 0.14,0.55,2.19 --gpu-hour 2 --gpus {226.75 * 8}"
    )
    assert plan["cost_per_day"] == approx(87_072)
    assert plan["revenue_per_day"] == approx(562_100)
    assert plan["markup"] == approx(5.45, abs=0.01)


def test_pools_are_sized_for_the_peak_and_paid_for_all_day(report):
    even = report(SMALL)
    peaked = report(f"{SMALL} --utilisation 50% --peak-hours 6 --peak-share 75% --peak-price 2")
    assert (even["prefill_gpus"], even["decode_gpus"], even["cost_per_day"]) == approx((1, 1, 48))
    assert (peaked["prefill_gpus"], peaked["cost_per_day"]) == approx((6, 6 * 48))
    assert peaked["revenue_per_day"] == approx(1.75 * even["revenue_per_day"])


def test_a_variable_sets_the_price_of_a_gpu(report, monkeypatch):
    monkeypatch.setenv("RORQUAL_GPU_HOUR", "2")
    assert report(SMALL.removesuffix("--gpu-hour 1"))["cost_per_day"] == approx(96)


def test_the_report_says_whose_speeds_it_takes(report, capsys):
    line = "plan --input-tokens 1B --output-tokens 10M --hit-rate 96%"
    main(line.split())
    assert capsys.readouterr().out.startswith("Profile     DeepSeek-V4.1 (built in")
    assert "not measured" in report(line)["profile"]
    assert report(line, "--decode-rate", 5)["profile"].endswith(", --decode-rate as given")


def test_machines_are_whole(report):
    plan = report(f"{SMALL} --utilisation 0.2 --gpus-per-machine 2")
    assert (plan["prefill_machines"], plan["cost_of_whole_machines"]) == (3, 12 * 24)
    assert report(f"{SMALL} --utilisation 0.1 --gpus-per-machine 2")["decode_machines"] == 5


def test_the_store_holds_what_was_computed_within_the_retention(report):
    plan = report(f"{SMALL} --retention 12h --token-bytes 1K")
    assert plan["store_bytes"] == (86_400_000 + 8_640_000) // 2 * 1024


@pytest.mark.parametrize("gpu_hour", [3, 25])
def test_the_break_even_volume_pays_for_all_the_machines_that_it_needs(report, gpu_hour):
    def plan(tokens):
        sides = f"--input-tokens {tokens / 2} --output-tokens {tokens / 2}"
        return report(f"plan {sides} --hit-rate 96% --gpu-hour {gpu_hour}")

    even = plan(plan(2e9)["break_even"]["tokens_per_day"])
    assert even["revenue_per_day"] == approx(even["cost_of_whole_machines"])


def test_at_each_break_even_point_nothing_is_earned(report):
    even = report(SMALL)["break_even"]
    dearer = SMALL.replace("--gpu-hour 1", f"--gpu-hour {even['gpu_hour']}")
    assert report(dearer)["profit_per_day"] == approx(0, abs=1e-9)
    assert report(SMALL, "--utilisation", even["utilisation"])["margin"] == approx(0, abs=1e-9)
    assert even["tokens_per_day"] * 112.32 / 181.44e6 == approx(16 * 24)
    assert report(f"{SMALL} --utilisation 40%")["break_even"]["tokens_per_day"] is None


def test_hits_spare_prefill_and_nothing_else(report):
    rows = {row["hit_rate"]: row for row in report(SMALL)["by_hit_rate"]}
    assert [rows[rate]["prefill_gpus"] for rate in (0, 0.5, 0.9)] == approx([2, 1, 0.2])
    assert [row["decode_gpus"] for row in rows.values()] == approx([1] * len(rows))


def test_free_devices_and_free_tokens_divide_nothing_by_zero(report, capsys):
    line = "plan --input-tokens 1M --output-tokens 0 --hit-rate 1 --prices 0,0,0 --gpu-hour 0"
    assert (report(line)["margin"], report(line)["markup"]) == (None, None)
    main(line.split())
    assert "> 100.0%" in capsys.readouterr().out


def test_the_text_report_gives_cost_and_revenue(capsys):
    main(SMALL.split())
    text = capsys.readouterr().out
    assert all(part in text for part in ("$48.00 a day", "$112.32 a day", "57.3% of revenue"))


def test_traffic_from_a_trace(report, write_trace):
    path = write_trace(
        [(0, 128, 10, [1, 2]), (7200, 256, 20, [1, 2, 3, 4]), (DAY / 2, 116, 20, [5])]
    )
    given = report("plan --trace", path)["inputs"]
    assert (given["input_tokens"], given["output_tokens"]) == (1000, 100)
    assert given["hit_rate"] == 128 / 500
    assert (given["peak_hours"], given["peak_share"]) == approx((1, 256 / 1000))
    assert report("plan --retention 1h --trace", path)["hit_rate"] == 0
    assert report("plan --hit-rate 0.7 --trace", path)["hit_rate"] == 0.7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "retention", "ceiling"),
    [("mooncake_synthetic.jsonl", "3d", 0.650), ("weka_agentic.jsonl.xz", "5m", 0.894)],
)
def test_published_traces_give_their_published_hit_rates(report, traces, name, retention, ceiling):
    plan = report("plan --retention", retention, "--trace", traces / name)
    assert plan["hit_rate"] == approx(ceiling, abs=0.002)


@pytest.mark.slow
def test_rates_from_a_bench_result(report, tiny_dense, tmp_path, capsys):
    main(["bench", str(tiny_dense), "--runs=1", "--json"])
    (path := tmp_path / "bench.json").write_text(capsys.readouterr().out)
    given = report("plan --input-tokens 1M --output-tokens 1M --hit-rate 0 --bench", path)["inputs"]
    assert f'"tokens_per_second": {given["prefill_rate"]}' in path.read_text()
    assert f'"tokens_per_second": {given["decode_rate"]}' in path.read_text()
    # Layers, K and V, channels and f16; a page may be padded.
    assert 1 <= given["token_bytes"] / (2 * 2 * 64 * 2) < 2
    assert measured_profile(path).cost().rows(100) > 0


def test_prices_from_a_sheet(report, tmp_path):
    (path := tmp_path / "prices.toml").write_text("hit = 0.1\nmiss = 1\noutput = 2")
    assert report(SMALL.replace("0.1,1,2", str(path))) == report(SMALL)


@pytest.mark.parametrize(
    ("text", "number"),
    [("155T", 155e12), ("1.5e12", 1.5e12), ("608b", 608e9), (" 60,000 ", 6e4), ("1 200 k", 1.2e6)],
)
def test_numbers_as_people_type_them(text, number):
    assert parse_amount("", text) == number
    assert parse_share("", "96 %") == parse_share("", ".96") == 0.96


@pytest.mark.parametrize(
    "bad",
    [
        *(f"--input-tokens={each}" for each in ("-5", "nan", "inf", "1e999", "1,5", "5%", "", "T")),
        *(f"--hit-rate={each}" for each in ("96", "101%", "-0.1", "most")),
        *(f"--prices={each}" for each in ("1,2", "1", "1,2,x", "1,-2,3", "1,2,3,4")),
        *(f"--{name}=0" for name in ("prefill-rate", "decode-rate", "utilisation", "gpus")),
        *("--gpu-hour=-1", "--peak-hours=25", "--peak-share=1", "--retention=soon"),
        *("--gpus-per-machine=0", "--token-bytes=0", "--decode-rate=1e-300"),
    ],
)
def test_an_impossible_value_is_refused_by_its_flag(refusal, bad):
    flag, words = bad.partition("=")[0], SMALL.split()
    if flag in words:
        del words[words.index(flag) : words.index(flag) + 2]
    assert flag in refusal(" ".join(words), bad)


def test_what_is_missing_is_named(refusal, write_trace, tmp_path):
    assert "--input-tokens is required" in refusal("plan")
    assert "at least 50.0%" in refusal(f"{SMALL} --peak-hours 12 --peak-share 0.4")
    assert "--hit-rate" in refusal("plan --trace", write_trace([(0, 5, 5, []), (1, 5, 5, [])]))
    assert "one moment" in refusal("plan --trace", write_trace([(0, 5, 5, [])]))
    assert "no requests" in refusal("plan --trace", write_trace([]))
    (path := tmp_path / "bench.json").write_text("{}")
    assert "no result of `rorqual bench" in refusal(f"{SMALL} --bench", path)
