"""Reads one entry of a corpus as a conversation, with the reply that a log keeps beside it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rorqual.core.errors import RequestError
from rorqual.core.options import PREFIX_RULES
from rorqual.frontend.conversation import Conversation
from rorqual.frontend.prefix_rules.canonicalise import canonicalise
from rorqual.frontend.templates.normalise import normalise
from rorqual.tools.request_log import read_request

_QUESTIONS, _ANSWERS = ("question", "prompt"), ("answer", "completion", "response")
_EVENTS = re.compile(r"^data: ?\{", re.MULTILINE)


def read_exchange(value: object) -> Conversation:
    """Read an entry as the server would read its request."""
    if isinstance(value, dict):
        value = _with_response(_as_chat(value))
    conversation = read_request(value).conversation
    if images := [each for message in conversation.messages for each in message.attachments]:
        raise RequestError(f"{images[0].path} is not text, and only text can be mined")
    return canonicalise(normalise(conversation), PREFIX_RULES)


def _as_chat(entry: dict[str, Any]) -> dict[str, Any]:
    asked, answered = (
        next(filter(entry.__contains__, each), "") for each in (_QUESTIONS, _ANSWERS)
    )
    if not (asked and answered) or any(map(entry.get, ("messages", "body", "request"))):
        return entry
    turns = ("user", asked), ("assistant", answered)
    return {"messages": [{"role": role, "content": _text(entry, name)} for role, name in turns]}


def _text(entry: dict[str, Any], name: str) -> str | None:
    if isinstance(value := entry[name], list | dict):
        raise RequestError(f"{name} must be text or a number")
    return value if value is None or isinstance(value, str) else json.dumps(value)


def _with_response(entry: dict[str, Any]) -> dict[str, Any]:
    if not (replies := _replies(entry.get("response"))):
        return entry
    body = _object(entry.get("body") or entry.get("request") or entry)
    asked = body.get(field := "input" if body.get("messages") is None else "messages")
    asked = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
    return entry | {"body": {**body, field: asked + replies}} if isinstance(asked, list) else entry


def _replies(response: object) -> list[object]:
    """Give the messages of a logged response. A string of no API's shape is the reply's text."""
    outer, is_text = _object(response), isinstance(response, str)
    match body := _object(outer.get("body")) or outer:
        case {"choices": [{"message": dict(message)}, *_]}:
            return [message]
        case {"role": "assistant"} if "content" in body or "tool_calls" in body:
            calls = {"tool_calls": body["tool_calls"]} if body.get("tool_calls") else {}
            return [{"role": "assistant", "content": body.get("content")} | calls]
        case {"output": [{"type": "message" | "reasoning" | "function_call"}, *_] as items}:
            return list(items)
        case {"error": {"message": str()}}:
            return []
        case {"output": list(items)} if not is_text or body.get("object") == "response":
            return items
    is_error = not is_text and (body.get("error") or outer.get("status_code", 200) != 200)
    if is_error or not response:
        return []
    if not isinstance(response, str):
        raise RequestError("its response is no text, and not that of an API, so it has no reply")
    if response.lstrip().startswith(("data:", "event:", ":")) and _EVENTS.search(response):
        raise RequestError("its response is a stream of events; log the reply that they make up")
    return [{"role": "assistant", "content": response}]


def _object(value: object) -> Mapping[str, Any]:
    """Give a JSON object, which a log may hold as a string. Anything else gives an empty one."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, dict) else {}
