"""Corrects what clients get wrong in a conversation, or says why it cannot be served."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rorqual.core.errors import RequestError
from rorqual.frontend.conversation import Conversation, JsonSchema, Message, Tool
from rorqual.frontend.tool_parsers.json_text import parse_json
from rorqual.prompt.parts import ToolCall

MAX_VALUES = 2**17
MAX_CHARACTERS = 2**24

_MAX_DEPTH = 128  # Templates go down into arguments by recursion.
_NAME = re.compile(r"[\w.:/-]{1,256}")
_NO_RESULT = Message("tool", "(no result)")


def normalise(conversation: Conversation, left_out: Sequence[Message] = ()) -> Conversation:
    """Check a conversation, merge split turns, and sort results into the order of their calls.

    The turns that are `left_out` were normalised before, and only count towards its size.
    """
    _check_tools(conversation.tools)
    _check_size(conversation, left_out)
    if not conversation.messages:
        raise RequestError("the conversation has no messages", "messages")
    if conversation.continue_final:
        _check_continuation(conversation)
    messages: list[Message] = []
    turn = 0  # Where the assistant's last turn is.
    last = conversation.messages[-1]
    for message in map(_merged, _turns(conversation.messages)):
        if message is last and message.role != "tool":  # Its sender can still take it back.
            _check_names(message.loads)
        elif message.loads:
            message = replace(message, loads=list(_servable(message.loads)))
        if message.role == "assistant":
            _sort_results(messages, turn)
            turn = len(messages)
        messages.append(message)
    _sort_results(messages, turn)
    return replace(conversation, messages=messages)


def offered_tools(conversation: Conversation) -> list[Tool]:
    """List all the tools that the model has been shown."""
    tools = {tool.full_name: tool for tool in conversation.tools if not tool.deferred}
    for message in conversation.messages:
        if message.loads:
            tools |= {tool.full_name: tool for tool in message.loads}
    return list(tools.values())


def callable_tools(conversation: Conversation, offered: Sequence[Tool]) -> dict[str, Tool]:
    choice = conversation.tool_choice
    tools = {tool.full_name: tool for tool in offered}
    if choice.among is not None:
        declared = {tool.full_name: tool for tool in conversation.tools} | tools
        if unknown := [name for name in choice.among if name not in declared]:
            complaint = f"tool_choice names {unknown[0][:60]!r}, which is not among the tools"
            raise RequestError(complaint, "tool_choice")
        tools = {name: declared[name] for name in choice.among}
    if choice.mode == "required" and not tools:
        raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
    return {} if choice.mode == "none" else tools


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Give a call's arguments as the object that templates expect, with its keys as written."""
    if call.custom:
        return {"input": call.arguments}
    try:
        given = parse_json(call.arguments.strip() or "{}")
    except ValueError:
        given = None
    return (
        given if isinstance(given, dict) and _is_shallow(given) else {"arguments": call.arguments}
    )


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for values in inner for v in values if isinstance(v, dict | list)]):
            return True
    return False


def _servable(loads: Sequence[Tool]) -> Iterator[Tool]:
    """Give a history's tools in a form that nothing refuses."""
    for tool in loads:
        if tool.name and _NAME.fullmatch(tool.full_name):
            yield replace(tool, lenient=True) if tool.strict else tool


def _check_names(tools: Sequence[Tool]) -> None:
    for tool in tools:
        if not tool.name:
            raise RequestError(f"{tool.path}.name is required", f"{tool.path}.name")
        if not _NAME.fullmatch(tool.full_name):
            raise RequestError(
                f"{tool.path}: a tool's name takes 1 to 256 letters, digits and any of _-.:/, "
                f"not {tool.full_name[:60]!r}",
                tool.path,
            )


def _check_tools(tools: Sequence[Tool]) -> None:
    _check_names(tools)
    seen = set()
    for tool in tools:
        if tool.full_name in seen:
            raise RequestError(f"{tool.path}: two tools are named {tool.full_name!r}", tool.path)
        seen.add(tool.full_name)


