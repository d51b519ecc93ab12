"""A real model calls a tool and uses its result, in a real server that is then started again."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

from rorqual.cli import main
from tests.checkpoints import GRANITE_MOE
from tests.server.sdks import APIS, Responses, result, tool, user

pytestmark = pytest.mark.slow

WEATHER = tool("get_weather", "Get the current weather in a city.", city={"type": "string"})
OPTIONS = {"tools": [WEATHER], "max_tokens": 80}
GREEDY = {"temperature": 0}
QUESTION = user("What is the weather in Paris right now?")
REPORT = '{"temperature_celsius": 23, "sky": "foggy"}'


@contextmanager
def granite(folder):
    command = [sys.executable, "-m", "rorqual", "serve", GRANITE_MOE, "--port", "0"]
    command += ["--memory", "256M", "--api-key", "test"]
    command += ["--store", folder / "store", "--usage", folder / "usage.db"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with granite(tmp_path_factory.mktemp("granite")) as url:
        yield url


@pytest.mark.parametrize("kind", APIS)
def test_granite_calls_a_tool_and_uses_its_result(url, kind, streamed):
    with kind(url, streamed) as api:
        first = api.ask(QUESTION, **OPTIONS, extra=GREEDY)
        assert (first.called, first.finish) == ([("get_weather", {"city": "Paris"})], "tool_calls")
        second = api.ask(
            QUESTION, first, result(first.calls[0].id, REPORT), **OPTIONS, extra=GREEDY
        )
    assert (second.finish, "23" in second.text, "fog" in second.text) == ("stop", True, True)
    assert second.cached_tokens >= first.prompt_tokens + first.output_tokens - 1


def test_a_stored_response_its_cache_and_its_usage_outlive_the_server(tmp_path, capsys):
    with granite(tmp_path) as url, Responses(url) as api:
        first = api.ask(QUESTION, **OPTIONS, extra=GREEDY)
    with granite(tmp_path) as url, Responses(url) as api:
        chained = GREEDY | {"previous_response_id": first.raw.id}
        second = api.ask(result(first.calls[0].id, REPORT), **OPTIONS, extra=chained)
    assert "23" in second.text
    assert second.cached_tokens > 0

    main(["keys", "usage", "--usage", str(tmp_path / "usage.db"), "--json"])
    [used] = json.loads(capsys.readouterr().out)["keys"]
    assert (used["requests"], used["hit_tokens"]) == (2, second.cached_tokens)
    assert used["hit_tokens"] + used["miss_tokens"] == first.prompt_tokens + second.prompt_tokens
    assert used["output_tokens"] == first.output_tokens + second.output_tokens
