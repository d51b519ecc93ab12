"""Two models in a server that has room for one: what a swap costs, and what many leave behind."""

import asyncio
import random
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

from benchmarks.bench import MB, Bench, scratch_folder
from benchmarks.report import Figure, Row, Runs
from benchmarks.server import TOKEN_IDS, Server, llama_server, serve
from benchmarks.tools import BenchmarkError
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.workloads import Workload
from rorqual.util.host import cache_folder

OTHER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HISTORY, TURN = 2048, 32
SOAK_ROUNDS = 40


def swap(bench: Bench, checkpoint: Checkpoint) -> Iterator[Row]:
    """Seconds to the first token of a request whose model must first replace SmolLM2-135M."""
    history = random.choices(TOKEN_IDS, k=HISTORY)
    prompts = {"A new prompt of 32 tokens": [], "32 tokens after 2,048 of history": history}
    seconds, computed = defaultdict(list), {}
    with scratch_folder() as folder, ExitStack() as stack:
        servers = {"Rorqual": stack.enter_context(_ours(bench, checkpoint, folder, "1G"))}
        if bench.peers:
            servers["llama.cpp"] = stack.enter_context(_router(bench, checkpoint, folder))
        for server in servers.values():
            _computed_tokens(server, "main", history)
        for _ in range(bench.pairs):
            for title, prompt in prompts.items():
                for name, server in servers.items():
                    _computed_tokens(server, "other", [])
                    time.sleep(0.3)  # For its writes.
                    began = time.perf_counter()
                    computed[title, name] = _computed_tokens(server, "main", prompt)
                    seconds[title, name].append(time.perf_counter() - began)
        if _total(servers["Rorqual"], "rorqual_model_loads_total") != 1 + 4 * bench.pairs:
            raise BenchmarkError("the models did not swap at each request")
    for title in prompts:
        row: Row = {"Request": title}
        for name in servers:
            row[name] = Runs(seconds[title, name], ".2f")
            row[f"Computed by {name}"] = Figure(computed[title, name], ",d")
        if bench.peers:
            pairs = zip(seconds[title, "llama.cpp"], seconds[title, "Rorqual"], strict=True)
            row["Lead"] = Runs([theirs / ours for theirs, ours in pairs], ".2f")
        yield row


def soak(bench: Bench, checkpoint: Checkpoint) -> Iterator[Row]:
    """The server's memory after rounds of swaps, in which clients also leave at random moments."""

    async def leave_early(model: str) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(random.uniform(0, 0.8)):
                await server.stream(Workload(prompt=64, generated=500), model=model)

    with scratch_folder() as folder, _ours(bench, checkpoint, folder, "64M") as server:
        for done in range(1, SOAK_ROUNDS + 1):
            for model in ("other", "main"):
                asyncio.run(leave_early(model))
                _computed_tokens(server, model, [])
            if done % (SOAK_ROUNDS // 4) == 0:
                status = Path(f"/proc/{server.process.pid}/status").read_text()
                held = {name: int(n) for name, n in re.findall(r"(\w+):\s*(\d+)", status)}
                yield {
                    "Loads": Figure(_total(server, "rorqual_model_loads_total"), ".0f"),
                    "Clients that left": Figure(_total(server, '.*status="499"'), ".0f"),
                    "Own MB": Figure(held["RssAnon"] * 1024 / MB, ".0f"),
                    "Mapped MB": Figure(held["RssFile"] * 1024 / MB, ".0f"),
                    "Threads": Figure(held["Threads"], "d"),
                }


def _ours(
    bench: Bench, checkpoint: Checkpoint, store: Path, kv: str
) -> AbstractContextManager[Server]:
    """A model that is larger than the budget is loaded alone."""
    options = [*bench.options(), "--store", str(store), "--memory", kv, "--memory-budget", "1M"]
    return serve([f"main={checkpoint.name}", f"other={OTHER}"], options, cache_folder())


def _router(bench: Bench, checkpoint: Checkpoint, folder: Path) -> AbstractContextManager[Server]:
    (models := folder / "gguf").mkdir()
    for name, each in {"main": checkpoint, "other": Checkpoint.open(OTHER)}.items():
        (models / f"{name}.gguf").symlink_to(bench.gguf(each))
    program, _, _, *options = bench.peers[0].server_command(models)
    quick = ["--parallel", 1, "--ctx-size", 2 * HISTORY, "--no-warmup"]
    return llama_server([program, "--models-dir", models, "--models-max", 1, *options, *quick])


def _computed_tokens(server: Server, model: str, history: list[int]) -> int:
    prompt = history + random.choices(TOKEN_IDS, k=TURN)
    reply = server.post("/v1/completions", {"model": model, "prompt": prompt, "max_tokens": 1})
    if "timings" in reply:
        return reply["timings"]["prompt_n"]
    return len(prompt) - reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def _total(server: Server, metric: str) -> float:
    values = re.findall(rf"^(?!.*_created){metric}\S* (\S+)", server.get("/metrics"), re.MULTILINE)
    return sum(map(float, values))
