"""Options that the command line leaves out come from the environment, and then from a file."""

import os
import tomllib
from dataclasses import fields
from pathlib import Path

from cyclopts import App, ArgumentCollection, Token

from rorqual.cli.options import ChatOptions, ModelOptions, ServerOptions
from rorqual.errors import StartupError

# One file may serve every command, so a key is unknown only if no command has it.
_KEYS = {"model"} | {
    field.name for group in (ModelOptions, ServerOptions, ChatOptions) for field in fields(group)
}
_RIVALS = {"model": "url", "url": "model"}  # Naming one hides the other in weaker sources.


def fill_from_environment_and_file(
    app: App, commands: tuple[str, ...], arguments: ArgumentCollection
) -> None:
    options = {each.name.lstrip("-").lower().replace("-", "_"): each for each in arguments}

    def fill(values: dict[str, tuple[str, str]], source: str) -> None:
        given = {name for name, option in options.items() if option.tokens}
        for name, (spelling, value) in values.items():
            if name in options and given.isdisjoint((name, _RIVALS.get(name))):
                options[name].append(Token(keyword=spelling, value=value, source=source))

    variables = {name: f"RORQUAL_{name.upper()}" for name in options}
    fill({name: (v, os.environ[v]) for name, v in variables.items() if os.environ.get(v)}, "env")
    if "config" in options and options["config"].tokens:
        path = options["config"].tokens[0].value
        fill(_read(Path(path)), path)


def _read(path: Path) -> dict[str, tuple[str, str]]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid TOML: {error}") from None
    values = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in _KEYS:
            raise StartupError(f"{path}: there is no option {key!r}")
        if type(value) not in (str, int, float):
            raise StartupError(f"{path}: {key} must be a string or a number")
        values[name] = (key, str(value))
    return values
