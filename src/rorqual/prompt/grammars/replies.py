"""The grammar of a whole reply: free reasoning, and then an answer or calls."""

import json
from collections.abc import Sequence

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from rorqual.errors import RequestError
from rorqual.prompt.conversation import Conversation, Format, JsonSchema, Regex, Tool
from rorqual.prompt.dialects import harmony
from rorqual.prompt.dialects.dialect import Dialect
from rorqual.prompt.grammars.lark import Lark
from rorqual.prompt.grammars.schemas import check_schema, check_tool, last_line
from rorqual.prompt.markup import NO_MARKUP
from rorqual.prompt.parser import Expectation

_GAP = r"/\n{1,2}/?"  # What models put after their reasoning, and before their calls.


def is_constrained(conversation: Conversation, offered: Sequence[Tool]) -> bool:
    choice = conversation.tool_choice
    limited = choice.mode != "auto" or choice.among is not None
    return bool(conversation.format or (offered and limited) or any(t.strict for t in offered))


def reply_grammar(conversation: Conversation, expected: Expectation, dialect: Dialect) -> str:
    """Raises `RequestError` for a schema, pattern or grammar that cannot be enforced."""
    lark, tools = Lark(expected.markup), list(expected.tools.values())
    for tool in tools:
        if tool.strict:
            check_tool(tool)
    if expected.thinking is harmony.ANALYSIS:
        return lark.grammar(_messages(lark, conversation, expected, dialect))

    answers = []
    required = conversation.tool_choice.mode == "required"
    not_first = "{" if dialect.bare else ""  # Such text would be read as a call.
    if not tools:  # A model that is stopped only at an opener's end has already begun its call.
        not_first = "<[{"
    if conversation.format and not required:
        answers.append(_format(lark, conversation.format))
    elif not required:
        answers.append(lark.free_text(dialect.openers, not_first))
    if tools:
        calls = dialect.rule(lark, tools, expected.parallel)
        for opener in dialect.openers:
            if required or conversation.format:
                lead = f"{_GAP} {lark.marker(opener)}"
            else:
                lead = lark.through(opener, dialect.openers, not_first)
            answers.append(f"{lead} {calls}")
        if dialect.bare:
            answers.append(calls)
    return lark.grammar(f"{_reasoning(lark, expected)} {lark.rule(*answers)}")


def text_grammar(format_: Format) -> str:
    """For the continuation of a raw prompt."""
    lark = Lark(NO_MARKUP)
    return lark.grammar(_format(lark, format_))


def _messages(
    lark: Lark, conversation: Conversation, expected: Expectation, dialect: Dialect
) -> str:
    """Harmony's: at most one of reasoning, and then the final one or a call."""
    text = _format(lark, conversation.format) if conversation.format else lark.free_text()
    if expected.start == "answer":  # A message is being continued.
        return text
    message = f"{lark.through(harmony.END)} {lark.marker(harmony.ASSISTANT)}"
    commentary, answers = f"{harmony.CHANNEL}commentary", []
    required = conversation.tool_choice.mode == "required"
    if not required:
        final = lark.marker(f"{harmony.CHANNEL}final")
        answers.append(f"{final} {harmony.opening_of_body(lark)} {text}")
    if tools := list(expected.tools.values()):
        opener = lark.marker(f"{commentary} {harmony.RECIPIENT}")
        preamble = f"({lark.marker(commentary + harmony.MESSAGE)} {message})?"
        lead = "" if required or conversation.format else preamble
        answers.append(f"{lead} {opener} {dialect.rule(lark, tools, expected.parallel)}")
    if expected.start == "reasoning":
        return f"{message} {lark.rule(*answers)}"
    return f"({lark.marker(harmony.ANALYSIS.opener)} {message})? {lark.rule(*answers)}"


def _reasoning(lark: Lark, expected: Expectation) -> str:
    if not expected.thinking or expected.start == "answer":
        return ""
    rest = f"{lark.through(expected.thinking.closer)} {_GAP}"
    opener = lark.marker(expected.thinking.opener)
    return rest if expected.start == "reasoning" else f"({opener} {rest})?"


def _format(lark: Lark, format_: Format) -> str:
    if isinstance(format_, JsonSchema):
        schema = {"type": "object"} if format_.schema is None else format_.schema
        check_schema(schema, "the response's schema", format_.path)
        return lark.json(schema)
    kind = "regex" if isinstance(format_, Regex) else "grammar"
    try:
        if isinstance(format_, Regex):
            [inner] = json.loads(LLMatcher.grammar_from_regex(format_.pattern))["grammars"]
        else:
            inner = {"lark_grammar": any_to_lark(format_.source)}
    except Exception as error:  # The converter from GBNF raises nothing more specific.
        complaint = str(error) or type(error).__name__
    else:
        complaint = LLMatcher.validate_grammar(json.dumps({"grammars": [inner]}))
    if complaint:
        raise RequestError(f"the {kind} cannot be enforced: {last_line(complaint)}", format_.path)
    return lark.inner(inner)
