"""Options that the command line leaves out come from the environment, and then from a file."""

import os
import tomllib
from collections.abc import Iterator
from pathlib import Path

from cyclopts import App, Argument, ArgumentCollection, Token

from rorqual.cli.other_servers import advice_on
from rorqual.core.errors import StartupError
from rorqual.util.files import read_text

_LIST = list[str] | None  # The type of a repeatable option.
_ALTERNATIVES = {"model": "url", "url": "model"}  # Naming one hides the other in weaker sources.
# A forgotten variable must not pick the tenant to purge, agree to a deletion or limit a new key.
_TYPED_ONLY = {"tenant", "yes", "delete_damaged", "concurrency"}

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
                for value in values:
                    options[name].append(Token(keyword=spelling, value=value, source=source))

    fill(_from_environment(options), "env")
    if "config" in options and options["config"].tokens:
        path = options["config"].tokens[0].value
        fill(_from_file(Path(path)), path)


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
            is_list = option.hint == _LIST
            values = [part.strip() for part in text.split(",")] if is_list else [text]
            settings[name] = (variable, values)
    return settings


def _from_file(path: Path) -> Settings:
    from rorqual.cli import app  # Which imports this module.

    try:
        table = tomllib.loads(read_text(path))
    except ValueError as error:
        raise StartupError(f"{path} is not valid TOML: {error}") from None
    # One file may serve every command, so a key is unknown only if no command has it.
    commands, settings = list(_every_command(app)), {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name == "config" or not (types := [c[name].hint for c in commands if name in c]):
            advice = f": {instead}" if (instead := advice_on(key)) else ""
            raise StartupError(f"{path}: there is no option {key!r}{advice}")
        is_list = _LIST in types
        values = value if is_list and type(value) is list and value else [value]
        if bool in types:
            if type(value) is not bool:
                raise StartupError(f"{path}: {key} must be true or false")
        elif not all(type(each) in (str, int, float) for each in values):
            several = ", or a list of one or more" if is_list else ""
            raise StartupError(f"{path}: {key} must be a string or a number{several}")
        settings[name] = (key, [str(each) for each in values])
    return settings
