"""Recorded agents' conversations on a real model: how much of each prompt is computed again."""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from benchmarks.airline import CORPUS, Json, Step, derive_tools, interleave, read_conversations
from benchmarks.peers import LlamaCpp
from benchmarks.report import Figure, Row, markdown
from benchmarks.server import Server, llama_server, serve
from benchmarks.tools import BenchmarkError, progress
from rorqual.core.errors import RorqualError
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.util.host import cache_folder

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONTEXT = 16384


def replay(server: Server, steps: Iterable[Step]) -> Row:
    """Each reply is one token long, since the next request holds the recorded one."""
    previous: dict[int, int] = {}
    shares, prompt_tokens, computed = [], 0, 0
    began = time.perf_counter()
    for step in steps:
        body = step.body | {"model": "any", "max_tokens": 1, "temperature": 0}
        usage = server.post("/v1/chat/completions", body)["usage"]
        size, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
        progress(f"conversation {step.conversation}: {cached} of {size} tokens were hits")
        if step.conversation in previous:
            shares.append(min(1, cached / previous[step.conversation]))
        previous[step.conversation] = size
        prompt_tokens += size
        computed += size - cached
    return {
        "Prompt tokens": Figure(prompt_tokens, ","),
        "Computed": Figure(computed, ","),
        "Least reuse of the last prompt": Figure(min(shares), ".1%"),
        "Seconds": Figure(time.perf_counter() - began, ".1f"),
    }


def first_turns(messages: list[Json], count: int) -> list[Json]:
    turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[: turns[:count][-1] + 1]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agents", description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--corpus", type=Path, default=CORPUS)
    parser.add_argument("--conversations", type=int, default=3)
    parser.add_argument("--turns", type=int, default=4, help="of each conversation; at least 2")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--llama-cpp", type=Path, help="a folder with build/bin and source")
    arguments = parser.parse_args()
    if arguments.turns < 2 or arguments.conversations < 1:
        parser.error("reuse needs a conversation of at least 2 turns")
    if not arguments.corpus.exists():
        raise BenchmarkError(f"{arguments.corpus} is missing: give the corpus with --corpus")

    recorded = read_conversations(arguments.corpus)
    chosen = [first_turns(each, arguments.turns) for each in recorded[: arguments.conversations]]
    tools = derive_tools(recorded)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as cache:
        options = ["--threads", str(arguments.threads), "--max-context", str(CONTEXT)]
        options += ["--store", "none"]
        servers = {"Rorqual": partial(serve, arguments.model, options, Path(cache))}
        if arguments.llama_cpp:
            peer = LlamaCpp(arguments.llama_cpp, arguments.threads)
            gguf = peer.convert(
                Checkpoint.open(arguments.model), "Q8_0", cache_folder() / "benchmarks"
            )
            command = [*peer.server_command(gguf), "--jinja", "--ctx-size", CONTEXT]
            servers[f"{peer.name} {peer.version()}"] = partial(llama_server, command)
        for client in ("careful", "careless"):
            for name, start in servers.items():
                with start() as server:
                    steps = interleave(chosen, tools, careless=client == "careless")
                    rows.append({"Client": client, "Server": name} | replay(server, steps))
    caption = (
        f"{len(chosen)} interleaved conversations of {arguments.turns} turns on {arguments.model}. "
        "The careless client shuffles its tools and changes its billing line."
    )
    print(markdown("Agents", caption, rows))


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, RorqualError) as error:
        sys.exit(str(error))
