"""Drafts from mined phrases against lookup alone, on held-out tasks of the airline.

`rounds` takes the recorded replies for the model's, and needs no weights. `speed` mines a real
model's own replies, and times it on others; run it on an idle machine.
"""

import argparse
import asyncio
import json
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np

from benchmarks.airline import read_conversations
from benchmarks.report import Figure, Row, markdown
from benchmarks.tools import BenchmarkError
from benchmarks.vocabulary import MODEL, split_by_task
from rorqual import LLM
from rorqual.core.errors import RorqualError
from rorqual.core.events import Token
from rorqual.core.options import EngineOptions
from rorqual.core.request import DEFAULT_TENANT, Request, Sampling
from rorqual.engine import Engine
from rorqual.engine.cache.prefix_cache import common_prefix
from rorqual.engine.cost import CostModel
from rorqual.engine.speculative import Speculator
from rorqual.engine.speculative.phrases import PhraseTable
from rorqual.frontend.text_processor import TextProcessor
from rorqual.loading import open_processor
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.vocab.corpus import Corpus
from rorqual.tools.vocab.phrases import Replies, write_phrases
from rorqual.tools.vocab.traffic import Turn, read_turns

# What a further token adds to a step, which decides how many drafts are verified.
ROW_COSTS = {"Nothing": 1e-9, "A thirtieth": 1 / 30, "A tenth": 1 / 10}


@dataclass(eq=False)
class Recorded:
    """A sequence whose model says what was recorded."""

    request: Request
    tokens: list[int]
    known: int
    constraint = None
    awaits_token = False
    computed = property(lambda self: self.known - 1)
    most_drafts = property(lambda self: len(self.tokens) - self.known - 1)
    finished = property(lambda self: self.known == len(self.tokens))

    def ids(self, start: int, end: int) -> list[int]:
        return self.tokens[start:end]


def tokens_a_round(turns: Iterable[Turn], phrases: PhraseTable | None, row: float) -> float:
    """Run the engine's speculator on one tenant's turns. The first token comes with the prompt."""
    pages = SimpleNamespace(reserve=lambda sequence, end, spare: end)
    speculator = Speculator(pages, CostModel.known(1, row, row, 0, 0, 0), phrases=phrases)
    tokens = rounds = 0
    for prompt, reply in turns:
        request = Request(id="", prompt=prompt, sampling=Sampling(), max_tokens=len(reply))
        sequence = Recorded(request, [*prompt, *reply], len(prompt) + 1)
        while not sequence.finished:
            drafts = speculator.propose([sequence], 64, 0).get(sequence, [])
            truth = sequence.ids(sequence.known, sequence.known + len(drafts))
            sequence.known += 1 + common_prefix(drafts, truth)
            speculator.settled(1)
            rounds += 1
        speculator.leaves(sequence)
        tokens += len(reply) - 1
    return tokens / rounds


def rounds(arguments: argparse.Namespace, processor: TextProcessor, file: Path) -> None:
    """Hold out each fifth of the tasks in turn."""
    results, errors = {name: [] for name in ROW_COSTS}, []
    for fold in range(5):
        mined, held_out = split_by_task(fold)
        write_phrases(mined, processor, [DEFAULT_TENANT], file)
        table = PhraseTable.read(file, sys.maxsize, processor.tokenizer.pieces)
        conversations = list(read_turns(held_out, processor, "held out"))
        turns = [turn for each in conversations for turn in each]
        for name, row in ROW_COSTS.items():
            results[name].append([tokens_a_round(turns, each, row) for each in (None, table)])
        chances, right = Replies.of(enumerate(conversations)).tried(table)
        by_bin = np.bincount((chances * 9.999).astype(int), right - chances)
        errors.append(np.abs(by_bin).sum() / len(right))
    rows: list[Row] = []
    for name, pairs in results.items():
        alone, both = np.array(pairs).T
        figures = {"`lookup`": alone.mean(), "With phrases": both.mean()}
        figures |= {"Ratio": both.mean() / alone.mean(), "Worst fifth": min(both / alone)}
        rows.append({"A draft costs": name} | {k: Figure(v, ".2f") for k, v in figures.items()})
    caption = f"Tokens a round. The phrases' expected calibration error is {np.mean(errors):.1%}."
    print(markdown("Rounds", caption, rows))


