import gzip
from datetime import datetime, timedelta, timezone

import pytest

from rorqual.tools.plan.store import BlockStore, hits
from rorqual.tools.traces import TraceError, read_trace
from rorqual.tools.traces.timeline import Timeline

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
START = datetime(2024, 2, 29, 23, 59, 58, 500000)
ROWS = [(0, 4808, 10), (1.25, 34, 1200), (12 * 3600 + 2, 110, 27)]  # Past midnight, and noon.


def table(spell=lambda at: f"{at:%Y-%m-%d %H:%M:%S.%f}0", separator=",", count=str):
    rows = [(spell(START + timedelta(seconds=s)), count(i), count(o)) for s, i, o in ROWS]
    return "".join(separator.join(row) + "\n" for row in [HEADER.split(","), *rows])


def read(tmp_path, content):
    (path := tmp_path / "trace").write_bytes(content.encode() if type(content) is str else content)
    return [each[:3] for each in read_trace(path)]


SAVED = {
    "clean": table(),
    "tabs": table(separator="\t"),
    "bars": table(separator=" | "),
    "german": table(
        lambda at: f"{at:%d.%m.%Y %H:%M:%S,%f}", ";", lambda n: f"{n:,}".replace(",", ".")
    ),
    "american": table(lambda at: f"{at:%m/%d/%Y %I:%M:%S.%f %p}", count=lambda n: f'"{n:,}"'),
    "words": table(lambda at: f'"{at:%a, %d %b %Y %H:%M:%S.%f} GMT"'),
    "iso": table(lambda at: f"{at.isoformat()}Z".lower(), count=lambda n: f"{n}.0"),
    "zones": table(lambda at: str(at.astimezone(timezone(timedelta(minutes=-at.hour * 10))))),
    "unix": table(lambda at: str(at.timestamp())),
    "unix milliseconds": table(lambda at: str(round(at.timestamp() * 1000))),
    "capitals": table().upper(),
    "spaced names": table().replace("Tokens", " tokens"),
    "windows": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": table().replace("\n", "\r"),
    "empty rows": "\n" + table().replace("\n", "\n,,\n \n"),
    "title": "Requests, February\n\n" + table(),
    "utf-16": table(separator="\t").encode("utf-16"),
    "gzip": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_is_read_however_it_was_saved(tmp_path, form):
    assert read(tmp_path, SAVED[form]) == ROWS


def test_day_and_month_are_not_guessed(tmp_path):
    one_day = f"{HEADER}\n01/02/2024 10:00:00,1,1\n01/02/2024 10:01:00,1,1\n"
    assert read(tmp_path, one_day)[-1] == (60, 1, 1)
    with pytest.raises(TraceError, match=r"line 4: '02/02/2024 .* day or month first"):
        read(tmp_path, two_days := one_day + "02/02/2024 10:00:00,1,1\n")
    assert read(tmp_path, two_days + "13/02/2024 10:00:00,1,1")[2] == (86400, 1, 1)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("2024-03-01 12:00:00,-5,1", "ContextTokens"),
        ("2024-03-01 12:00:00,5,1.5", "GeneratedTokens"),
        ("2024-03-01 12:00:00,5,", "GeneratedTokens"),
        ("2024-03-01 12:00:00,5", "2 cells"),
        ("2024-03-01 12:00:00,4,808,10", "4 cells"),
        ("2024-02-30 12:00:00,5,1", "TIMESTAMP"),
        ("soon,5,1", "TIMESTAMP"),
    ],
)
def test_a_broken_row_is_refused_by_its_line(tmp_path, row, cause):
    with pytest.raises(TraceError, match=f"line 6: .*{cause}"):
        read(tmp_path, f"{table()}\n{row}")


def test_another_kind_of_file_is_refused(tmp_path):
    with pytest.raises(TraceError, match="line 1: neither a JSON object nor a header"):
        read(tmp_path, "name,age\nAda,36\n")


def test_unix_seconds_are_not_taken_for_milliseconds(write_trace):
    with pytest.raises(TraceError, match="line 1: timestamp looks like Unix seconds"):
        Timeline.read(write_trace([(1_700_000, 5, 5, [])]))
    assert Timeline.read(write_trace([(0, 5, 5, []), (1_700_000, 5, 5, [])])).seconds == 1_700_000


@pytest.mark.slow
def test_azures_published_table_is_read_whole(traces):
    timeline = Timeline.read(traces / "azure_2023_code.csv")
    assert (len(timeline.arrivals), timeline.seconds // 60) == (8819, 57)
    assert round(timeline.input_tokens / 8819) == 2048


def test_copies_bring_more_traffic_and_no_more_hits(write_trace):
    timeline = Timeline.read(write_trace([(17, 200, 1, [1, 2, 3]), (7, 130, 1, [1, 2])]))
    assert [each[:2] for each in timeline.arrivals] == [(0, 130), (10, 200)]
    tripled = timeline.multiplied(3)
    assert hits(tripled, BlockStore(64)) == [0, 0, 0, 128, 128, 128]
    assert len({each.seconds for each in tripled.arrivals}) == 6
