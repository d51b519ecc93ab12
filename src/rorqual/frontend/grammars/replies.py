"""Builds the grammar of a whole reply: free reasoning, and then an answer or tool calls."""

from collections.abc import Sequence

from rorqual.frontend.conversation import Conversation, Format, JsonSchema, Regex, Tool
from rorqual.frontend.grammars.lark import Lark
from rorqual.frontend.markup import NO_MARKUP
from rorqual.frontend.reply_parser import ReplySpec
from rorqual.frontend.tool_parsers import harmony
from rorqual.frontend.tool_parsers.base import ToolParser
from rorqual.structured_output.protocol import Demand

_GAP = r"/\n{1,2}/?"  # What models put around their reasoning, and before their calls.


def is_constrained(conversation: Conversation, offered: Sequence[Tool]) -> bool:
    choice = conversation.tool_choice
    limited = choice.mode != "auto" or choice.among is not None
    return bool(conversation.format or (offered and limited) or any(t.strict for t in offered))


def reply_grammar(conversation: Conversation, spec: ReplySpec, tool_parser: ToolParser) -> str:
    """Put the grammar together. Whether it can be enforced shows when a service compiles it."""
    lark, tools = Lark(spec.markup), list(spec.tools.values())
    for tool in tools:
        lark.cite_tool(tool)
    if spec.thinking is harmony.ANALYSIS:
        return lark.grammar(_messages(lark, conversation, spec, tool_parser))

    answers = []
    required = conversation.tool_choice.mode == "required"
    not_first = tool_parser.heads if tools else ()  # Such text would be read as a call.
    if conversation.format and not required:
        answers.append(_format(lark, conversation.format))
    elif not required:
        answers.append(lark.free_text(tool_parser.openers, not_first))
    if tools:
        calls = tool_parser.rule(lark, tools, spec.parallel)
        for opener in tool_parser.openers:
            if required or conversation.format:
                lead = f"{_GAP} {lark.marker(opener)}"
            else:
                lead = lark.through(opener, tool_parser.openers, not_first)
            answers.append(f"{lead} {calls}")
        if tool_parser.bare:
            answers.append(calls)
    return lark.grammar(f"{_reasoning(lark, spec)} {lark.rule(*answers)}")


def text_grammar(format_: Format) -> str:
    """Build the grammar for the continuation of a raw prompt."""
    lark = Lark(NO_MARKUP)
    return lark.grammar(_format(lark, format_))


def _messages(
    lark: Lark, conversation: Conversation, spec: ReplySpec, tool_parser: ToolParser
) -> str:
    """Match Harmony's messages: at most one of reasoning, and then the final one or a call."""
    text = _format(lark, conversation.format) if conversation.format else lark.free_text()
    if spec.start == "answer":  # A message is being continued.
        return text
    message = f"{lark.through(harmony.END)} {lark.marker(harmony.ASSISTANT)}"
    commentary, answers = f"{harmony.CHANNEL}commentary", []
    required = conversation.tool_choice.mode == "required"
    if not required:
        final = lark.marker(f"{harmony.CHANNEL}final")
        answers.append(f"{final} {harmony.opening_of_body(lark)} {text}")
    if tools := list(spec.tools.values()):
        opener = lark.marker(f"{commentary} {harmony.RECIPIENT}")
        preamble = f"({lark.marker(commentary + harmony.MESSAGE)} {message})?"
        lead = "" if required or conversation.format else preamble
        answers.append(f"{lead} {opener} {tool_parser.rule(lark, tools, spec.parallel)}")
    if spec.start == "reasoning":
        return f"{message} {lark.rule(*answers)}"
    return f"({lark.marker(harmony.ANALYSIS.opener)} {message})? {lark.rule(*answers)}"


def _reasoning(lark: Lark, spec: ReplySpec) -> str:
    if not spec.thinking or spec.start == "answer":
        return ""
    rest = f"{lark.through(spec.thinking.closer)} {_GAP}"
    opener = lark.marker(spec.thinking.opener)
    return rest if spec.start == "reasoning" else f"({_GAP} {opener} {rest})?"


def _format(lark: Lark, format_: Format) -> str:
    if isinstance(format_, JsonSchema):
        schema = {"type": "object"} if format_.schema is None else format_.schema
        demand: Demand = "all" if format_.strict else "valid"
        lark.cite({"json_schema": schema}, "the response's schema", format_.path, demand)
        return lark.json(schema)
    if isinstance(format_, Regex):
        lark.cite(inner := {"regex": format_.pattern}, "the regex", format_.path)
    else:
        lark.cite(inner := {"source": format_.source}, "the grammar", format_.path)
    return lark.inner(inner)
