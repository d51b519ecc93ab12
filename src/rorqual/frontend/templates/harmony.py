"""Fits a conversation to gpt-oss's template, and finds the turns in what that writes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from rorqual.frontend.templates.control import Segment
from rorqual.frontend.tool_parsers.harmony import ASSISTANT, CHANNEL, END
from rorqual.frontend.tool_parsers.json_text import dump_json

Json = dict[str, Any]


def adapt(variables: Json) -> Json:
    adapted = variables | {"messages": list(_messages(variables["messages"]))}
    if variables.get("tools"):
        # A caller's own variable may have any shape, and is then the template's to refuse.
        with suppress(AttributeError, LookupError, TypeError):
            adapted["tools"] = [_tool(tool["function"]) for tool in variables["tools"]]
    # The model knows three efforts, and cannot go without reasoning.
    if variables.get("reasoning_effort") == "max":
        adapted["reasoning_effort"] = "high"
    elif variables.get("enable_thinking") is False:
        adapted.setdefault("reasoning_effort", "low")
    return adapted


def split_turns(segments: Sequence[Segment]) -> list[Segment]:
    """Begin a segment at each `<|end|>`, unless the assistant's turn goes on after it."""
    split: list[Segment] = []
    for control, text in segments:
        first, *messages = text.split(END)
        split.append((control, first))
        for message in messages:
            control, earlier = split[-1]
            goes_on = earlier.startswith(ASSISTANT) and f"{CHANNEL}final" not in earlier
            if goes_on and message.startswith(ASSISTANT):
                split[-1] = (control, earlier + END + message)
            else:
                split.append((END, message))
    return split


def _messages(messages: Sequence[Json]) -> Iterator[Json]:
    """Put each call in a message of its own, before its result, as the template requires."""
    waiting: list[Json] = []
    for message in messages:
        if message["role"] != "tool":
            yield from waiting
            waiting = []
        if message["role"] == "assistant":
            first, *waiting = _assistant(message)
            yield first
        else:
            yield message
            if waiting:
                yield waiting.pop(0)
    yield from waiting


def _assistant(message: Json) -> list[Json]:
    calls, text = message.get("tool_calls"), message["content"]
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls or ()]
    turns = turns or [{"role": "assistant"}]
    thinking = message.get("reasoning_content")
    turns[0] |= {"content": text} | ({"thinking": thinking} if thinking else {})
    return turns


def _tool(function: Json) -> Json:
    """Give a tool the description and the string defaults that the template fails without."""
    parameters = function["parameters"]
    if isinstance(properties := parameters.get("properties"), dict):
        shown = {name: _with_default_as_text(each) for name, each in properties.items()}
        parameters = parameters | {"properties": shown}
    filled = {"description": "", **function, "parameters": parameters}
    return {"type": "function", "function": filled}


def _with_default_as_text(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": dump_json(schema["default"])}
    return schema
