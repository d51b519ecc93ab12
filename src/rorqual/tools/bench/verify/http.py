"""Checks `rorqual serve` on the device, under load."""

import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2

from rorqual.core.options import EngineOptions
from rorqual.tools.bench.verify.jobs import Finding

_KEY, _CONVERSATIONS, _TIMEOUT_SECONDS = "verify", 4, 120


def under_load(
    folder: str, options: EngineOptions, clients: int, tokens: int, promised: bool
) -> Iterator[Finding]:
    """Have many clients chat at once. Each reply must be the one that its request got alone."""
    with (
        _serving(folder, options) as url,
        httpx2.Client(base_url=url, timeout=_TIMEOUT_SECONDS, trust_env=False) as client,
    ):

        def chat(number: int) -> object:
            which = number % _CONVERSATIONS
            body = {
                "messages": [{"role": "user", "content": "Whales sing. " * 3**which}],
                "max_tokens": tokens,
                "seed": which,
                "logprobs": True,
                "cache_salt": str(number // (2 * _CONVERSATIONS)),  # Half of them can hit.
            }
            headers = {"Authorization": f"Bearer {_KEY}"}
            answer = client.post("/v1/chat/completions", json=body, headers=headers)
            return answer.raise_for_status().json()["choices"]

        alone = [chat(number) for number in range(min(_CONVERSATIONS, clients))]
        with ThreadPoolExecutor(clients) as threads:
            together = list(threads.map(chat, range(2 * clients)))
    same = sum(reply == alone[i % _CONVERSATIONS] for i, reply in enumerate(together))
    detail = f"{same} of {len(together)} replies are the same as alone"
    yield Finding(
        f"HTTP with {clients} clients", same == len(together) if promised else None, detail
    )


@contextmanager
def _serving(folder: str, options: EngineOptions) -> Iterator[str]:
    settings = {"backend": "torch", "port": 0, "store": "none", "api-key": _KEY, "kv": options.kv}
    settings |= {"device": options.device, "memory": options.memory, "threads": options.threads}
    flags = [f"--{name}={value}" for name, value in settings.items() if value is not None]
    command = [sys.executable, "-m", "rorqual", "serve", folder, "--log-level=error", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            if not (url := re.search(r"http://\S+", server.stdout.readline())):
                raise RuntimeError(f"the server ended with status {server.wait()}")
            yield url[0]
        finally:
            server.kill()
