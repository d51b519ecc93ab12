"""Removes from a conversation what changes from request to request without meaning anything."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from rorqual.core.options import PrefixRule
from rorqual.frontend.conversation import SYSTEM_ROLES, Conversation, Message, Tool
from rorqual.frontend.prefix_rules.digests import digest, sorted_json
from rorqual.frontend.prefix_rules.metadata import ScopedMetadata

_BILLING = "x-anthropic-billing-header:"
# Some proxies join blocks with nothing between them, so the line may end at its last field.
_BILLING_LINE = re.compile(
    rf"^{_BILLING}(?:(?: *[\w.-]+=[^;\n]*;)++(?! *[\w.-]+=) *|[^\n]*)[\r\n]*", re.MULTILINE
)


def canonicalise(conversation: Conversation, rules: Collection[PrefixRule]) -> Conversation:
    messages, tools = conversation.messages, conversation.tools
    if "billing" in rules:
        messages = without_billing(messages) or messages
    if "system-in-place" not in rules:
        messages = _with_system_on_top(messages)
    if "tool-order" in rules:
        tools = sorted(tools, key=lambda tool: tool.full_name)
    return replace(conversation, messages=messages, tools=tools)


def as_first_spelled(tools: list[Tool], metadata: ScopedMetadata) -> list[Tool]:
    """Give the same schemas, with their keys in the order that this scope first sent them.

    Sorting would be as stable, but a model reads meaning into the order that an author chose.
    """
    if not tools:
        return tools
    schemas = [tool.schema for tool in tools]
    name = b"schemas:" + digest(b"", sorted_json(schemas))
    spelled = json.dumps(schemas).encode()
    if (first := metadata.get(name)) is None:
        metadata.put(name, spelled)
    if first in (None, spelled):
        return tools
    return [replace(t, parameters=each) for t, each in zip(tools, json.loads(first), strict=True)]


def without_billing(messages: Sequence[Message]) -> list[Message]:
    kept = list(messages)
    for place in reversed(_system_places(messages)):
        if _BILLING in (message := messages[place]).content:
            content = _BILLING_LINE.sub("", message.content)
            is_left = content or message.loads
            kept[place : place + 1] = [replace(message, content=content)] if is_left else []
    return kept


def _system_places(messages: Sequence[Message]) -> list[int]:
    return [place for place, message in enumerate(messages) if message.role in SYSTEM_ROLES]


def _with_system_on_top(messages: Sequence[Message]) -> Sequence[Message]:
    system = [messages[place] for place in _system_places(messages)]
    if not system:
        return messages
    content = "\n".join(message.content for message in system)
    top = replace(system[0], content=content, loads=[t for each in system for t in each.loads])
    return [top, *[message for message in messages if message.role not in SYSTEM_ROLES]]
