"""What a chat template can do, found by trying it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rorqual.errors import RequestError
from rorqual.prompt.conversation import Tool
from rorqual.prompt.dialects import DIALECTS, HERMES
from rorqual.prompt.dialects.dialect import Dialect
from rorqual.prompt.dialects.json_text import parse_json
from rorqual.prompt.markup import NO_MARKUP, THINKING, Thinking
from rorqual.prompt.parser import Expectation, ReplyParser
from rorqual.prompt.parts import CallEnd
from rorqual.prompt.rendering.template import ChatTemplate

Json = dict[str, Any]

# Each word is in the output only if the template shows the message that holds it.
SYSTEM = {"role": "system", "content": "Aardvark"}
QUESTION = {"role": "user", "content": "Bittern"}
ANSWER = {"role": "assistant", "content": "Capybara"}
FOLLOW_UP = {"role": "user", "content": "Dugong"}
_NOTICE = {"role": "system", "content": "Echidna"}
_RESULT = {"role": "tool", "content": "Fulmar", "name": "gannet", "tool_call_id": "call00000"}
_ARGUMENTS = {"ibex": "Jackal", "kudu": 7}
_CALL = {
    "id": "call00000",
    "type": "function",
    "function": {"name": "gannet", "arguments": _ARGUMENTS},
}
_PROPERTIES = {
    "ibex": {"type": "string", "description": "-"},
    "kudu": {"type": "integer", "description": "-"},
}
_TOOL = {
    "type": "function",
    "function": {
        "name": "gannet",
        "description": "Hoopoe",
        "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["ibex"]},
    },
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """Whatever the template cannot show is written into its messages' text."""

    dialect: Dialect
    thinking: Thinking | None
    system: bool
    later_system: bool  # It leaves a later system message in its place.
    developer: bool
    repeated_roles: bool
    tools: bool
    calls_per_turn: float
    results: bool
    reasoning: bool  # It takes reasoning in a field of its own.

    @classmethod
    def probe(cls, template: ChatTemplate) -> "Traits":
        def show(*messages: Json, tools: bool = False) -> str:
            return try_render(template, messages, tools=tools)

        def show_calls(count: int) -> str:
            turn = {"role": "assistant", "content": "", "tool_calls": [_CALL] * count}
            return show(QUESTION, turn, *[_RESULT] * count, tools=True)

        dialect = None
        if "Hoopoe" in show(QUESTION, tools=True):
            dialect = _find_dialect(show_calls(1), template.source)
        calls = [show_calls(count).count("Jackal") for count in (1, 2)] if dialect else [0, 0]
        notice = show(SYSTEM, QUESTION, ANSWER, FOLLOW_UP, _NOTICE)
        thinking = next((each for each in THINKING if each.closer in template.source), None)
        return cls(
            dialect=dialect or HERMES,
            thinking=thinking,
            system="Aardvark" in show(SYSTEM, QUESTION),
            later_system=0 <= notice.find("Aardvark") < notice.find("Dugong") < notice.find("Echi"),
            developer="'developer'" in template.source or '"developer"' in template.source,
            repeated_roles=bool(show(QUESTION, FOLLOW_UP)),
            tools=dialect is not None,
            calls_per_turn=float("inf") if calls[1] > 1 else calls[0],
            results=dialect is not None and "Fulmar" in show_calls(1),
            reasoning="reasoning_content" in template.source,
        )


def try_render(template: ChatTemplate, messages: Sequence[Json], *, tools: bool = False) -> str:
    """Nothing, if the template refuses."""
    variables = {"messages": messages, "add_generation_prompt": True}
    try:
        return template.render(variables | {"tools": [_TOOL] if tools else None})
    except RequestError:  # Some templates are only for use with tools.
        return "" if tools else try_render(template, messages, tools=True)


def _find_dialect(rendered: str, source: str) -> Dialect | None:
    """The dialect that reads back a call as the template wrote it."""
    if "Jackal" not in rendered:
        return next((each for each in DIALECTS if each.openers[0] in source), None)
    head = rendered.partition("Jackal")[0]
    for dialect in DIALECTS:
        start = head.rfind('{"name"' if dialect.bare else dialect.openers[0])
        if start < head.rfind("Bittern") or (dialect.bare and '"parameters"' not in head[start:]):
            continue
        tools = {"gannet": Tool("gannet")}
        parser = ReplyParser(Expectation(NO_MARKUP, dialect=dialect, tools=tools))
        ends = [part for part in parser.add(rendered[start:]) if isinstance(part, CallEnd)]
        if ends and parse_json(ends[0].call.arguments) == _ARGUMENTS:
            return dialect
    return None
