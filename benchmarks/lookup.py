"""Lookup drafts against none, through HTTP and beside llama.cpp. Run it on an idle machine."""

import argparse
import inspect
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from statistics import median

from benchmarks.airline import CORPUS, Json, derive_tools, read_conversations
from benchmarks.peers import LlamaCpp
from benchmarks.report import Figure, Row, Runs, markdown
from benchmarks.server import Server, llama_server, serve
from benchmarks.tools import BenchmarkError, progress
from rorqual.core.errors import RorqualError
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.util.host import cache_folder

CHAT = "/v1/chat/completions"
MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B")]
# Its own default, and a shorter match, which suits short texts.
PEER_DRAFTS = [
    ["--spec-type", "ngram-simple"],
    [
        "--spec-type",
        "ngram-simple",
        "--spec-ngram-simple-size-n",
        3,
        "--spec-ngram-simple-size-m",
        16,
    ],
]
# Functions of Python's library, each with a name to change.
EDITS = [
    ("colorsys", "rgb_to_hsv", "maxc", "brightest"),
    ("colorsys", "hsv_to_rgb", "i", "sector"),
    ("heapq", "_siftdown", "newitem", "moved"),
    ("fnmatch", "filter", "pat", "pattern"),
    ("netrc", "netrc.__repr__", "rep", "lines"),
    ("calendar", "timegm", "days", "day_count"),
    ("shlex", "quote", "s", "word"),
    ("colorsys", "rgb_to_hls", "minc", "darkest"),
]
SUBJECTS = "lighthouse violin glacier market comet letter garden train wolf clock bridge".split()  # noqa: SIM905

Turn = list[Json]  # Requests that are sent together.


def asking(text: str, **fields: object) -> Json:
    return {"messages": [{"role": "user", "content": text}], "temperature": 0} | fields


def quoting(turns: int) -> list[Turn]:
    corpus = CORPUS.with_name("wikitext2_test.txt").read_text("utf-8")
    plain = re.sub(r" @(.)@ | (?=[,.;:)']) ?|(?<=\() ", lambda found: found[1] or "", corpus)
    texts = [line.strip() for line in plain.splitlines() if len(line) > 600 and "<unk>" not in line]
    task = "Repeat this text exactly, word for word:\n\n"
    return [[asking(task + text, max_tokens=128)] for text in texts[:turns]]


def editing(turns: int) -> list[Turn]:
    made = []
    for module, path, old, new in EDITS[:turns]:
        function = import_module(module)
        for name in path.split("."):
            function = getattr(function, name)
        task = f"Rename the variable `{old}` to `{new}`, and write out the whole function."
        made.append(
            [asking(f"```python\n{inspect.getsource(function)}```\n\n{task}", max_tokens=128)]
        )
    return made


def calling_tools(turns: int) -> list[Turn]:
    """The first turns of one conversation after another, in one scope as for one agent."""
    conversations = read_conversations()
    fields = {"tools": derive_tools(conversations), "temperature": 0, "max_tokens": 64}
    bodies = [
        {"messages": messages[:place], "cache_salt": "airline"} | fields
        for messages in conversations[:turns]
        for place in [i for i, each in enumerate(messages) if each["role"] == "assistant"][:4]
    ]
    return [[body] for body in bodies[: 2 * turns]]


