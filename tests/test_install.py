"""Installed as a user would, away from the checkout and without the test tools, it serves."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
import venv
from pathlib import Path

import openai
import pytest

from tests.checkpoints import SMOLLM2_135M

ROOT = Path(__file__).parents[1]
PINS = ROOT / "constraints.txt"


def wheel_from_sdist(folder):
    # Without --wheel, `build` makes the sdist and then builds the wheel from that alone.
    options = ["--outdir", folder, "--dependency-constraints-txt", PINS]
    subprocess.run([sys.executable, "-m", "build", *options, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this copy of the source is not a git repository")
    return f"git+{ROOT.as_uri()}"


def wait_until_ready(server, url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while server.poll() is None:
        try:
            return direct.open(f"{url}/health").close()
        except OSError:
            time.sleep(0.1)
    pytest.fail(f"the server ended with status {server.returncode}")


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", [wheel_from_sdist, git_url])
def test_an_installed_copy_serves(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("env", symlinks=os.name == "posix")
    pip = [sys.executable, "-m", "pip", "--python", "env/bin/python"]
    install = [*pip, "install", "--no-compile", "--constraint", PINS, source(tmp_path / "dist")]
    subprocess.run(install, check=True)
    installed = subprocess.check_output([*pip, "freeze"], text=True)
    assert "rorqual" in installed
    assert "torch" not in installed
    assert "transformers" not in installed

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    serve = ["env/bin/rorqual", "serve", SMOLLM2_135M, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(serve) as server:
        try:
            wait_until_ready(server, url)
            with openai.OpenAI(base_url=f"{url}/v1", api_key="test", max_retries=0) as client:
                stream = client.chat.completions.create(
                    model=SMOLLM2_135M,
                    messages=[{"role": "user", "content": "What is the capital of France?"}],
                    temperature=0,
                    max_tokens=30,
                    stream=True,
                )
                assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        finally:
            server.terminate()
