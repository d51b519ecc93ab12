import json
from pathlib import Path

import pytest

from rorqual.cli import main

TRACES = Path(__file__).parents[3] / "shared/traces"


@pytest.fixture
def traces():
    if not TRACES.is_dir():
        pytest.skip(f"the traces are not in {TRACES}")
    return TRACES


@pytest.fixture
def report(capsys):
    """Runs a command, and gives its JSON."""

    def run(line, *more):
        main([*line.split(), *map(str, more), "--json"])
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail, and gives its one line."""

    def run(line, *more):
        with pytest.raises(SystemExit) as exit_:
            main([*line.split(), *map(str, more)])
        printed = capsys.readouterr()
        assert exit_.value.code
        assert not printed.out
        [message] = printed.err.splitlines()
        return message

    return run


@pytest.fixture
def write_trace(tmp_path):
    """Each request is (seconds, input tokens, output tokens, ids of 64-token blocks)."""

    def write(requests):
        names = ("timestamp", "input_length", "output_length", "hash_ids")
        lines = (
            dict(zip(names, (seconds * 1000, *rest), strict=True), block_size=64)
            for seconds, *rest in requests
        )
        (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return path

    return write
