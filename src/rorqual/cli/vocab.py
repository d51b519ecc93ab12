"""`rorqual vocab`"""

import json as json_module
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Group, Parameter

from rorqual.cli.drafter import training
from rorqual.cli.options import ConfigFile, ModelOptions
from rorqual.core.errors import StartupError
from rorqual.tools.vocab.budget import Budget
from rorqual.tools.vocab.schedule import Schedule

if TYPE_CHECKING:
    from rorqual.tools.vocab.corpus import Corpus
    from rorqual.tools.vocab.costs import Pricing
    from rorqual.tools.vocab.fit import FitReport
    from rorqual.tools.vocab.report import VocabularyReport

vocab = App(name="vocab", help="Mine traffic for what it repeats.")


@dataclass(frozen=True, kw_only=True)
class _Traffic:
    corpus: Path
    """JSONL of conversations with their replies, or a request log."""
    tenant: Annotated[tuple[str, ...], Parameter(consume_multiple=False, negative=())] = ()
    """Pass over a log's entries of other tenants. Repeat it for several."""
    costs: str | None = None
    """The milliseconds of a generated, a computed and a cached token, such as 8,1,0.05. By default
    they are measured on this machine."""

    def open(self, options: ModelOptions) -> tuple["Corpus", "Pricing"]:
        from rorqual.tools.vocab.corpus import Corpus
        from rorqual.tools.vocab.costs import Costs, Pricing

        given = None if self.costs is None else Costs.parse(self.costs)
        pricing = Pricing(options.for_engine(max_queue=1), given)
        return Corpus.open(self.corpus, self.tenant), pricing


TrafficOptions = Annotated[_Traffic, Parameter(name="*")]
BudgetOptions = Annotated[Budget, Parameter(name="*", group=Group("Vocabulary", sort_key=0))]
ScheduleOptions = Annotated[Schedule, Parameter(name="*", group=Group("Training", sort_key=1))]


@vocab.command
def report(
    model: str,
    /,
    *,
    traffic: TrafficOptions,
    json: bool = False,
    budget: BudgetOptions = Budget(),  # noqa: B008 (it is frozen)
    options: ModelOptions = ModelOptions(),  # noqa: B008
    config: ConfigFile = None,
) -> None:
    """Say what a vocabulary fitted to a corpus would save. It changes no model.

    Parameters
    ----------
    model
        A name on the Hugging Face hub, a folder or a GGUF file.
    json
        Print the report as JSON.
    """
    from rorqual.loading import open_processor
    from rorqual.tools.vocab.report import design_vocabulary

    corpus, pricing = traffic.open(options)
    processor = open_processor(model, options.chat_template)
    _, found = design_vocabulary(*corpus.split(), processor, budget, lambda: pricing.of(model))
    print(json_module.dumps(asdict(found), indent=1) if json else "\n".join(_savings(found)))


@vocab.command
def phrases(
    model: str,
    /,
    *,
    corpus: Path,
    out: Path,
    tenant: Annotated[list[str], Parameter(consume_multiple=False)],
    chat_template: Path | None = None,
    json: bool = False,
    config: ConfigFile = None,
) -> None:
    """Mine a corpus for phrases to draft from. They change no reply.

    Parameters
    ----------
    model
        A name on the Hugging Face hub, a folder or a GGUF file. Its weights are not read.
    corpus
        JSONL of conversations with their replies, or a request log.
    out
        The .json file to write, which `rorqual serve --draft` takes. It holds the corpus's text.
    tenant
        A tenant that the phrases will serve. Repeat it for several. A server without keys has
        one, named default.
    chat_template
        A Jinja file to use in place of the model's chat template.
    json
        Print the report as JSON.
    """
    from rorqual.loading import open_processor
    from rorqual.tools.vocab.corpus import Corpus
    from rorqual.tools.vocab.phrases import check_destination, write_phrases

    check_destination(out)
    conversations = Corpus.open(corpus, tenant)
    found = write_phrases(conversations, open_processor(model, chat_template), tenant, out)
    summary = (
        f"Wrote {found.contexts:,} phrases of {found.conversations:,} conversations to {out}, for "
        f"{', '.join(found.tenants)}.\nHeld out, {found.predicted_share:.0%} of "
        f"{found.held_out_tokens:,} reply tokens were predicted."
    )
    print(json_module.dumps(asdict(found), indent=1) if json else summary)


