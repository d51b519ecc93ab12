"""Vocabularies fitted to traffic. `tokens`: what they save on the airline conversations."""

import argparse
import json
import sys
from dataclasses import replace

from benchmarks.airline import CORPUS
from benchmarks.report import Figure, Row, markdown
from rorqual.core.errors import RorqualError
from rorqual.loading import open_processor
from rorqual.tools.vocab.budget import Budget
from rorqual.tools.vocab.corpus import Corpus
from rorqual.tools.vocab.costs import Costs
from rorqual.tools.vocab.report import design_vocabulary

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COSTS = Costs.parse("8,1,0.05")


def split_by_task(fold: int = 0) -> tuple[Corpus, Corpus]:
    """Hold out every fifth task of the airline, since a task's conversations share its details."""
    corpus = Corpus.open(CORPUS)
    tasks = [json.loads(line)["task_id"] for line in CORPUS.read_text("utf-8").splitlines()]
    held_out = tuple(each for each in corpus.entries if tasks[each.number] % 5 == fold)
    mined = tuple(each for each in corpus.entries if each not in held_out)
    return replace(corpus, entries=mined), replace(corpus, entries=held_out)


def tokens(arguments: argparse.Namespace) -> None:
    rows: list[Row] = []
    for spans in arguments.spans:
        processor, budget = open_processor(arguments.model), Budget(spans=spans)
        _, report = design_vocabulary(*split_by_task(), processor, budget, lambda: COSTS)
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


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.vocabulary", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("tokens")
    part.add_argument("--spans", type=int, nargs="+", default=[256, 1024, Budget().spans])
    part.set_defaults(run=tokens)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    try:
        main()
    except RorqualError as error:
        sys.exit(str(error))
