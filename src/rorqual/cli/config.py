"""Options that the command line leaves out come from the environment, and then from a file."""

import os
import tomllib
from dataclasses import fields
from pathlib import Path

from cyclopts import App, ArgumentCollection, Token

from rorqual.cli.options import (
    AccessOptions,
    ChatOptions,
    FleetOptions,
    ModelOptions,
    Repeatable,
    ServerOptions,
    StoreFlags,
    UsageOptions,
)
from rorqual.errors import StartupError

# One file may serve every command, so a key is unknown only if no command has it.
_GROUPS = (
    FleetOptions,
    ModelOptions,
    StoreFlags,
    ServerOptions,
    AccessOptions,
    UsageOptions,
    ChatOptions,
)
_TYPES = {"model": str} | {field.name: field.type for group in _GROUPS for field in fields(group)}
_LISTS = {name for name, kind in _TYPES.items() if kind == Repeatable}
_RIVALS = {"model": "url", "url": "model"}  # Naming one hides the other in weaker sources.

Settings = dict[str, tuple[str, list[str]]]  # By option: how it was spelled, and its values.


def fill_from_environment_and_file(
    app: App, commands: tuple[str, ...], arguments: ArgumentCollection
) -> None:
    options = {each.name.lstrip("-").lower().replace("-", "_"): each for each in arguments}
    if commands == ("keys", "add"):  # The server's retention would be frozen into the key.
        del options["retention"]

    def fill(settings: Settings, source: str) -> None:
        given = {name for name, option in options.items() if option.tokens}
        for name, (spelling, values) in settings.items():
            if name in options and given.isdisjoint((name, _RIVALS.get(name))):
                for value in values:
                    options[name].append(Token(keyword=spelling, value=value, source=source))

    fill(_from_environment(), "env")
    if "config" in options and options["config"].tokens:
        path = options["config"].tokens[0].value
        fill(_from_file(Path(path)), path)


def _from_environment() -> Settings:
    settings = {}
    # Only shared options: a forgotten variable must not pick, say, the tenant to purge.
    for name in (*_TYPES, "config"):
        if text := os.environ.get(variable := f"RORQUAL_{name.upper()}"):
            values = [part.strip() for part in text.split(",")] if name in _LISTS else [text]
            settings[name] = (variable, values)
    return settings


def _from_file(path: Path) -> Settings:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid TOML: {error}") from None
    settings = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in _TYPES:
            raise StartupError(f"{path}: there is no option {key!r}")
        values = value if name in _LISTS and type(value) is list and value else [value]
        if _TYPES[name] is bool:
            if type(value) is not bool:
                raise StartupError(f"{path}: {key} must be true or false")
        elif not all(type(each) in (str, int, float) for each in values):
            several = ", or a list of one or more" * (name in _LISTS)
            raise StartupError(f"{path}: {key} must be a string or a number{several}")
        settings[name] = (key, [str(each) for each in values])
    return settings
