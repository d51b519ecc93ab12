"""Running the real agents against a server on loopback, as docs/clients.md sets them up."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

KEY = "test-key"
_INSTALLED = Path(sys.prefix) / "clients" / "node_modules"  # By `make test`.

_CODEX_CONFIG = """\
model = "{model}"
model_provider = "rorqual"
check_for_update_on_startup = false

[model_providers.rorqual]
name = "Rorqual"
base_url = "{url}/v1"
env_key = "RORQUAL_KEY"
request_max_retries = 0
stream_max_retries = 0

[analytics]
enabled = false

[feedback]
enabled = false

[otel]
metrics_exporter = "none"

[features]
apps = false
plugins = false
"""


def claude(url, folder, *arguments):
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_RETRIES": "0",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_TELEMETRY": "1",
    }
    # The package's own launcher for installations that ran no scripts.
    launcher = "@anthropic-ai/claude-code/cli-wrapper.cjs"
    return _run(launcher, ["--print", *arguments], environment, folder)


def codex(url, folder, *arguments, model="rorqual"):
    settings = folder / "home" / ".codex"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "config.toml").write_text(_CODEX_CONFIG.format(url=url, model=model))
    # Its sandbox needs kernel features that containers lack, and the commands are the test's own.
    options = ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
    return _run("@openai/codex/bin/codex.js", [*options, *arguments], {"RORQUAL_KEY": KEY}, folder)


def _run(script, arguments, environment, folder):
    node = shutil.which("node")
    if not (node and (_INSTALLED / script).exists()):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{script} is absent: `make test` installs it where npm is on the PATH")
    for name in ("home", "tmp", "work"):
        (folder / name).mkdir(exist_ok=True)
    with socket.socket() as dead_end:  # Bound but not listening: a proxy that leads nowhere.
        dead_end.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{dead_end.getsockname()[1]}"
        confined = {
            "PATH": os.defpath,
            "HOME": str(folder / "home"),
            "TMPDIR": str(folder / "tmp"),
            "HTTP_PROXY": proxy,
            "HTTPS_PROXY": proxy,
            "NO_PROXY": "127.0.0.1",
        }
        return subprocess.run(
            [node, _INSTALLED / script, *arguments],
            env=confined | environment,
            cwd=folder / "work",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
