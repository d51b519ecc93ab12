"""Installed as a user would, with the newest releases and without the test tools, it serves."""

import json
import os
import socket
import subprocess
import sys
import time
import tomllib
import urllib.request
import venv
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests import ggufs
from tests.checkpoints import SMOLLM2_135M

ROOT = Path(__file__).parents[1]
PINS = ROOT / "constraints.txt"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
# transformers holds the suite to an old release of tokenizers, so these run again without it.
TOKENIZER_TESTS = [
    "tests/frontend/test_tokenizer.py",
    "tests/frontend/test_control.py",
    "tests/cli/test_explain.py",
    "tests/models/test_gguf_text.py::test_a_byte_level_tokenizer_matches_its_original",
    "tests/models/test_gguf_text.py::test_a_sentencepiece_tokenizer_matches_its_original",
]

pytestmark = pytest.mark.timeout(1200)


def without_a_compiler(env):
    """Give variables with which no program is found but the environment's own."""
    kept = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX")}
    return kept | {"PATH": str(env / "bin")}


def pip(env, *arguments, variables=None):
    command = [sys.executable, "-m", "pip", "--python", env / "bin" / "python", *arguments]
    return subprocess.check_output(command, text=True, env=variables)


def install(env, *arguments, variables=None):
    venv.create(env, symlinks=os.name == "posix")
    pip(env, "install", "--no-compile", *arguments, variables=variables)
    installed = pip(env, "freeze")
    assert "rorqual" in installed
    assert "torch" not in installed
    assert "transformers" not in installed
    return env


@pytest.fixture(scope="module", autouse=True)
def away_from_the_checkout(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("elsewhere"))
        for name in ("PYTHONPATH", "PIP_CONSTRAINT"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    # The pins hold only the build tools, at their floors; the other install takes their newest.
    folder = tmp_path_factory.mktemp("wheel")
    make = ["make", "wheel", f"PYTHON={sys.executable}", f"DIST={folder}"]
    subprocess.run(make, cwd=ROOT, check=True)
    (wheel,), env = folder.glob("rorqual-*-manylinux*.whl"), folder / "env"
    return install(env, "--only-binary", ":all:", wheel, variables=without_a_compiler(env))


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    if not (ROOT / ".git").exists():
        pytest.skip("this copy of the source is not a git repository")
    return install(tmp_path_factory.mktemp("git") / "env", f"git+{ROOT.as_uri()}")


def wait_until_ready(server, url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while server.poll() is None:
        try:
            return direct.open(f"{url}/health").close()
        except OSError:
            time.sleep(0.1)
    pytest.fail(f"the server ended with status {server.returncode}")


@contextmanager
def serving(env, model):
    """Give a function that sends a chat to the installed server."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    serve = [env / "bin" / "rorqual", "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(serve, env=without_a_compiler(env)) as server:
        try:
            wait_until_ready(server, url)
            with openai.OpenAI(base_url=f"{url}/v1", api_key="test", max_retries=0) as client:
                yield lambda messages, **options: client.chat.completions.create(
                    model="any", messages=messages, temperature=0, max_tokens=60, **options
                )
        finally:
            server.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_an_installed_copy_serves(source, request):
    with serving(request.getfixturevalue(source), SMOLLM2_135M) as chat:
        chunks = chat(QUESTION, stream=True)
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        reply = chat(QUESTION, response_format=schema).choices[0].message
        assert json.loads(reply.content).keys() == {"city"}

        visit = {"name": "visit", "parameters": CITY, "strict": True}
        tools = [{"type": "function", "function": visit}]
        reply = chat(QUESTION, tools=tools, tool_choice="required").choices[0].message
        assert json.loads(reply.tool_calls[0].function.arguments).keys() == {"city"}


@pytest.mark.slow
def test_an_installed_copy_serves_a_gguf_file(from_wheel, tiny_dense, tmp_path, monkeypatch):
    monkeypatch.setenv("RORQUAL_CACHE", str(tmp_path))
    with serving(from_wheel, ggufs.write(tmp_path / "m.gguf", *ggufs.describe(tiny_dense))) as chat:
        schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        reply = chat(QUESTION, response_format=schema).choices[0].message
        assert json.loads(reply.content).keys() == {"city"}


@pytest.mark.slow
def test_the_newest_tokenizers_give_the_same_tokens(from_wheel, tmp_path):
    tools = ["gguf", "hypothesis", "pytest", "pytest-timeout", "sentencepiece"]
    pip(from_wheel, "install", "--no-compile", "--constraint", PINS, *tools)
    assert "tokenizers==0." not in pip(from_wheel, "freeze")
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "tests"]
    tests = [f"{ROOT}/{each}" for each in TOKENIZER_TESTS]
    subprocess.run([from_wheel / "bin" / "python", "-m", "pytest", *options, *tests], check=True)


def users_requirements():
    whole = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = whole["project"]["optional-dependencies"]
    yield from whole["build-system"]["requires"] + whole["project"]["dependencies"]
    for name in sorted(extras.keys() - {"test", "lint", "bench"}):
        yield from extras[name]


@pytest.mark.parametrize("wanted", list(map(Requirement, users_requirements())), ids=str)
def test_a_dependency_has_the_floor_that_the_suite_runs_on_and_a_ceiling(wanted):
    lines = [line.split("==") for line in PINS.read_text().splitlines() if "==" in line]
    pins = {canonicalize_name(name): Version(version) for name, version in lines}
    bounds = {each.operator: Version(each.version) for each in wanted.specifier}
    assert bounds.keys() == {">=", "<"}
    pin = pins[canonicalize_name(wanted.name)]
    assert bounds[">="] <= pin if wanted.name in ("torch", "triton") else bounds[">="] == pin
