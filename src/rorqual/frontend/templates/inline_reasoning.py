"""Finds the reasoning that clients keep in the text of an assistant's message."""

import html
import re
from dataclasses import replace

from rorqual.frontend.conversation import IMAGE, Conversation, Message
from rorqual.frontend.markup import THINK, THINKING, Thinking

# Open WebUI's block, in which each line of the reasoning is quoted.
_DETAILS = re.compile(
    r"""<details\s[^<>]{0,200}?type=["']reasoning["'][^<>]{0,200}>\s*+"""
    r"(?:<summary>[^<]*</summary>)?"
)
_DETAILS_END = "</details>"
_QUOTE = re.compile(r"^> ?", re.MULTILINE)


def with_reasoning_apart(conversation: Conversation, thinking: Thinking | None) -> Conversation:
    """Move reasoning from each text to its own field, from which the template will write it."""
    if not (thinking and conversation.messages):  # To such a model, the tags mean nothing.
        return conversation
    closers = {THINK.closer, *([thinking.closer] if thinking in THINKING else [])}
    messages = [
        _apart(each, closers) if each.role == "assistant" else each
        for each in conversation.messages
    ]
    given, last = conversation.messages[-1], messages[-1]
    if conversation.continue_final and last is not given and not (last.content or last.tool_calls):
        is_closed = any(tags.closer in given.content for tags in THINKING)
        if not last.reasoning and len(messages) > 1:  # Bare tags only switch reasoning on or off.
            return replace(
                conversation, messages=messages[:-1], continue_final=False, thinking=not is_closed
            )
        if is_closed:  # Without any text, it is the reasoning that would be continued.
            messages[-1] = replace(last, content="\n")
    return replace(conversation, messages=messages)


def _apart(message: Message, closers: set[str]) -> Message:
    # A client that has a field for reasoning does not leave half a pair of tags in the text.
    found = _leading_block(message.content.lstrip())
    if not (found or message.reasoning):
        found = _before_closer(message.content, closers)
    if not found or IMAGE in found[0]:
        return message
    reasoning, text = found[0].strip("\n"), found[1].lstrip("\n")
    if message.reasoning and reasoning.split() not in ([], message.reasoning.split()):
        return message  # The block is then part of the answer.
    reasoning = reasoning if reasoning.strip() else ""
    return replace(message, content=text, reasoning=message.reasoning or reasoning or None)


def _leading_block(text: str) -> tuple[str, str] | None:
    """Split off a block that begins the text. One that was cut short has no end."""
    for tags in THINKING:
        if text.startswith(tags.opener):
            reasoning, _, rest = text[len(tags.opener) :].partition(tags.closer)
            return reasoning, rest
    if not (opening := _DETAILS.match(text)):
        return None
    body = text[opening.end() :]
    end = f"\n{_DETAILS_END}" if f"\n{_DETAILS_END}" in body else _DETAILS_END
    quoted, _, rest = body.partition(end)
    is_escaped = quoted.lstrip().startswith("&gt;")
    return _QUOTE.sub("", html.unescape(quoted) if is_escaped else quoted), rest


def _before_closer(text: str, closers: set[str]) -> tuple[str, str] | None:
    """Split at a closer whose opener was in the prompt, unless the text only speaks of it."""
    for closer in sorted(closers):
        reasoning, found, rest = text.partition(closer)
        if not found or any(tags.opener in reasoning for tags in THINKING):
            continue
        in_a_sentence = reasoning.endswith((" ", "`", '"', "'", "(")) and rest[:1] != "\n"
        if not (in_a_sentence or reasoning.count("```") % 2):
            return reasoning, rest
    return None
