"""Reads which models a server has, each with its name and its own options."""

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from cyclopts import App, CycloptsError, Parameter

from rorqual.cli.config import Settings, read_model_tables, split_name
from rorqual.cli.options import FleetOptions, ModelOptions, SamplingOptions, ServerOptions
from rorqual.core.errors import StartupError
from rorqual.core.options import ModelSpec
from rorqual.server.auth.key import is_model_name

G = TypeVar("G", ModelOptions, SamplingOptions, FleetOptions)

Models = Annotated[
    list[str] | None,
    Parameter(
        help="One or more, each a name or URL on the Hugging Face hub, OWNER/REPO:QUANT, a folder "
        "or a GGUF file. NAME=MODEL serves it under another name."
    ),
]

_OF_ALL_POOLS = {"ray_address", "fleet_name", "fleet_secret", "index", "keep_workers"}
_OWN = {
    each.name for group in (ModelOptions, SamplingOptions, FleetOptions) for each in fields(group)
} - _OF_ALL_POOLS


def read_specs(
    words: Sequence[str],
    config: Path | None,
    server: ServerOptions,
    options: ModelOptions,
    sampling: SamplingOptions,
    workers: FleetOptions | None = None,
) -> list[ModelSpec]:
    """Give each model the command's options, except where its table in the file has its own."""
    tables = read_model_tables(config) if config else {}
    if len(words) > 1 and not workers:  # They share --memory, so none takes it as its own.
        options = replace(options, memory=None)

    def read(name: str, model: str) -> ModelSpec:
        table = dict(tables.get(name, {}))
        _, located = table.pop("model", ("", [name]))
        if len(located) > 1 or not located[0]:
            raise StartupError("model must be one name or path")
        refused = table.keys() - _OWN
        if len(words) > 1 and not workers:
            refused |= table.keys() & {"threads", "isa"}
        if refused:
            raise StartupError(f"{table[min(refused)][0]} is for all models; put it at the top")
        own = _overridden(options, table)
        engine = own.for_engine(server.max_queue)
        if len(words) > 1 and "max_context" not in table:
            engine = replace(engine, max_context=None, context_cap=engine.max_context)
        return ModelSpec(
            name=server.served_model_name or name,
            model=located[0] if model == name else model,
            engine=engine,
            chat_template=own.chat_template,
            without_rules=own.disable_rule,
            image_hosts=server.image_host,
            reasoning_budget=own.reasoning_budget,
            sampling=_overridden(sampling, table).checked(),
            layout=_overridden(workers, table).layout() if workers else None,
        )

    specs = []
    for name, model in map(split_name, words):
        try:
            specs.append(read(name, model))
        except (StartupError, CycloptsError) as error:
            if name not in tables:
                raise
            raise StartupError(f"{config}: models.{name}: {error}") from None
    _check_names([spec.name for spec in specs], server)
    return specs


def _overridden(group: G, table: Settings) -> G:
    """Change a group of options as a table says, whose values are parsed as flags are."""

    def command(*, given: Any = group) -> None: ...

    if not (own := table.keys() & vars(group).keys()):
        return group
    command.__annotations__["given"] = type(group)
    flags = [f"--{name.replace('_', '-')}={value}" for name in own for value in table[name][1]]
    parser = App(default_command=command)
    parsed = parser.parse_args(flags, print_error=False, exit_on_error=False)[1].kwargs["given"]
    return replace(group, **{name: getattr(parsed, name) for name in own})


def _check_names(names: Sequence[str], server: ServerOptions) -> None:
    if len(names) == 1:
        return  # It serves any name, so no default can be wrong.
    if server.served_model_name:
        raise StartupError("served-model-name is for one model; give each of several as NAME=MODEL")
    for name in names:
        if not is_model_name(name):
            raise StartupError(f"a model's name must be printable and unpadded, unlike {name!r}")
        if names.count(name) > 1:
            raise StartupError(f"two models are named {name}; tell them apart as NAME=MODEL")
    if server.default_model is not None and server.default_model not in names:
        raise StartupError(
            f"default-model is {server.default_model!r}, but the models are {', '.join(names)}"
        )