def writing(streams: int) -> Callable[[int], list[Turn]]:
    def story(number: int) -> Json:
        first, second = SUBJECTS[number % 11], SUBJECTS[(number + 1 + number // 11 % 10) % 11]
        task = f"Write a long story about a {first} and a {second}."
        return asking(task, temperature=1, seed=number, max_tokens=64, ignore_eos=True)

    return lambda turns: [[story(t * streams + s) for s in range(streams)] for t in range(turns)]


WORKLOADS = {
    "quoting": quoting,
    "editing": editing,
    "tools": calling_tools,
    "prose": writing(1),
    "prose-8": writing(8),
    "prose-32": writing(32),
}


def run(server: Server, turn: Turn) -> tuple[float, list[str]]:
    """Tokens a second, and the replies. Each has a scope that has seen its prompt, and no reply."""
    usage = {"model": "any", "stream_options": {"include_usage": True}}
    bodies = [{"cache_salt": os.urandom(8).hex()} | body | usage for body in turn]
    with ThreadPoolExecutor(len(bodies)) as clients:
        list(clients.map(lambda body: server.events(CHAT, body | {"max_tokens": 1}), bodies))
        began = time.perf_counter()
        replies = list(clients.map(lambda body: server.events(CHAT, body), bodies))
        seconds = time.perf_counter() - began
    tokens = sum(events[-1]["usage"]["completion_tokens"] for events in replies)
    deltas = [[c["delta"] for event in events for c in event["choices"]] for events in replies]
    return tokens / seconds, ["".join(d.get("content") or "" for d in each) for each in deltas]


def compare(servers: dict[str, Server], turns: Sequence[Turn], pairs: int) -> Row:
    """The first turn warms up. A turn that may be sent again is, until there are enough pairs."""
    speeds: dict[str, list[float]] = {name: [] for name in servers}
    schedule = [*turns, *turns[1:] * pairs][: max(pairs + 1, len(turns))]
    for number, turn in enumerate(schedule):
        replies = {}
        for name in reversed(servers) if number % 2 else servers:
            speed, replies[name] = run(servers[name], turn)
            speeds[name] += [speed] if number else []
        if replies["off"] != replies["lookup"]:
            raise BenchmarkError(f"drafts changed a reply: {replies}")
    ratios = [on / off for off, on in zip(speeds["off"], speeds["lookup"], strict=True)]
    return {name: Figure(median(each), ".0f") for name, each in speeds.items()} | {
        "Ratio": Runs(ratios, ".2f")
    }


def peer_speeds(command: list[object], turns: dict[str, list[Turn]], count: int) -> dict[str, Row]:
    """Without drafts, and with the better of its settings, on the first turns that we time."""
    medians: dict[str, list[float]] = {name: [] for name in turns}
    for drafts in ([], *PEER_DRAFTS):
        with llama_server([*command, "--ctx-size", 2048, "--parallel", 1, *drafts]) as server:
            for name, each in turns.items():
                medians[name].append(median(run(server, turn)[0] for turn in each[1 : 1 + count]))
    return {
        name: {"llama.cpp": Figure(plain, ".0f"), "with n-grams": Figure(max(drafted), ".0f")}
        for name, (plain, *drafted) in medians.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.lookup", description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--llama-cpp", type=Path, help="a folder with build/bin and source")
    parser.add_argument("--peer-turns", type=int, default=7)
    arguments = parser.parse_args()
    if not CORPUS.exists():
        raise BenchmarkError(f"{CORPUS} is missing")

    turns = {name: WORKLOADS[name](arguments.pairs + 1) for name in arguments.workloads}
    rows: list[Row] = []
    for model in arguments.models:
        peers: dict[str, Row] = {}
        if arguments.llama_cpp:
            peer = LlamaCpp(arguments.llama_cpp, arguments.threads)
            gguf = peer.convert(Checkpoint.open(model), "Q8_0", cache_folder() / "benchmarks")
            given = {name: turns[name] for name in ("quoting", "editing") if name in turns}
            peers = peer_speeds(peer.server_command(gguf), given, arguments.peer_turns)
        with ExitStack() as stack:
            options = ["--threads", str(arguments.threads), "--store", "none", "--memory", "4G"]
            servers = {
                draft: stack.enter_context(
                    serve(model, [*options, "--draft", draft], cache_folder())
                )
                for draft in ("off", "lookup")
            }
            for name, each in turns.items():
                row = {"Model": model.split("/")[-1], "Workload": name}
                row |= compare(servers, each, arguments.pairs)
                absent = dict.fromkeys(("llama.cpp", "with n-grams") if peers else (), "")
                rows.append(row | peers.get(name, absent))
                progress(" ".join(map(str, rows[-1].values())))
    caption = "Median tokens a second. The ratio is the median of the pairs, ± half their range."
    print(markdown("Lookup", caption, rows))


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, RorqualError) as error:
        sys.exit(str(error))
