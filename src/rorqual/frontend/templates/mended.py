"""Makes templates show any tool, and an assistant's turns as the model wrote them."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from rorqual.core.errors import RequestError
from rorqual.frontend.templates.control import random_word
from rorqual.frontend.templates.template import Clock, Template
from rorqual.frontend.templates.traits import Json, Traits
from rorqual.frontend.tool_parsers import GEMMA4, HARMONY
from rorqual.frontend.tool_parsers.harmony import ASSISTANT, CHANNEL, END, MESSAGE
from rorqual.frontend.tool_parsers.json_text import dump_json

_TEXT = random_word()  # With a message's place, it stands for that message's text.
_PLACE = re.compile(rf"{_TEXT}(\d{{7}})")
_NEW_TURN = "<turn|>\n<|turn>model\n"


def mended(template: Template, traits: Traits) -> Template:
    template = _AnyTools(template)
    return template if traits.text_beside_calls else _TextBeforeCalls(template, traits)


class _AnyTools:
    """This is a template, which gets tools in the plainest form if it fails on their own.

    Those that walk a schema, as Hermes's does, fail on a list of types or a missing description.
    """

    def __init__(self, template: Template) -> None:
        self.source, self._template = template.source, template

    def render(self, variables: Mapping[str, Any], clock: Clock = datetime.now) -> str:
        try:
            return self._template.render(variables, clock)
        except RequestError:
            # A caller's own variable may have any shape, and is then the template's to refuse.
            with suppress(AttributeError, LookupError, TypeError, RecursionError):
                if tools := [_plain_tool(tool["function"]) for tool in variables["tools"]]:
                    return self._template.render({**variables, "tools": tools}, clock)
            raise


def _plain_tool(function: Json) -> Json:
    """Give each parameter one type, and the rest of its schema as its description."""
    schema = function["parameters"]
    given = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    properties = {
        name: {"type": _main_type(each), "description": dump_json(each)}
        for name, each in given.items()
    }
    plain = {"description": "", **function, "parameters": schema | {"properties": properties}}
    return {"type": "function", "function": plain}


def _main_type(schema: object) -> str:
    names = schema.get("type") if isinstance(schema, dict) else None
    names = names if isinstance(names, list) else [names]
    return next((name for name in names if isinstance(name, str) and name != "null"), "any")


class _TextBeforeCalls:
    """This is a template, with the text of a turn put back before its calls.

    Mistral's and Llama's drop that text, gpt-oss's shows it as reasoning, and Gemma 4's after the
    results. So a word in the first call's name marks the place, and the text is put there.
    """

    def __init__(self, template: Template, traits: Traits) -> None:
        self.source = template.source
        self._template, self._parser = template, traits.tool_parser

    def render(self, variables: Mapping[str, Any], clock: Clock = datetime.now) -> str:
        given = variables["messages"]
        given = _with_turns_apart(given) if self._parser is GEMMA4 else given
        messages = [_with_place_in_call(each, place) for place, each in enumerate(given)]
        pieces = _PLACE.split(self._template.render({**variables, "messages": messages}, clock))
        shown = set()
        for at in range(1, len(pieces), 2):
            place, pieces[at] = int(pieces[at]), ""
            if place not in shown:  # A result may repeat its call's name.
                shown.add(place)
                pieces[at - 1] = self._with_text(pieces[at - 1], given[place]["content"].strip())
        return "".join(pieces)

    def _with_text(self, before_name: str, text: str) -> str:
        openers = ('{"name"',) if self._parser.bare else self._parser.openers
        if self._parser is HARMONY:
            openers, text = (ASSISTANT,), f"{ASSISTANT}{CHANNEL}commentary{MESSAGE}{text}{END}"
        start = max(before_name.rfind(opener) for opener in openers) % (len(before_name) + 1)
        return before_name[:start] + text + before_name[start:]


def _with_turns_apart(messages: Iterable[Json]) -> list[Json]:
    """Put a turn's end between neighbouring answers, which Gemma 4's would run together."""
    kept: list[Json] = []
    for message in messages:
        if kept and _is_answer(kept[-1]) and _is_answer(message):
            kept[-1] = kept[-1] | {"content": kept[-1]["content"] + _NEW_TURN + message["content"]}
        else:
            kept.append(message)
    return kept


def _is_answer(message: Json) -> bool:
    is_text = isinstance(message["content"], str) and "tool_calls" not in message
    return is_text and message["role"] == "assistant"


def _with_place_in_call(message: Json, place: int) -> Json:
    text = message["content"]
    if not (text and isinstance(text, str) and "tool_calls" in message):
        return message
    first, *others = message["tool_calls"]
    name = f"{_TEXT}{place:07}{first['function']['name']}"
    first = first | {"function": first["function"] | {"name": name}}
    return message | {"content": "", "tool_calls": [first, *others]}
