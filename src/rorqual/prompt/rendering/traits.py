"""What a chat template can do, found by trying it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rorqual.errors import RequestError
from rorqual.prompt.conversation import Tool
from rorqual.prompt.dialects import DEEPSEEK_V3, DEEPSEEK_V3_1, DIALECTS, HARMONY, HERMES
from rorqual.prompt.dialects.dialect import Dialect
from rorqual.prompt.dialects.harmony import ANALYSIS, CHANNEL, MESSAGE, START
from rorqual.prompt.dialects.json_text import parse_json
from rorqual.prompt.markup import NO_MARKUP, THINKING, Thinking
from rorqual.prompt.parser import Expectation, ReplyParser
from rorqual.prompt.parts import CallEnd
from rorqual.prompt.rendering.template import Template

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
    def probe(cls, template: Template) -> "Traits":
        def show(*messages: Json, tools: bool = False) -> str:
            return try_render(template, messages, tools=tools)

        def show_calls(count: int) -> str:
            return show(QUESTION, _calling(count), *[_RESULT] * count, tools=True)

        if all(marker in show(QUESTION, ANSWER) for marker in (START, CHANNEL, MESSAGE)):
            return _HARMONY
        dialect = None
        if "Hoopoe" in show(QUESTION, tools=True):
            dialect = _find_dialect(show_calls(1), template.source)
        calls = [show_calls(count).count("Jackal") for count in (1, 2)] if dialect else [0, 0]
        # DeepSeek's templates show results but no tools, and garble calls after the first turn.
        deepseek = None
        if dialect is None and DEEPSEEK_V3.openers[0] in template.source:
            deepseek = DEEPSEEK_V3 if "```" in template.source else DEEPSEEK_V3_1
        with_result = (
            show_calls(1) if dialect else show(QUESTION, ANSWER, _RESULT) if deepseek else ""
        )
        # Gemma's lets one pass at the end, and refuses the turn after it.
        notice = show(SYSTEM, QUESTION, ANSWER, FOLLOW_UP, _NOTICE, ANSWER, FOLLOW_UP)
        # Mistral Nemo's shows the system text only while the user has the last word.
        in_a_loop = dialect and show(SYSTEM, QUESTION, _calling(1), _RESULT, tools=True)
        thinking = next((each for each in THINKING if each.closer in template.source), None)
        return cls(
            dialect=dialect or deepseek or HERMES,
            thinking=thinking,
            system="Aardvark" in (in_a_loop or show(SYSTEM, QUESTION)),
            later_system=0 <= notice.find("Aardvark") < notice.find("Dugong") < notice.find("Echi"),
            developer="'developer'" in template.source or '"developer"' in template.source,
            repeated_roles=bool(show(QUESTION, FOLLOW_UP)),
            tools=dialect is not None,
            calls_per_turn=float("inf") if calls[1] > 1 else calls[0],
            results="Fulmar" in with_result,
            reasoning="reasoning_content" in template.source,
        )


# As the template is once `harmony.adapt` has prepared its variables.
_HARMONY = Traits(
    dialect=HARMONY,
    thinking=ANALYSIS,
    system=True,
    later_system=False,
    developer=False,
    repeated_roles=True,
    tools=True,
    calls_per_turn=float("inf"),
    results=True,
    reasoning=True,
)


def try_render(
    template: Template,
    messages: Sequence[Json],
    *,
    tools: bool = False,
    open_reply: bool = True,
) -> str:
    """Nothing, if the template refuses."""
    variables = {"messages": list(messages), "add_generation_prompt": open_reply}
    try:
        return template.render(variables | {"tools": [_TOOL] if tools else None})
    except RequestError:  # Some templates are only for use with tools.
        return "" if tools else try_render(template, messages, tools=True, open_reply=open_reply)


def _calling(count: int) -> Json:
    return {"role": "assistant", "content": "", "tool_calls": [_CALL] * count}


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
