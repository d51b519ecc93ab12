import json

import pytest

from rorqual.cli import main
from rorqual.core.options import EngineOptions
from rorqual.models import Checkpoint, load_model
from rorqual.tools.bench.limits import Roofline
from rorqual.tools.bench.workloads import Workload, generation_speed

pytestmark = pytest.mark.slow


def test_the_report(tiny_moe, capsys):
    main(["bench", str(tiny_moe), "--runs", "2", "--profile", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert list(report["workloads"]) == ["prefill", "decode", "8-streams"]
    assert report["skipped"] == ["prefill-4k", "decode-4k"]
    for result in report["workloads"].values():
        assert len(result["runs"]) == 2
        assert result["share_of_limit"] == result["tokens_per_second"] / result["limit"] > 0
        assert {"attend", "mix experts", "linear 128 to 320"} < result["seconds_per_token"].keys()
        assert result["seconds_per_token"]["attend"] > 0


def test_the_table(tiny_dense, capsys):
    main(["bench", str(tiny_dense), "--workload", "decode", "--weights", "q4", "--profile"])
    words = ["q4 weights", "GB/s", "\ndecode ", "%\ngated linear 128 to 192"]
    assert all(map(capsys.readouterr().out.replace("SHARE\n", "%\n").__contains__, words))


def test_an_unknown_workload(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "any", "--workload", "quick"])
    assert "no workload 'quick'; choose from prefill," in capsys.readouterr().err


def test_limits_count_what_a_step_must_do(tiny_dense):
    model, options = load_model(Checkpoint.open(str(tiny_dense))), EngineOptions(kv="f16")
    layers, head = 2 * 128 * (256 + 128 + 3 * 192), 128 * 320
    weights = layers * 33 / 32 + 2 * (256 + 128 + 2 * 192 + 128) * 4 + head * 34 / 32
    read = weights + 2 * 100 * 2 * 64 * 2  # Layers, keys, K and V, channels, f16.
    assert Roofline(read, 1e30, 1e30).speed(model, options, Workload(99, 2)) == pytest.approx(1)
    seconds = 2 * (10 * layers + head) / 7 + 2 * 10 * 5 * 128 * 4 / 3
    assert Roofline(1e30, 3, 7).speed(model, options, Workload(10)) == pytest.approx(10 / seconds)

    # By default a step needs two bytes of each channel and two scales, and multiplies bytes.
    options = EngineOptions()
    read = weights + 2 * 100 * 2 * (32 * 2 + 4)
    assert Roofline(read, 1e30, 1e30).speed(model, options, Workload(99, 2)) == pytest.approx(1)
    seconds = (2 * (10 * layers + head) + 2 * 10 * 5 * 128 * 4) / 7
    assert Roofline(1e30, 3, 7).speed(model, options, Workload(10)) == pytest.approx(10 / seconds)


def test_generation_is_timed_from_the_last_first_token():
    assert generation_speed([[(1, 1), (2, 1), (3, 2)], [(2, 1), (4, 3)]]) == 2.5


@pytest.mark.parametrize(
    ("option", "timed"),
    [
        ("--max-context=1", []),
        ("--max-context=136", ["8-streams"]),  # Each stream has a context of its own.
        ("--max-context=513", ["prefill", "decode", "8-streams"]),
        ("--memory=32K", []),  # One page.
        ("--memory=192K", ["decode"]),
    ],
)
def test_only_workloads_that_fit_are_timed(tiny_dense, capsys, monkeypatch, option, timed):
    monkeypatch.setattr(Roofline, "measure", lambda threads: Roofline(1, 1, 1))
    main(["bench", str(tiny_dense), "--runs=1", "--profile", "--json", option])
    assert list(json.loads(capsys.readouterr().out)["workloads"]) == timed
