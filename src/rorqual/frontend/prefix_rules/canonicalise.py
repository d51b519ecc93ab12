"""Removes from a conversation what changes from request to request without meaning anything."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from rorqual.core.options import PrefixRule
from rorqual.frontend.conversation import Conversation, Message, Tool
from rorqual.frontend.prefix_rules.digests import digest, sorted_json
from rorqual.frontend.prefix_rules.metadata import ScopedMetadata
from rorqual.frontend.templates.variables import is_system

_BILLING = "x-anthropic-billing-header:"
# Some proxies join blocks with nothing between them, so the line may end at its last field.
_BILLING_LINE = re.compile(
    rf"^{_BILLING}(?:(?: *[\w.-]+=[^;\n]*;)++(?! *[\w.-]+=) *|[^\n]*)[\r\n]*", re.MULTILINE
)


def canonicalise(conversation: Conversation, rules: Collection[PrefixRule]) -> Conversation:
    messages, tools = conversation.messages, conversation.tools
    if "billing" in rules:
        messages = list(_without_billing(messages)) or messages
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


def _without_billing(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        if not (is_system(message) and _BILLING in message.content):
            yield message
        elif (content := _BILLING_LINE.sub("", message.content)) or message.loads:
            yield replace(message, content=content)


def _with_system_on_top(messages: Sequence[Message]) -> Sequence[Message]:
    system = [message for message in messages if is_system(message)]
    if not system:
        return messages
    content = "\n".join(message.content for message in system)
    top = replace(system[0], content=content, loads=[t for each in system for t in each.loads])
    return [top, *(message for message in messages if not is_system(message))]
