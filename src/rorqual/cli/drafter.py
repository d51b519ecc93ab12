"""`rorqual drafter`"""

import json as json_module
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Group, Parameter

from rorqual.cli.options import ConfigFile, ModelOptions
from rorqual.core.errors import StartupError
from rorqual.train.recipe import Recipe

if TYPE_CHECKING:
    from rorqual.train.run import TrainingReport

drafter = App(name="drafter", help="Make drafters for speculative decoding.")

RecipeOptions = Annotated[Recipe, Parameter(name="*", group=Group("Training", sort_key=1))]


@drafter.command
def train(
    model: str,
    /,
    *,
    prompts: Path,
    out: Path,
    keep_work: bool = False,
    json: bool = False,
    recipe: RecipeOptions = Recipe(),  # noqa: B008 (it is frozen)
    options: ModelOptions = ModelOptions(),  # noqa: B008
    config: ConfigFile = None,
) -> None:
    """Train a drafter on a model's own replies. After an interruption, run the same command again.

    Parameters
    ----------
    model
        A name on the Hugging Face hub, a folder or a GGUF file.
    prompts
        Prompts like those that will be served: plain lines, or JSONL with question, prompt, text
        or messages.
    out
        The folder to write, which `rorqual serve --draft` takes.
    keep_work
        Keep the replies and hidden states in OUT/work, to train on them again.
    json
        Print the report as JSON.
    """
    with training("training a drafter", "torch", "safetensors"):
        from rorqual.train.run import train_drafter

        engine = options.for_engine(max_queue=1)
        report = train_drafter(
            model, prompts, out, recipe, engine, options.chat_template, keep_work
        )
    print(json_module.dumps(asdict(report), indent=1) if json else "\n".join(_lines(report)))


@contextmanager
def training(what: str, *modules: str) -> Iterator[None]:
    """Run a command that needs the torch extra, and that carries on after an interruption."""
    if not all(map(find_spec, modules)):
        raise StartupError(f"{what} needs the torch extra: pip install '.[torch]'")
    try:
        yield
    except KeyboardInterrupt:
        print("\nrorqual: interrupted; the same command carries on from here", file=sys.stderr)
        sys.exit(130)


def _lines(report: "TrainingReport") -> Iterator[str]:
    yield (
        f"Wrote {report.drafter}, trained on {report.training_tokens:,} tokens "
        f"of {report.training_replies:,} replies."
    )
    yield f"On {report.test_replies} held-out prompts, in {report.rounds:,} greedy rounds:"
    yield f"  tokens per round          {report.tokens_per_round:.2f}"
    yield f"  with a Markov head alone  {report.markov_tokens_per_round:.2f}"
    yield f"  accepted, by position     {' '.join(f'{each:.0%}' for each in report.survival)}"
    yield f"  calibration error         {report.calibration_error:.1%}"
