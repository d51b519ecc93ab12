"""A model's chat template, run as transformers runs it."""

import json
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rorqual.errors import RequestError, StartupError
from rorqual.prompt.conversation import Conversation, Message, ToolCall
from rorqual.prompt.files import read_object, read_text


class ChatTemplate:
    """Templates come with downloaded checkpoints, so they run in a sandbox."""

    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        self.source = source
        self._named_tokens = named_tokens
        self._developer = "developer" if _knows_role(source, "developer") else "system"
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise, strftime_now=_strftime_now)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template is invalid at line {error.lineno}: {error.message}"
            ) from None

    def render(self, conversation: Conversation, escape: Callable[[str], str] = str) -> str:
        """`escape` is applied to every string that the caller wrote."""
        try:
            return self._template.render(
                {"tools": None, "documents": None}
                | {name: _map(value, escape) for name, value in conversation.variables.items()}
                | self._named_tokens
                | {
                    "messages": [self._message(each, escape) for each in conversation.messages],
                    "add_generation_prompt": conversation.open_reply,
                }
            )
        except RecursionError:
            raise RequestError("the conversation is nested too deeply", "messages") from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(
                f"the chat template cannot render these messages: {error}", "messages"
            ) from None

    def _message(self, message: Message, escape: Callable[[str], str]) -> dict[str, Any]:
        fields = {
            "content": message.content,
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_calls": [_tool_call(call) for call in message.tool_calls] or None,
            "tool_call_id": message.tool_call_id,
        }
        # Templates ask whether a field is defined, so an absent one must not be None.
        present = {name: _map(value, escape) for name, value in fields.items() if value is not None}
        return {"role": self._developer if message.role == "developer" else message.role} | present


def find_template(folder: Path) -> str | None:
    """The source of a checkpoint's template, if it has one."""
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    source = read_object(folder / "tokenizer_config.json").get("chat_template")
    for entry in source if isinstance(source, list) else ():
        match entry:
            case {"name": "default", "template": str(default)}:
                return default
    return source if isinstance(source, str) else None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return Scope(body, lineno=line)


def _knows_role(source: str, role: str) -> bool:
    return f"'{role}'" in source or f'"{role}"' in source


def _tool_call(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments or "{}")  # Templates expect an object.
    except ValueError:
        arguments = call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _map(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map(key, change): _map(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map(item, change) for item in value]
    return value


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
