"""A real model behind a real `rorqual serve` process."""

import re
import shutil
import signal
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from rorqual.tools.traces import read_trace
from tests.checkpoints import SMOLLM2_135M

# The SDK warns that Completions is deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
STORY = [{"role": "user", "content": "Tell me a story."}]


@contextmanager
def serve(log, model, *options, trust=True):
    command = [sys.executable, "-m", "rorqual", "serve", model, "--port", "0", "--memory", "256M"]
    with (
        log.open("w") as stderr,
        subprocess.Popen(
            [*command, *options], stdout=subprocess.PIPE, stderr=stderr, text=True
        ) as process,
    ):
        try:
            ready = re.fullmatch(r"Serving (\S+) at (\S+) with .+\n", process.stdout.readline())
            assert ready, log.read_text()
            assert ready[1] == str(model)
            direct = openai.DefaultHttpxClient(trust_env=False, verify=trust)
            with openai.OpenAI(
                base_url=f"{ready[2]}/v1", api_key="test", max_retries=0, http_client=direct
            ) as client:
                yield process, client
        finally:
            process.kill()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("serve") / "log", SMOLLM2_135M) as (_, sdk):
        yield sdk


def chat(client, messages, **fields):
    fields = {"max_tokens": 16} | fields
    return client.chat.completions.create(model="any", messages=messages, **fields)


def texts(answer):
    return [choice.message.content for choice in answer.choices]


def test_it_answers_and_stops_by_itself(client):
    [choice] = chat(client, QUESTION, temperature=0, max_tokens=64).choices
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    assert choice.finish_reason == "stop"


def test_a_stream_equals_the_whole_reply(client):
    fields = {"seed": 1, "logprobs": True, "top_logprobs": 2}
    [whole] = chat(client, STORY, **fields).choices
    chunks = [chunk.choices[0] for chunk in chat(client, STORY, stream=True, **fields)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == whole.message.content
    assert [each for chunk in chunks for each in chunk.logprobs.content] == whole.logprobs.content


def test_seeded_replies_repeat_alone_or_in_a_crowd(client):
    alone = texts(chat(client, STORY, seed=7, n=2))
    with ThreadPoolExecutor(3) as pool:
        crowd = list(pool.map(lambda seed: texts(chat(client, STORY, seed=seed, n=2)), [7, 8, 7]))
    assert alone == crowd[0] == crowd[2] != crowd[1]
    assert alone[0] != alone[1]


def test_a_follow_up_turn_hits_the_cache_of_its_own_salt_only(client):
    def turn(messages, salt):
        return chat(client, messages, temperature=0, max_tokens=32, extra_body={"cache_salt": salt})

    first = turn(STORY, "a")
    history = [*STORY, {"role": "assistant", "content": texts(first)[0]}, *QUESTION]
    hit, cold = turn(history, "a"), turn(history, "b")
    assert hit.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert texts(hit) == texts(cold)


def test_scoring_a_text_gives_the_logprobs_of_generating_it(client):
    fields = {"model": "any", "temperature": 0, "logprobs": 1}
    [made] = client.completions.create(prompt="The sky is", max_tokens=6, **fields).choices
    text = "The sky is" + made.text
    [scored] = client.completions.create(prompt=text, max_tokens=0, echo=True, **fields).choices
    assert scored.logprobs.token_logprobs[3:] == made.logprobs.token_logprobs


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_a_running_reply_finish(tmp_path, number):
    with serve(tmp_path / "log", SMOLLM2_135M) as (process, client):
        fields = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        stream = chat(client, STORY, stream=True, max_tokens=100, **fields)
        process.send_signal(number)
        assert list(stream)[-1].usage.completion_tokens == 100
        assert process.wait() == 0
    log = (tmp_path / "log").read_text()
    assert f"{stream.response.headers['x-request-id']} POST /v1/chat/completions 200" in log
    assert "Traceback" not in log
    assert "story" not in log


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the test certificate")
def test_tls_and_a_template_of_ones_own(tmp_path, tiny_dense):
    cert, key, template = tmp_path / "cert.pem", tmp_path / "key.pem", tmp_path / "template"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    subprocess.run(
        [*make.split(), "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key], check=True
    )
    template.write_text("{{ eos_token * 3 }}")
    options = ["--tls-cert", cert, "--tls-key", key, "--chat-template", template]
    trust = ssl.create_default_context(cafile=cert)
    with serve(tmp_path / "log", tiny_dense, *options, trust=trust) as (process, client):
        assert client.base_url.scheme == "https"
        assert chat(client, STORY).usage.prompt_tokens == 3
        process.terminate()  # The client's idle connection must not hold this up.
        assert process.wait() == 0


def test_a_trace_log_and_prices_of_ones_own(tmp_path, tiny_dense):
    options = ["--trace-log", tmp_path / "trace", "--prices", "1,1000001,5"]
    with serve(tmp_path / "log", tiny_dense, *options) as (process, client):
        for _ in range(2):
            client.completions.create(model="any", prompt=[5] * 70, max_tokens=1)
        saved = client.get(str(client.base_url.join("/status")), cast_to=object)["saved"]
        assert saved["money"] == 69
        process.terminate()
        assert process.wait() == 0
    first, second = read_trace(tmp_path / "trace")
    assert (first.input_tokens, len(first.blocks), first.blocks) == (70, 1, second.blocks)


def test_the_first_line_says_how_to_use_a_gpu_that_is_idle(tiny_dense):
    script = "import rorqual.util.host as h; h.has_gpu = lambda: 1; import rorqual.__main__"
    options = ["--port", "0", "--memory", "16M", "--store", "none"]
    command = [sys.executable, "-c", script, "serve", tiny_dense, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline()
        process.kill()
    assert line.endswith(". The GPU is idle: --backend torch uses it\n")
