"""Finds out what a chat template can show, and which tool parser it needs, by trying it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rorqual.core.errors import RequestError
from rorqual.frontend.conversation import Tool
from rorqual.frontend.markup import NO_MARKUP, THINKING, Thinking
from rorqual.frontend.reply_parser import ReplyParser, ReplySpec
from rorqual.frontend.templates.template import Template
from rorqual.frontend.tool_parsers import DEEPSEEK_V3, DEEPSEEK_V3_1, HARMONY, HERMES, TOOL_PARSERS
from rorqual.frontend.tool_parsers.base import ToolParser
from rorqual.frontend.tool_parsers.harmony import ANALYSIS, CHANNEL, MESSAGE, START
from rorqual.frontend.tool_parsers.json_text import parse_json
from rorqual.prompt.parts import CallEnd

Json = dict[str, Any]

NO_THINK = "/no_think"

# Other names to try, in order, for an effort that a template refuses.
_EFFORTS = {"high": ("xhigh",), "max": ("xhigh", "high")}

# Each word is in the output only if the template shows the message that holds it.
SYSTEM = {"role": "system", "content": "Aardvark"}
QUESTION = {"role": "user", "content": "Bittern"}
ANSWER = {"role": "assistant", "content": "Capybara"}
FOLLOW_UP = {"role": "user", "content": "Dugong"}
_NOTICE = {"role": "system", "content": "Echidna"}
_RESULT = {"role": "tool", "content": "Fulmar", "name": "gannet", "tool_call_id": "call00000"}
_EMPTY = {"content": ""}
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
    """These say what a template can show. The rest is written into its messages' text."""

    tool_parser: ToolParser
    thinking: Thinking | None
    system: bool
    later_system: bool  # It leaves a later system message in its place.
    developer: bool
    repeated_roles: bool
    tools: bool
    calls_per_turn: float
    results: bool
    reasoning: bool  # It takes reasoning in a field of its own.
    text_beside_calls: bool = True
    stray_results: bool = True  # It shows a result that follows no call.
    needs_question: bool = False  # The user must speak first.
    alternates: bool = False  # An answer must follow each of the user's turns, and only those.
    empty_turns: bool = True
    no_think: bool = False  # Only `NO_THINK` in the system text switches its reasoning off.
    efforts: Mapping[str, str] = field(default_factory=dict)  # Its names for those it refuses.

    @classmethod
    def probe(cls, template: Template) -> "Traits":
        def show(*messages: Json, tools: bool = False) -> str:
            return try_render(template, messages, tools=tools)

        def show_calls(count: int) -> str:
            return show(QUESTION, _calling(count), *[_RESULT] * count, tools=True)

        if all(marker in show(QUESTION, ANSWER) for marker in (START, CHANNEL, MESSAGE)):
            return _HARMONY
        tool_parser = None
        if "Hoopoe" in show(QUESTION, tools=True):
            tool_parser = _find_tool_parser(show_calls(1), template.source)
        calls = [show_calls(count).count("Jackal") for count in (1, 2)] if tool_parser else [0, 0]
        # DeepSeek's templates show results but no tools, and garble calls after the first turn.
        deepseek = None
        if tool_parser is None and DEEPSEEK_V3.openers[0] in template.source:
            deepseek = DEEPSEEK_V3 if "```" in template.source else DEEPSEEK_V3_1
        with_result = (
            show_calls(1) if tool_parser else show(QUESTION, ANSWER, _RESULT) if deepseek else ""
        )
        # Gemma's lets one pass at the end, and refuses the turn after it.
        notice = show(SYSTEM, QUESTION, ANSWER, FOLLOW_UP, _NOTICE, ANSWER, FOLLOW_UP)
        in_place = 0 <= notice.find("Aardvark") < notice.find("Dugong") < notice.find("Echidna")
        # Some drop their own system text once there is any other, however late.
        before = show(QUESTION).partition("Bittern")[0]
        keeps_default = show(QUESTION, ANSWER, _NOTICE, FOLLOW_UP).startswith(before)
        # Mistral Nemo's shows the system text only while the user has the last word.
        in_a_loop = tool_parser and show(SYSTEM, QUESTION, _calling(1), _RESULT, tools=True)
        stray = show(QUESTION, ANSWER, _RESULT, tools=bool(tool_parser))
        spoken_call = show(QUESTION, _calling(1) | ANSWER, _RESULT, tools=True)
        thinking = next((each for each in THINKING if each.closer in template.source), None)
        has_switch = try_render(template, [QUESTION], enable_thinking=False) != show(QUESTION)
        return cls(
            tool_parser=tool_parser or deepseek or HERMES,
            thinking=thinking,
            system="Aardvark" in (in_a_loop or show(SYSTEM, QUESTION)),
            later_system=keeps_default and in_place,
            developer="'developer'" in template.source or '"developer"' in template.source,
            repeated_roles=bool(show(QUESTION, FOLLOW_UP)),
            tools=tool_parser is not None,
            calls_per_turn=float("inf") if calls[1] > 1 else calls[0],
            results="Fulmar" in with_result,
            reasoning="reasoning_content" in template.source,
            text_beside_calls=not calls[0] or "Capybara" in spoken_call.partition("Jackal")[0],
            stray_results="Fulmar" in stray and stray.count("Capybara") == 1,
            needs_question=_needs_question(template, tools=bool(tool_parser)),
            alternates=not show(QUESTION, ANSWER, ANSWER, FOLLOW_UP),
            empty_turns=bool(show(QUESTION | _EMPTY, ANSWER | _EMPTY, FOLLOW_UP)),
            no_think=NO_THINK in template.source and not has_switch,
            efforts=_find_efforts(template),
        )


