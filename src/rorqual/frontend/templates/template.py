"""Runs a model's Jinja chat template as transformers runs it."""

import json
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Protocol

import jinja2
import msgspec
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import EnvironmentAttribute, ExprStmt, For, Node, Scope
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from rorqual.core.errors import RequestError, StartupError
from rorqual.frontend.templates.bookmarks import VARIABLE, Bookmarks, add_bookmarks
from rorqual.util.cancellation import checkpoint
from rorqual.util.files import read_object, read_text

Clock = Callable[[], datetime]

MAX_CHARACTERS = 2**25  # Of any text that a template makes. A request's body may have half as many.

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_FACTS = frozenset(("first", "last", "index", "index0"))


class Template(Protocol):
    source: str

    def render(self, variables: Mapping[str, Any], clock: Clock = ...) -> str: ...


class ChatTemplate:
    """This is a Jinja template. It comes with a download, so it runs in a sandbox."""

    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        self.source = source
        self._named_tokens = named_tokens
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        try:
            self._template = environment.compile_with_checkpoints(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template is invalid at line {error.lineno}: {error.message}"
            ) from None
        self._needs_parts = False
        self._no_tools: list[object] | None = None
        if not (self._shows("Bittern") or self._shows(_as_parts("Bittern"))):
            self._no_tools = []  # Those for use with tools loop over them, unasked.
            self._no_tools = [] if self._shows("Bittern") else None
        # Templates of vision models may pass over, in silence, content that is not a list.
        self._needs_parts = not self._shows("Bittern") and self._shows(_as_parts("Bittern"))

    def render(self, variables: Mapping[str, Any], clock: Clock = datetime.now) -> str:
        """Render the template. The clock is read only if it asks for the time."""
        if self._needs_parts:
            messages = [m | {"content": _as_parts(m["content"])} for m in variables["messages"]]
            variables = {**variables, "messages": messages}
        bookmarks = variables.get(VARIABLE) or Bookmarks()
        bookmarks.written = []
        try:
            pieces = self._template.generate(
                {"documents": None}
                | dict(variables)
                | {"tools": variables.get("tools") or self._no_tools, VARIABLE: bookmarks}
                | self._named_tokens
                | {"strftime_now": lambda pattern: clock().strftime(pattern)}
            )
            return _join(pieces, bookmarks.written)
        except RecursionError:
            raise RequestError("the conversation is nested too deeply", "messages") from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(
                f"the chat template cannot render these messages: {error}", "messages"
            ) from None

    def _shows(self, content: object) -> bool:
        with suppress(RequestError):
            return "Bittern" in self.render({"messages": [{"role": "user", "content": content}]})
        return False


def find_templates(folder: Path) -> dict[str, str]:
    """Give the sources of a checkpoint's templates by name. Files replace those of its config."""
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates/tool_use.jinja",
    }
    if found := {name: read_text(path) for name, path in files.items() if path.exists()}:
        return found
    holder = read_object(folder / "chat_template.json")  # An image processor's, in older folders.
    match (holder or read_object(folder / "tokenizer_config.json")).get("chat_template"):
        case str(source):
            found = {"default": source}
        case dict(named):
            found = named
        case list(entries):
            found = {str(e.get("name")): e.get("template", "") for e in entries if type(e) is dict}
    return {name: found[name] for name in files if isinstance(found.get(name), str)}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return Scope(body, lineno=line)


def _check_length(length: int) -> None:
    if length > MAX_CHARACTERS:
        raise OverflowError(f"it makes a text of over {MAX_CHARACTERS} characters, the limit")


def _join(pieces: Iterable[str], kept: list[str] | None = None) -> str:
    """Join a text of bounded length. Others may add to the list `kept` meanwhile."""
    kept, length = [] if kept is None else kept, 0
    for piece in pieces:
        kept.append(piece)
        if (length := length + len(piece)) > MAX_CHARACTERS:
            break
    _check_length(length)
    _check_length(len(text := "".join(kept)))
    return text


class _Sandbox(ImmutableSandboxedEnvironment):
    """A caller's variables decide how long a template runs and how much it writes.

    So each call and each turn of a loop is a checkpoint, and what makes text is bounded.
    """

    concat = staticmethod(_join)
    intercepted_binops = frozenset("*")

    def compile_with_checkpoints(self, source: str) -> jinja2.Template:
        add_bookmarks(tree := self.parse(source), self)
        for loop in list(tree.find_all(For)):
            loop.body.insert(
                0, ExprStmt(EnvironmentAttribute("loop_checkpoint"), lineno=loop.lineno)
            )
        return self.from_string(tree)

    @property
    def loop_checkpoint(self) -> None:
        """A property, since a call from a template would go through the sandbox's slow checks."""
        checkpoint()

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, Sized) and isinstance(times, int):
                _check_length(len(repeated) * times)
        return super().call_binop(context, operator, left, right)

    def is_safe_callable(self, obj: Any) -> bool:
        checkpoint()
        return super().is_safe_callable(obj)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Read an attribute. Plain data skips the checks, which would take most of the time."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_FACTS:
            return getattr(obj, attribute)
        if type(obj) is Namespace and not attribute.startswith("_") and hasattr(obj, attribute):
            if type(value := getattr(obj, attribute)) is str:  # Loops gather their text here.
                _check_length(len(value))
            return value
        return super().getattr(obj, attribute)


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Write JSON as models were trained on it: Jinja's filter sorts keys and escapes HTML."""
    if indent is None:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)
    if type(indent) is int and indent > 0 and not options:
        _check_length(indent)
        text = json.dumps(value, ensure_ascii=ensure_ascii)
        brackets = text.count("[") + text.count("{")
        # Python's own indenting is slow, but can be stopped. Deep nesting makes gigabytes of it.
        if (text.count(",") + 2 * brackets) * brackets * indent <= MAX_CHARACTERS:
            with suppress(ValueError, msgspec.DecodeError):  # For NaN and half a surrogate pair.
                return msgspec.json.format(text, indent=indent)
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **options)
    return _join(encoder.iterencode(value))


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