def _check_continuation(conversation: Conversation) -> None:
    last = conversation.messages[-1]
    path = last.path or f"messages[{len(conversation.messages) - 1}]"
    if last.role != "assistant" or last.tool_calls:
        raise RequestError(f"{path}: only an assistant's text can be continued", path)
    if last.content and conversation.format:
        raise RequestError(f"{path}: a format cannot be enforced on a message already begun", path)


def _turns(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Group messages into turns, since some clients send reasoning, text and calls apart."""
    turn = [messages[0]]
    has_text = bool(messages[0].content)
    for message in messages[1:]:
        if turn[0].role == message.role == "assistant" and (message.tool_calls or not has_text):
            turn.append(message)
            has_text |= bool(message.content)
        else:
            yield turn
            turn, has_text = [message], bool(message.content)
    yield turn


def _merged(turn: list[Message]) -> Message:
    if len(turn) == 1:
        return turn[0]
    return replace(
        turn[0],
        content="".join(each.content for each in turn),
        reasoning=next((each.reasoning for each in turn if each.reasoning), turn[-1].reasoning),
        tool_calls=[call for each in turn for call in each.tool_calls],
    )


def _sort_results(messages: list[Message], turn: int) -> None:
    """Put a turn's results in the order of its calls, since many templates show no ids."""
    if len(messages) > turn + 1 and len(calls := messages[turn].tool_calls) > 1:
        later = messages[turn + 1 :]
        results = [message for message in later if message.role == "tool"]
        others = [message for message in later if message.role != "tool"]
        messages[turn + 1 :] = [*_in_order(calls, results), *others]


def _in_order(calls: Sequence[ToolCall], results: Sequence[Message]) -> Iterator[Message]:
    """Order results by their calls. Those without a known id go to the calls that are left."""
    unanswered: dict[str | None, list[int]] = {}
    for place, call in reversed(list(enumerate(calls))):
        unanswered.setdefault(call.id, []).append(place)
    placed: dict[int, Message] = {}
    strays = []
    for result in results:
        if places := unanswered.get(result.tool_call_id):
            placed[places.pop()] = result
        else:
            strays.append(result)
    rest = iter(strays)
    for place in range(max(placed, default=-1) + 1):
        yield placed.get(place) or next(rest, _NO_RESULT)
    yield from rest


def _check_size(conversation: Conversation, left_out: Sequence[Message]) -> None:
    """Refuse a conversation whose tools, variables or calls are far beyond any real one's."""
    shown = _Budget("tools, schemas and template variables")
    shown.spend(conversation.variables, "chat_template_kwargs")
    if isinstance(format_ := conversation.format, JsonSchema):
        shown.spend(format_.schema, format_.path)
    # A few bytes load a tool by its name, and each load shows all of it again.
    loads = [tool for message in (*left_out, *conversation.messages) for tool in message.loads]
    for tool in (*conversation.tools, *loads):
        shown.spend([tool.description, tool.parameters], tool.path)
    for message in conversation.messages:
        for call in message.tool_calls:
            if len(call.arguments) > MAX_VALUES and not call.custom:
                with suppress(ValueError):  # They are then shown as text.
                    _Budget("a call's arguments").spend(parse_json(call.arguments), message.path)


class _Budget:
    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._values = self._characters = 0

    def spend(self, value: object, path: str) -> None:
        unseen = [value]
        while unseen:
            if isinstance(value := unseen.pop(), str):
                self._characters += len(value)
            elif isinstance(value, dict | list):
                self._values += len(value)
                if self._values > MAX_VALUES:
                    raise self._excess(path, f"{MAX_VALUES} JSON values")
                unseen += value
                unseen += value.values() if isinstance(value, dict) else ()
        if self._characters > MAX_CHARACTERS:
            raise self._excess(path, f"{MAX_CHARACTERS} characters")

    def _excess(self, path: str, limit: str) -> RequestError:
        return RequestError(f"{path}: {self._subject} may hold {limit} at most", path)
