import json
from datetime import datetime
from decimal import Decimal

import pytest

from rorqual.cli import main
from rorqual.core.errors import StartupError
from rorqual.server.metering.ledger import Entry, Ledger, Tally
from rorqual.server.metering.prices import PriceSheet

# DeepSeek's prices for Flash, which are halved outside its peak hours.
SHEET = """\
currency = "USD"
hit = 0.003
miss = 0.15
output = 0.60

[peak]
hours = ["01:00-04:00", "06:00-10:00"]
days = ["mon", "tue", "wed", "thu", "fri"]
holidays = [2026-10-01]
hit = 0.006
miss = 0.30
output = 1.20
"""
USED = Tally(3, 2_000_000, 1_000_000, 500_000)
OFF_PEAK, PEAK = Decimal("0.456"), Decimal("0.912")


def moment(text):
    return int(datetime.fromisoformat(f"{text}Z").timestamp())


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "prices.toml").write_bytes(text.encode(encoding))
        return PriceSheet.read(tmp_path / "prices.toml")

    return read


@pytest.mark.parametrize(
    ("time", "cost"),
    [
        ("2026-09-30 00:45", OFF_PEAK),
        ("2026-09-30 01:00", PEAK),
        ("2026-09-30 03:45", PEAK),
        ("2026-09-30 04:00", OFF_PEAK),
        ("2026-09-30 09:45", PEAK),
        ("2026-10-01 02:00", OFF_PEAK),  # A holiday.
        ("2026-10-03 02:00", OFF_PEAK),  # A Saturday.
    ],
)
def test_peak_hours(read, time, cost):
    assert read(SHEET).cost(moment(time), USED) == cost


def test_peak_hours_over_midnight_follow_their_zone_through_the_year(read):
    local = SHEET.replace(
        '["01:00-04:00", "06:00-10:00"]', '"22:30-02:00"\ntimezone = "Europe/Oslo"'
    )
    times = ["2026-01-07 21:15", "2026-01-07 21:30", "2026-01-07 00:45"]
    times += ["2026-07-08 20:30", "2026-07-08 00:45"]
    costs = [read(local).cost(moment(time), USED) for time in times]
    assert costs == [OFF_PEAK, PEAK, PEAK, PEAK, OFF_PEAK]


def test_a_sheet_as_people_type_and_save_it(read):
    typed = SHEET.replace('"01:00-04:00"', '"1:00 \N{EN DASH} 4:00"').replace('"mon"', '"Monday"')
    typed = typed.replace("2026-10-01", '"2026-10-01"').replace("\n", "\r\n")
    typed = typed.replace("= 0.15", '=\N{NO-BREAK SPACE}"0.15"')
    assert read(typed, "utf-8-sig") == read(typed, "utf-16") == read(SHEET)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("miss = 0.15\n", "", "miss must be the price"),
        ("0.15", "-1", "miss must be the price"),
        ("0.15", "nan", "miss must be the price"),
        ("1.20", '"$1.20"', "peak.output must be the price"),
        ("0.15", "0,15", r"not valid TOML.*line 3"),
        ("holidays", "holiday", "'peak.holiday' is none of"),
        ("[peak]", "[[peak]]", "one table"),
        ("[peak]", "[models.a]\nhit = 0\n[peak]", "for the model 'a', miss must be"),
        ("[peak]", "[models.qwen3.5]\nhit = 0\n[peak]", "a name with a dot needs quotes"),
        ("[peak]", "[[models]]\n[peak]", "a table for each model"),
        ("04:00", "04:10", "quarter hours.*04:10"),
        ("04:00", "25:00", "quarter hours.*25:00"),
        ('"fri"', '"fr"', "peak.days.*'fr'"),
        ("2026-10-01", '"01/10/2026"', "peak.holidays.*01/10/2026"),
        ("[peak]", '[peak]\ntimezone = "Oslo"', "peak.timezone.*'Oslo'"),
    ],
)
def test_a_mistake_is_named(read, old, new, complaint):
    with pytest.raises(StartupError, match=complaint):
        read(SHEET.replace(old, new))


@pytest.fixture
def usage(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "prices.toml").write_text(SHEET)
    Ledger().add(
        {
            Entry(moment("2026-09-29 02:00"), "bo", "lab", "big"): USED,
            Entry(moment("2026-09-30 02:00"), "ada", "lab", "big"): USED,
            Entry(moment("2026-09-30 05:00"), "ada", "lab", "big"): USED,
        }
    )

    def run(options=""):
        main(["keys", "usage", *options.split()])
        return capsys.readouterr().out

    return run


def test_the_usage_command(usage):
    assert [line.split() for line in usage("--prices prices.toml").splitlines()] == [
        ["NAME", "TENANT", "REQUESTS", "HIT", "MISS", "OUTPUT", "COST", "USD"],
        ["ada", "lab", "6", "4000000", "2000000", "1000000", "1.368000"],
        ["bo", "lab", "3", "2000000", "1000000", "500000", "0.912000"],
        ["(total)", "9", "6000000", "3000000", "1500000", "2.280000"],
    ]
    assert "COST" not in usage()


def test_a_model_with_prices_of_its_own(usage, tmp_path):
    own = '[models."org/small-1.5"]\nhit = 0\nmiss = 0.01\noutput = 0.02\n'
    (tmp_path / "prices.toml").write_text(SHEET + own)
    at_peak = moment("2026-09-30 02:00")
    Ledger().add({Entry(at_peak, "bo", "lab", model): USED for model in ("org/small-1.5", "")})
    rows = [line.split() for line in usage("--prices prices.toml").splitlines()]
    assert [[*row[:3], row[-1]] for row in rows] == [
        ["NAME", "TENANT", "MODEL", "USD"],
        ["ada", "lab", "big", "1.368000"],
        ["bo", "lab", "-", "0.912000"],
        ["bo", "lab", "big", "0.912000"],
        ["bo", "lab", "org/small-1.5", "0.020000"],
        ["(total)", "15", "10000000", "3.212000"],
    ]


def test_the_usage_command_as_json_for_a_span(usage, monkeypatch):
    monkeypatch.setenv("RORQUAL_PRICES", "prices.toml")
    report = json.loads(usage("--json --since 2026-09-30 --until 2026-09-30T07:00+02:00"))
    total = {"hit_tokens": 2_000_000, "miss_tokens": 1_000_000, "output_tokens": 500_000}
    total |= {"requests": 3, "cost": 0.912}
    ada = {"name": "ada", "tenant": "lab", "models": [{"model": "big"} | total]} | total
    assert report == {"keys": [ada], "total": total, "currency": "USD"}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--usage absent.db", "absent.db (see --usage): No such file"),
        ("--usage prices.toml", "not a database"),
        ("--prices absent.toml", "cannot read the price sheet"),
        ("--since yesterday", "since must be like"),
        ("--until 2026-09-30T07:05", "quarter hour"),
    ],
)
def test_the_usage_command_fails_in_one_line(usage, capsys, options, complaint):
    with pytest.raises(SystemExit):
        usage(options)
    [line] = capsys.readouterr().err.splitlines()
    assert complaint in line