async def answer(engine: Engine, request: Request) -> tuple[list[int], float]:
    """Give a reply, and the seconds from its first token to its last."""
    events = engine.generate(request)
    timed = [(each.id, time.perf_counter()) async for each in events if isinstance(each, Token)]
    return [token for token, _ in timed], timed[-1][1] - timed[0][1]


def write_own_replies(model: str, mined: Corpus, turns: int, log: Path) -> None:
    """Log the model's answers to the first turns of the mined conversations."""
    conversations = read_conversations()
    asked = [
        conversations[entry.number][:place]
        for entry in mined.entries
        for place in entry.replies[:turns]
    ]
    with LLM(model, store="none", memory="2G") as llm:
        replies = llm.chat(asked, temperature=0, max_tokens=64)
    lines = ({"messages": [*a, b.message]} for a, b in zip(asked, replies, strict=True))
    log.write_text("".join(json.dumps(each) + "\n" for each in lines))


def speed(arguments: argparse.Namespace, processor: TextProcessor, file: Path) -> None:
    mined, held_out = split_by_task()
    log = arguments.log or file.with_name("log.jsonl")
    if not log.exists():
        write_own_replies(arguments.model, mined, arguments.turns, log)
    write_phrases(Corpus.open(log), processor, [DEFAULT_TENANT], file)
    held_out = replace(held_out, entries=held_out.entries[: arguments.conversations])
    stops, greedy = processor.defaults.stop_tokens, Sampling(temperature=0)
    requests = [
        Request(id="", prompt=list(prompt), sampling=greedy, max_tokens=64, stop_tokens=stops)
        for turns in read_turns(held_out, processor, "held out")
        for prompt, _ in turns[: arguments.turns]
    ]
    model = load_model(Checkpoint.open(arguments.model))
    with ExitStack() as stack:
        engines = {}
        for name, draft in {"off": "off", "lookup": "lookup", "phrases": str(file)}.items():
            engine = Engine.open(model, EngineOptions(draft=draft, memory=1 << 30))
            engines[name] = stack.enter_context(closing(engine))
        tokens, seconds = 0, dict.fromkeys(engines, 0.0)
        for number, request in enumerate(requests):
            replies = []
            for name in reversed(engines) if number % 2 else engines:
                reply, took = asyncio.run(answer(engines[name], request))
                replies.append(reply)
                seconds[name] += took
            if any(reply != replies[0] for reply in replies):
                raise BenchmarkError("drafts changed a reply")
            tokens += len(reply) - 1
        rows: list[Row] = [
            {
                "`--draft`": name,
                "Tokens a round": Figure(
                    tokens / (tokens - sum(each.accepted for each in engine.stats().drafts)), ".2f"
                ),
                "Tokens a second": Figure(tokens / seconds[name], ".0f"),
                "÷ `off`": Figure(seconds["off"] / seconds[name], ".2f"),
            }
            for name, engine in engines.items()
        ]
    print(markdown("Speed", f"{len(requests)} greedy replies, of {tokens:,} tokens.", rows))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.phrases", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parts = parser.add_subparsers(required=True)
    parts.add_parser("rounds").set_defaults(run=rounds)
    part = parts.add_parser("speed")
    part.add_argument("--conversations", type=int, default=10)
    part.add_argument("--turns", type=int, default=3, help="the first of each conversation")
    part.add_argument("--log", type=Path, help="keeps the replies to mine, for another run")
    part.set_defaults(run=speed)
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        arguments.run(arguments, open_processor(arguments.model), Path(folder) / "phrases.json")


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, RorqualError) as error:
        sys.exit(str(error))
