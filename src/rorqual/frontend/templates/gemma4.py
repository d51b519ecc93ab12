"""Makes Gemma 4's template show an assistant's turns as the model wrote them."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from rorqual.frontend.templates.control import random_word
from rorqual.frontend.templates.template import Clock, Template
from rorqual.frontend.templates.traits import Json
from rorqual.frontend.tool_parsers.gemma4 import CALL

_TEXT = random_word()  # At each end of a turn's text, while it travels in a call's name.
_NEW_TURN = "<turn|>\n<|turn>model\n"


class Gemma4Template:
    """This is the checkpoint's template, with the text of a turn put back before its calls.

    The template itself shows that text after the results, and then ends the model's turn without
    opening another. So the text is passed to it inside the first call's name, and moved from there.
    """

    def __init__(self, template: Template) -> None:
        self.source = template.source
        self._template = template

    def render(self, variables: Mapping[str, Any], clock: Clock = datetime.now) -> str:
        messages = [_with_text_in_call(each) for each in _with_turns_apart(variables["messages"])]
        pieces = self._template.render({**variables, "messages": messages}, clock).split(_TEXT)
        for place in range(1, len(pieces), 2):
            if pieces[place - 1].endswith(CALL):
                pieces[place - 1] = pieces[place - 1].removesuffix(CALL)
                pieces[place] += CALL
            else:  # A result repeats its call's name.
                pieces[place] = ""
        return "".join(pieces)


def _with_turns_apart(messages: Iterable[Json]) -> list[Json]:
    """Put a turn's end between neighbouring answers, which the template would run together."""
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


def _with_text_in_call(message: Json) -> Json:
    text = message["content"]
    if not (text and isinstance(text, str) and "tool_calls" in message):
        return message
    first, *others = message["tool_calls"]
    name = f"{_TEXT}{text.strip()}{_TEXT}{first['function']['name']}"
    first = first | {"function": first["function"] | {"name": name}}
    return message | {"content": "", "tool_calls": [first, *others]}
