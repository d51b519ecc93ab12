"""Options that the command line leaves out come from the environment, and then from a file."""

import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from cyclopts import App, Argument, ArgumentCollection, Token

from rorqual.cli.other_servers import advice_on
from rorqual.core.errors import StartupError
from rorqual.util.files import read_text

_LIST = list[str] | None  # The type of a repeatable option.
_ALTERNATIVES = {"model": "url", "url": "model"}  # Naming one hides the other in weaker sources.
# A forgotten variable must not pick the tenant to purge, agree to a deletion or limit a new key.
_TYPED_ONLY = {"tenant", "yes", "delete_damaged", "concurrency", "allow_model"}
_NAMED = re.compile(r"((?:(?!://)[^=?])+)=(.+)")  # A URL may have a query.

Options = dict[str, Argument]  # By name, with underscores.
Settings = dict[str, tuple[str, list[str]]]  # By option: how it was spelled, and its values.


def fill_from_environment_and_file(
    app: App, commands: tuple[str, ...], arguments: ArgumentCollection
) -> None:
    options = _settable(commands, arguments)

    def fill(settings: Settings, source: str) -> None:
        given = {name for name, option in options.items() if option.tokens}
        for name, (spelling, values) in settings.items():
            if name in options and given.isdisjoint((name, _ALTERNATIVES.get(name))):
                if name in _TYPED_ONLY:  # To pass over a tenant would purge them all.
                    place = spelling if source == "env" else f"{source}: {spelling}"
                    raise StartupError(f"{place}: give {options[name].name} on the command line")
                if name == "model" and len(values) > 1 and options[name].hint != _LIST:
                    raise StartupError(f"{source}: model lists several; name one as MODEL")
                for value in values:
                    options[name].append(Token(keyword=spelling, value=value, source=source))

    fill(_from_environment(options), "env")
    if "config" in options and options["config"].tokens:
        path = options["config"].tokens[0].value
        fill(_from_file(Path(path), commands in (("serve",), ("fleet",))), path)


def _settable(commands: tuple[str, ...], arguments: ArgumentCollection) -> Options:
    """Give a command's options, and its MODEL, which need not come from the command line."""
    options = {
        each.name.lstrip("-").lower().replace("-", "_"): each
        for each in arguments
        if each.parse and not each.children and (each.name.startswith("--") or each.name == "MODEL")
    }
    if commands == ("keys", "add"):  # The server's retention would be frozen into the key.
        del options["retention"]
    return options


def _every_command(app: App, commands: tuple[str, ...] = ()) -> Iterator[Options]:
    if app.default_command:
        yield _settable(commands, app.assemble_argument_collection())
    for name in app:
        if not name.startswith("-"):
            yield from _every_command(app[name], (*commands, name))


def _from_environment(options: Options) -> Settings:
    settings = {}
    for name, option in options.items():
        if text := os.environ.get(variable := f"RORQUAL_{name.upper()}"):
            # A model's path may hold a comma.
            is_list = option.hint == _LIST and not (name == "model" and os.path.exists(text))  # noqa: PTH110
            values = [part.strip() for part in text.split(",")] if is_list else [text]
            settings[name] = (variable, values)
    return settings


def _from_file(path: Path, of_server: bool) -> Settings:
    table = _read(path)
    tables = _model_tables(path, table.pop("models", {}))
    settings = _settings(table, str(path))
    if of_server and tables:  # A model that has a table is served, unless MODEL is given elsewhere.
        listed = settings.get("model", ("", []))[1]
        named = {split_name(each)[0] for each in listed}
        settings["model"] = "model", listed + [name for name in tables if name not in named]
    return settings


def read_model_tables(path: Path) -> dict[str, Settings]:
    """Give the settings in each `[models.NAME]` of a configuration file."""
    return _model_tables(path, _read(path).get("models", {}))


def split_name(word: str) -> tuple[str, str]:
    """Split NAME=MODEL. A model without a name goes by its own."""
    named = None if os.path.exists(word) else _NAMED.fullmatch(word)  # noqa: PTH110 (never raises)
    return (named[1], named[2]) if named else (word, word)


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except ValueError as error:
        raise StartupError(f"{path} is not valid TOML: {error}") from None


def _model_tables(path: Path, tables: object) -> dict[str, Settings]:
    if not (isinstance(tables, dict) and all(type(each) is dict for each in tables.values())):
        raise StartupError(
            f'{path}: models takes a table for each, written [models."NAME"]; a list goes in model'
        )
    for name, table in tables.items():
        if (own := split_name(name)[0]) != name:
            raise StartupError(f'{path}: write [models."{own}"], and give it model = "…"')
        if inner := next((key for key, value in table.items() if type(value) is dict), None):
            raise StartupError(f'{path}: a name with a dot needs quotes: [models."{name}.{inner}"]')
    return {name: _settings(table, f"{path}: models.{name}") for name, table in tables.items()}


def _settings(table: Mapping[str, Any], place: str) -> Settings:
    settings = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        # One file may serve every command, so a key is unknown only if no command has it.
        if name == "config" or not (types := _types_of_options().get(name)):
            advice = f": {instead}" if (instead := advice_on(key)) else ""
            raise StartupError(f"{place}: there is no option {key!r}{advice}")
        is_list = _LIST in types
        values = value if is_list and type(value) is list and value else [value]
        if bool in types:
            if type(value) is not bool:
                raise StartupError(f"{place}: {key} must be true or false")
        elif not all(type(each) in (str, int, float) for each in values):
            several = ", or a list of one or more" if is_list else ""
            raise StartupError(f"{place}: {key} must be a string or a number{several}")
        settings[name] = (key, [str(each) for each in values])
    return settings


@cache
def _types_of_options() -> Mapping[str, list[object]]:
    from rorqual.cli import app  # Which imports this module.

    types = defaultdict(list)
    for options in _every_command(app):
        for name, option in options.items():
            types[name].append(option.hint)
    return types