@vocab.command
def fit(
    model: str,
    /,
    *,
    traffic: TrafficOptions,
    out: Path,
    baseline: Path | None = None,
    skip_baseline: bool = False,
    json: bool = False,
    budget: BudgetOptions = Budget(),  # noqa: B008 (it is frozen)
    schedule: ScheduleOptions = Schedule(),  # noqa: B008
    options: ModelOptions = ModelOptions(),  # noqa: B008
    config: ConfigFile = None,
) -> None:
    """Make a new model, with a vocabulary fitted to a corpus. Its replies will differ.

    After an interruption, run the same command again.

    Parameters
    ----------
    model
        A name on the Hugging Face hub, or a folder.
    out
        The folder to write, which Rorqual and transformers both load.
    baseline
        A folder for the original model, which is fine-tuned alike for comparison.
    skip_baseline
        Do not fine-tune the original.
    json
        Print the report as JSON.
    """
    with training("fitting a vocabulary", "torch", "safetensors", "transformers"):
        corpus, pricing = traffic.open(options)
        if len(corpus.tenants) > 1 and not traffic.tenant:
            raise StartupError(
                f"{corpus.path} has {len(corpus.tenants)} tenants' text, which the model would "
                "give away; name those to learn from with --tenant"
            )
        from rorqual.tools.vocab.fit import Destination, fit_vocabulary

        to = Destination(out, baseline, skip_baseline)
        found = fit_vocabulary(model, corpus, to, budget, schedule, pricing, options.chat_template)
    print(json_module.dumps(asdict(found), indent=1) if json else "\n".join(_comparison(found)))


def _comparison(report: "FitReport") -> Iterator[str]:
    yield (
        f"Wrote {report.out}, a new model, after {report.steps:,} steps on "
        f"{report.training_replies:,} replies."
    )
    if report.replies_left_out:
        yield f"{report.replies_left_out:,} replies end beyond --max-tokens, and were left out."
    yield "On held-out conversations, beside the original:"
    yield f"  {'':<16}{'original':>12}{'fitted':>12}"
    counts, fitted = report.vocabulary, report.fitted
    yield _row("vocabulary", counts.vocabulary_before, counts.vocabulary_after)
    yield _row("reply_tokens", counts.reply_tokens_before, counts.reply_tokens_after)
    yield _row("seconds", report.seconds_baseline, report.seconds_fitted)
    for name, spec in ("bits_per_byte", ".3f"), ("exact_replies", ".1%"):
        old, new = (format(getattr(x, name), spec) if x else "-" for x in (report.baseline, fitted))
        yield f"  {name.replace('_', ' '):<16}{old:>12}{new:>12}"


def _savings(report: "VocabularyReport") -> Iterator[str]:
    costs = report.token_seconds
    yield (
        f"A generated token costs {costs.generated * 1000:.3g} ms, a computed one "
        f"{costs.computed * 1000:.3g} ms, and a cached one {costs.cached * 1000:.3g} ms."
    )
    yield (
        f"The corpus never uses {report.unused_share:.0%} of the vocabulary. "
        f"{report.mined_conversations:,} conversations gave {report.new_tokens:,} new tokens."
    )
    yield f"\nOn {report.held_out_conversations:,} held-out conversations:"
    yield f"  {'':<16}{'before':>12}{'after':>12}"
    for name in ("vocabulary", "reply_tokens", "computed_tokens", "cached_tokens", "seconds"):
        yield _row(name, getattr(report, f"{name}_before"), getattr(report, f"{name}_after"))
    yield "With spans chosen by frequency instead of cost:"
    yield _row("reply_tokens", report.reply_tokens_before, report.reply_tokens_by_frequency)
    yield _row("seconds", report.seconds_before, report.seconds_by_frequency)
    yield from ["\nThe spans that save most:"] if report.spans else ()
    for span in report.spans:
        yield f"  {span.seconds:8.2f} s  {span.kind:<11}{span.text!r}"


def _row(name: str, before: float, after: float) -> str:
    figures = (
        f"{each:>12,}" if type(each) is int else f"{each:>12,.2f}" for each in (before, after)
    )
    share = f"{after / before:7.0%}" if before else ""
    return f"  {name.replace('_', ' '):<16}{''.join(figures)}{share}"
