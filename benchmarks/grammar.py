"""What a grammar costs in decode speed and first tokens. Run it on an idle machine."""

import argparse
import asyncio
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil
from llguidance import LLMatcher

from benchmarks.report import Figure, Row, Runs, markdown
from benchmarks.tools import BenchmarkError, progress
from rorqual.core.events import Token
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.core.request import Request, Sampling, Scope
from rorqual.core.service import Service
from rorqual.frontend.conversation import Conversation, Message, Tool, ToolChoice
from rorqual.frontend.pipeline import Pipeline
from rorqual.frontend.settings import Settings
from rorqual.loading import open_pipeline

TOKENS = 64
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "about": {"type": "string"},
    },
    "required": ["name", "age", "role", "about"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 10}  # No reply ends within TOKENS.


async def speed(service: Service, requests: list[Request]) -> float:
    async def follow(request: Request) -> list[float]:
        events = service.generate(request)
        arrivals = [time.perf_counter() async for e in events if isinstance(e, Token)]
        if len(arrivals) != TOKENS:
            raise BenchmarkError(f"a reply had {len(arrivals)} tokens, not {TOKENS}")
        return arrivals

    # Only while all streams run: those with a grammar start a few steps apart.
    replies = await asyncio.gather(*map(follow, requests))
    start, end = max(reply[0] for reply in replies), min(reply[-1] for reply in replies)
    steps = [at for at in replies[0] if start <= at <= end]
    return len(replies) * (len(steps) - 1) / (steps[-1] - steps[0])


async def first_token_seconds(service: Service, request: Request) -> float:
    began = time.perf_counter()
    events = service.generate(replace(request, max_tokens=1))
    [arrival] = [time.perf_counter() async for event in events if isinstance(event, Token)]
    return arrival - began


def masking_cpu_seconds() -> Counter[int]:
    """Of each thread and process that masks pass through. Unlike speed, CPU time is steady."""
    names = ("rorqual-engine", "rorqual-loop")
    ids = [each.native_id for each in threading.enumerate() if each.name in names]
    ids += [each.pid for each in psutil.Process().children(recursive=True)]
    seconds: Counter[int] = Counter()
    for number in ids:
        with suppress(OSError):  # An idle grammar's process may have just ended.
            seconds[number] = int(Path(f"/proc/{number}/schedstat").read_text().split()[0]) / 1e9
    return seconds


def calls_grammar(pipeline: Pipeline, count: int) -> str:
    """Build the grammar that leaves text free, and holds each call that is opened to its syntax."""
    tools = [Tool(f"add_person_{number}", parameters=PERSON) for number in range(count)]
    choice = ToolChoice("auto", [tool.name for tool in tools])
    chat = Conversation([Message("user", "Go.")], tools=tools, tool_choice=choice)
    grammar = pipeline.prepare("", [chat], Settings()).replies[0].request.grammar
    assert grammar
    return grammar


def compare(service: Service, prompt: list[int], grammar: str, streams: int, pairs: int) -> Row:
    grammars = {"Free": None, "Schema": grammar}
    runs: dict[str, list[float]] = {name: [] for name in grammars}
    cpu: dict[str, list[float]] = {name: [] for name in grammars}  # Seconds for each token.
    first: dict[str, list[float]] = {name: [] for name in grammars}
    for pair in range(pairs + 1):
        for name in reversed(grammars) if pair % 2 else grammars:
            scope = Scope(salt=f"{streams} {pair} {name}")  # So no KV or grammar is found cached.
            request = Request(
                id="", prompt=prompt, max_tokens=TOKENS, grammar=grammars[name], scope=scope
            )
            samplings = (Sampling(seed=pair, choice=choice) for choice in range(streams))
            requests = [replace(request, sampling=sampling) for sampling in samplings]
            first[name].append(asyncio.run(first_token_seconds(service, request)))
            before = masking_cpu_seconds()
            runs[name].append(asyncio.run(speed(service, requests)))
            cpu[name].append((masking_cpu_seconds() - before).total() / (streams * TOKENS))
        progress(", ".join(f"{name} {speeds[-1]:.1f}" for name, speeds in runs.items()))
    runs = {name: speeds[1:] for name, speeds in runs.items()}  # The first pair warms up.
    ratios = [held / free for free, held in zip(*runs.values(), strict=True)]
    speeds = {name: Runs(values, ".1f") for name, values in runs.items()}
    masking = median(cpu["Schema"]) - median(cpu["Free"])
    added = [(held - free) * 1000 for free, held in zip(*first.values(), strict=True)]
    progress(f"the first of these grammars added {added[0]:.0f} ms")
    return {"Streams": str(streams), **speeds, "Ratio": Runs(ratios, ".3f")} | {
        "µs of CPU for a mask": Figure(masking * 1e6, ".0f"),
        "Share of the time": Figure(masking * median(runs["Schema"]), ".1%"),
        "ms that a new schema adds to the first token": Runs(added[1:], ".0f"),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.grammar", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tools", type=int, help="hold calls to this many tools, and no schema")
    arguments = parser.parse_args()
    no_store = StoreOptions(locations=())
    options = EngineOptions(draft="off")  # Forced tokens would hide what the masks cost.
    with open_pipeline(arguments.model, options, store_options=no_store) as pipeline:
        prompt = pipeline.processor.tokenizer.encode("Ten people, as JSON:")
        grammar = LLMatcher.grammar_from_json_schema(SCHEMA)
        if arguments.tools:
            grammar = calls_grammar(pipeline, arguments.tools)
        service, pairs = pipeline.service, arguments.pairs
        rows = [compare(service, prompt, grammar, n, pairs) for n in arguments.streams]
    caption = "Tokens a second at temperature 1: medians, ± half the range of the runs."
    print(markdown("Grammar", caption, rows))


if __name__ == "__main__":
    main()