# As the template is once `harmony.adapt` has prepared its variables.
_HARMONY = Traits(
    tool_parser=HARMONY,
    thinking=ANALYSIS,
    system=True,
    later_system=False,
    developer=False,
    repeated_roles=True,
    tools=True,
    calls_per_turn=float("inf"),
    results=True,
    reasoning=True,
    text_beside_calls=False,
    stray_results=False,
)


def tool_turn(content: object) -> list[Json]:
    """Give a sample call, and its result with this content."""
    return [ANSWER | {"tool_calls": [_CALL]}, _RESULT | {"content": content}]


def try_render(
    template: Template,
    messages: Sequence[Json],
    *,
    tools: bool = False,
    open_reply: bool = True,
    **settings: object,
) -> str:
    """Render sample messages, or give nothing if the template refuses them."""
    variables = {"messages": list(messages), "add_generation_prompt": open_reply, **settings}
    try:
        return template.render(variables | {"tools": [_TOOL] if tools else None})
    except RequestError:  # Some templates are only for use with tools.
        if tools:
            return ""
        return try_render(template, messages, tools=True, open_reply=open_reply, **settings)


def _needs_question(template: Template, tools: bool) -> bool:
    """Say if the template refuses an assistant that speaks first, or shows it as someone else."""

    def opening(*messages: Json) -> str:
        before, found, _ = try_render(template, messages, tools=tools).partition(ANSWER["content"])
        return found and before[-8:]

    is_alike = opening(ANSWER, FOLLOW_UP) == opening(QUESTION, ANSWER, FOLLOW_UP)
    return not (is_alike and opening(ANSWER) and try_render(template, [SYSTEM], tools=tools))


def _find_efforts(template: Template) -> dict[str, str]:
    def takes(effort: str) -> bool:
        return bool(try_render(template, [QUESTION], enable_thinking=True, reasoning_effort=effort))

    refused = (effort for effort in _EFFORTS if not takes(effort))
    return {effort: next(filter(takes, _EFFORTS[effort]), effort) for effort in refused}


def _calling(count: int) -> Json:
    return {"role": "assistant", "content": "", "tool_calls": [_CALL] * count}


def _find_tool_parser(rendered: str, source: str) -> ToolParser | None:
    """Find the tool parser that reads back a call as the template wrote it."""
    if "Jackal" not in rendered:
        mentioned = (p for p in TOOL_PARSERS if any(c in source for c in (p.openers[0], *p.clues)))
        return next(mentioned, None)
    head = rendered.partition("Jackal")[0]
    for tool_parser in TOOL_PARSERS:
        start = head.rfind('{"name"' if tool_parser.bare else tool_parser.openers[0])
        if start < head.rfind("Bittern") or (
            tool_parser.bare and '"parameters"' not in head[start:]
        ):
            continue
        tools = {"gannet": Tool("gannet")}
        parser = ReplyParser(ReplySpec(NO_MARKUP, tool_parser=tool_parser, tools=tools))
        parts = parser.add(rendered[start:]) + parser.close(truncated=True)
        ends = [part for part in parts if isinstance(part, CallEnd)]
        if ends and parse_json(ends[0].call.arguments) == _ARGUMENTS:
            return tool_parser
    return None
