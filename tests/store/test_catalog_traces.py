import gzip
import json
import lzma
from itertools import islice
from pathlib import Path

import pytest

from benchmarks.retention import POLICIES, load, replay
from rorqual.tools.traces import TracedRequest, TraceError, read_trace

TRACES = Path(__file__).parents[3] / "shared/traces"
needs_traces = pytest.mark.skipif(not TRACES.is_dir(), reason=f"the traces are not in {TRACES}")

MOONCAKE = {"timestamp": 1500, "input_length": 1030, "output_length": 7, "hash_ids": [0, 1, 2]}
TURN = {"t": 2.5, "type": "n", "in": 130, "out": 9, "hash_ids": [1, 2]}
WEKA = {"block_size": 64, "requests": [TURN, {"type": "subagent", "requests": [TURN]}]}
TEXT = "".join(json.dumps(line) + "\n" for line in (MOONCAKE, WEKA, WEKA))


@pytest.mark.slow
@needs_traces
@pytest.mark.parametrize(
    ("name", "ceiling"), [("mooncake_conversation", 0.373), ("mooncake_synthetic", 0.650)]
)
def test_with_room_for_all_the_store_reaches_the_published_ceiling(name, ceiling):
    workload = load(TRACES / f"{name}.jsonl")
    assert workload.ceiling == pytest.approx(ceiling, abs=0.0005)
    assert replay(workload, POLICIES["ours"], None) == pytest.approx(ceiling, abs=0.01)


@pytest.mark.slow
@needs_traces
def test_with_room_for_all_the_store_reaches_the_agentic_ceiling(tmp_path):
    """The benchmark replays all the conversations, which takes too long for here."""
    path = TRACES / "weka_agentic.jsonl.xz"
    assert load(path).ceiling == pytest.approx(0.951, abs=0.0005)
    with lzma.open(path) as lines:
        (path := tmp_path / "first").write_bytes(b"".join(islice(lines, 8)))
    workload = load(path)
    assert replay(workload, POLICIES["ours"], None) == pytest.approx(workload.ceiling, abs=0.01)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.upper().encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig") + b" \r\n",
        TEXT.replace("\n", "\n \n").encode(),
        TEXT.encode("utf-16"),
        lzma.compress(TEXT.encode()),
        gzip.compress(TEXT.encode()),
    ],
    ids=["plain", "capitals", "windows", "blank lines", "utf-16", "xz", "gzip"],
)
def test_both_formats_are_read_however_they_were_saved(tmp_path, content):
    (path := tmp_path / "trace").write_bytes(content)
    assert list(read_trace(path)) == [
        TracedRequest(1.5, 1030, 7, 512, [0, 1]),
        TracedRequest(2.5, 130, 9, 64, [1, 2], conversation=2),
        TracedRequest(2.5, 130, 9, 64, [1, 2], conversation=3),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode() + b"\n{", "line 5"),
        (json.dumps(MOONCAKE | {"input_length": -1}).encode(), "line 1: .*input_length"),
        (json.dumps(WEKA | {"block_size": 0}).encode(), "line 1: .*block_size"),
        (b"{}", "line 1: .*timestamp"),
        (lzma.compress(TEXT.encode())[:-20], "cannot read"),
        (b"\x80\x81", "cannot read"),
    ],
    ids=range(6),
)
def test_a_broken_trace_is_refused_with_its_line(tmp_path, content, message):
    (path := tmp_path / "trace").write_bytes(content)
    with pytest.raises(TraceError, match=message):
        list(read_trace(path))
