"""Vocabularies fitted to traffic.

`tokens` counts what they save on the airline conversations. `fit` fine-tunes a fitted model and the
original on a narrow task, and serves both. `head` times replies under a grammar, with and without
the rows of the output head that it forbids. Run those two on an idle machine.
"""

import argparse
import json
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from operator import truediv
from pathlib import Path
from unittest.mock import patch

from benchmarks.airline import CORPUS
from benchmarks.report import Figure, Row, Runs, markdown
from benchmarks.tickets import CATEGORIES, CITIES, PRODUCTS, ticket
from benchmarks.tools import BenchmarkError
from rorqual import LLM
from rorqual.backends.cpu import _native
from rorqual.cli import main as rorqual
from rorqual.core.errors import RorqualError
from rorqual.loading import open_processor
from rorqual.tools.vocab.budget import Budget
from rorqual.tools.vocab.corpus import Corpus
from rorqual.tools.vocab.costs import Costs
from rorqual.tools.vocab.report import design_vocabulary

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COSTS = "8,1,0.05"

_UNSEEN = 10**9  # The number of the first ticket that is served.
_ROUND = 10  # Requests, or else one for each stream.


def split_by_task(fold: int = 0) -> tuple[Corpus, Corpus]:
    """Hold out every fifth task of the airline, since a task's conversations share its details."""
    corpus = Corpus.open(CORPUS)
    tasks = [json.loads(line)["task_id"] for line in CORPUS.read_text("utf-8").splitlines()]
    held_out = tuple(each for each in corpus.entries if tasks[each.number] % 5 == fold)
    mined = tuple(each for each in corpus.entries if each not in held_out)
    return replace(corpus, entries=mined), replace(corpus, entries=held_out)


def tokens(arguments: argparse.Namespace) -> None:
    rows: list[Row] = []
    costs = Costs.parse(COSTS)
    for spans in arguments.spans:
        processor, budget = open_processor(arguments.model), Budget(spans=spans)
        _, report = design_vocabulary(*split_by_task(), processor, budget, lambda: costs)
        replies, seconds = report.reply_tokens_before, report.seconds_before
        rows.append(
            {
                "Spans": Figure(report.new_tokens, ","),
                "Vocabulary": Figure(report.vocabulary_after, ","),
                "Reply tokens": Figure(report.reply_tokens_after / replies, ".1%"),
                "Cost": Figure(report.seconds_after / seconds, ".1%"),
                "Reply tokens, by frequency": Figure(
                    report.reply_tokens_by_frequency / replies, ".1%"
                ),
                "Cost, by frequency": Figure(report.seconds_by_frequency / seconds, ".1%"),
            }
        )
    print(markdown("Tokens", f"Shares of the original's, whose replies take {replies:,}.", rows))


@dataclass
class Served:
    seconds: list[float] = field(default_factory=list)  # Of each round.
    right: int = 0
    tokens: int = 0


def serve(models: list[Path], draft: str, streams: int, count: int) -> list[Served]:
    """Have the models take turns at the same rounds of new tickets."""
    tickets = [ticket(_UNSEEN + number) for number in range(count + 1)]
    settings, size = {"temperature": 0, "max_tokens": 96}, max(streams, _ROUND)
    with ExitStack() as stack:
        opening = partial(LLM, draft=draft, store="none", memory="1G")
        served = {stack.enter_context(opening(each)): Served() for each in models}
        for llm in served:
            llm.chat(tickets[count][:-1], **settings)
        for turn, first in enumerate(range(0, count, size)):
            asked = tickets[first : min(first + size, count)]
            for llm in reversed(served) if turn % 2 else served:
                began, replies = time.perf_counter(), []
                for at in range(0, len(asked), streams):
                    replies += llm.chat([t[:-1] for t in asked[at : at + streams]], **settings)
                served[llm].seconds.append(time.perf_counter() - began)
                for reply, messages in zip(replies, asked, strict=True):
                    served[llm].right += reply.text == messages[-1]["content"]
                    served[llm].tokens += len(reply.token_ids)
    return [*served.values()]


