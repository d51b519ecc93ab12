"""The `rorqual` command. Commands import what is heavy only once they run."""

import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from rorqual.cli.bench import bench
from rorqual.cli.cache import cache
from rorqual.cli.chat import chat
from rorqual.cli.config import fill_from_environment_and_file
from rorqual.cli.drafter import drafter
from rorqual.cli.explain import explain
from rorqual.cli.keys import keys
from rorqual.cli.models import models
from rorqual.cli.other_servers import translate
from rorqual.cli.plan import plan
from rorqual.cli.serve import fleet, serve
from rorqual.cli.simulate import simulate
from rorqual.cli.vocab import vocab
from rorqual.core.errors import RorqualError


def _version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("rorqual")
    except PackageNotFoundError:
        return "unknown (not installed)"


app = App(
    name="rorqual",
    help="An LLM inference service built around its KV cache.",
    help_epilogue="Every option can also be set as `RORQUAL_<NAME>`, or in the --config file.",
    version=_version,
    config=fill_from_environment_and_file,
    default_parameter=Parameter(negative=()),
    result_action="return_none",
)
_OF_SERVING = serve, fleet, chat, bench, models, cache, keys, explain
for command in (*_OF_SERVING, drafter, vocab, plan, simulate):
    app.command(command)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        words = translate(sys.argv[1:] if arguments is None else arguments)
        app(words, print_error=False, exit_on_error=False)
    except (CycloptsError, RorqualError) as error:
        print("rorqual:", *str(error).split(), file=sys.stderr)
        sys.exit(2 if isinstance(error, CycloptsError) else 1)
    except BrokenPipeError:  # As in `rorqual chat | head`. Python's last flush would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