def fit(arguments: argparse.Namespace) -> None:
    folder = arguments.folder
    corpus, fitted, original = folder / "tickets.jsonl", folder / "fitted", folder / "original"
    if not (fitted / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        lines = (json.dumps({"messages": ticket(n)}) + "\n" for n in range(arguments.tickets))
        corpus.write_text("".join(lines))
        places = ["--corpus", corpus, "--out", fitted, "--baseline", original]
        choices = ["--epochs", arguments.epochs, "--batch-size", 4, "--costs", COSTS]
        threads = ["--threads", arguments.threads]
        rorqual(["vocab", "fit", *map(str, [arguments.model, *places, *choices, *threads])])
    rows, count = list[Row](), arguments.requests
    for streams in arguments.streams:
        for draft in ("off", "lookup"):
            old, new = serve([original, fitted], draft, streams, count)
            rows.append(
                {
                    "Streams": str(streams),
                    "`--draft`": draft,
                    "Original": Figure(count / sum(old.seconds), ".2f"),
                    "Fitted": Figure(count / sum(new.seconds), ".2f"),
                    "Ratio": Runs([*map(truediv, old.seconds, new.seconds)], ".2f"),
                }
            )
    caption = (
        f"Requests a second. The original is right in {old.right / count:.1%} with "
        f"{old.tokens / count:.1f} tokens a reply, and the fitted model in "
        f"{new.right / count:.1%} with {new.tokens / count:.1f}."
    )
    print(markdown("Fit", caption, rows))


def head(arguments: argparse.Namespace) -> None:
    def whole(program, out, x, w, scale, drafts):
        program.linear(out, x, w, scale, None)

    choices = {"product": PRODUCTS, "customer_city": CITIES, "category": [*CATEGORIES]}
    fields = {name: {"enum": values} for name, values in choices.items()}
    schemas = {"Choices": fields, "Free text": {"summary": {"type": "string"}}}
    rows: list[Row] = []
    for draft in ("off", "lookup"):
        with ExitStack() as stack:
            opening = partial(LLM, arguments.model, draft=draft, store="none", memory="256M")
            with patch.object(_native.Program, "head", whole):
                llms = [stack.enter_context(opening())]
            llms.append(stack.enter_context(opening()))
            for name, properties in schemas.items():
                ratios = [_faster(llms, properties, n) for n in range(arguments.pairs + 1)][1:]
                speed = Runs(ratios, ".2f")
                rows.append({"`--draft`": draft, "Schema": name, "Allowed rows ÷ all": speed})
    print(markdown("Head", "The ratio of speeds of one stream, whose prompt is cached.", rows))


def _faster(llms: list[LLM], properties: dict[str, object], number: int) -> float:
    """Give the second's speed as a multiple of the first's, on one ticket."""
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    ask = {"structured_outputs": {"json": schema}, "temperature": 0, "cache_salt": str(number)}
    seconds, texts = {}, set()
    for llm in llms[:: 1 if number % 2 else -1]:
        llm.chat(ticket(number)[:-1], **ask, max_tokens=1)
        began = time.perf_counter()
        texts.add(llm.chat(ticket(number)[:-1], **ask, max_tokens=32).text)
        seconds[llm] = time.perf_counter() - began
    if len(texts) > 1:
        raise BenchmarkError("skipping rows changed a reply")
    return seconds[llms[0]] / seconds[llms[1]]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.vocabulary", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("tokens")
    part.add_argument("--spans", type=int, nargs="+", default=[256, 1024, Budget().spans])
    part.set_defaults(run=tokens)
    part = parts.add_parser("fit")
    part.add_argument("folder", type=Path, help="for both models; a second run only serves them")
    part.add_argument("--tickets", type=int, default=1000)
    part.add_argument("--epochs", type=int, default=1)
    part.add_argument("--threads", type=int, default=1, help="of the training")
    part.add_argument("--requests", type=int, default=200)
    part.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    part.set_defaults(run=fit)
    part = parts.add_parser("head")
    part.add_argument("--pairs", type=int, default=11)
    part.set_defaults(run=head)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, RorqualError) as error:
        sys.exit(str(error))
