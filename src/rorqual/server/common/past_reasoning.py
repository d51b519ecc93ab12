"""Reads the reasoning that clients send back, from whichever field or part they keep it in."""

from base64 import b64decode, b64encode
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

# The types of a content's parts that hold reasoning. A redacted one has none that we can read.
REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")

_KEYS = ("thinking", "reasoning", "text", "content", "summary")
_MOST_NESTED = 5
_OURS = "rorqual:"


class PastReasoning(msgspec.Struct, kw_only=True, omit_defaults=True):
    """These are the fields in which a message may have its reasoning."""

    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_text: Any = None
    thinking: Any = None
    reasoning_details: Any = None
    thinking_blocks: Any = None

    def past_reasoning(self) -> str | None:
        """Give the first that has any, since clients repeat the same text in several."""
        return (
            first_text(self.reasoning_content, self.reasoning, self.reasoning_text, self.thinking)
            or first_text(_without_summaries(self.reasoning_details), self.thinking_blocks)
            or None
        )


def first_text(*values: object) -> str:
    for value in values:
        if value and (text := _text(value, _MOST_NESTED)):
            return text
    return ""


def joined(thoughts: Iterable[str | None]) -> str | None:
    return "\n".join(filter(None, thoughts)) or None


def as_encrypted_content(reasoning: str) -> str:
    """Encode reasoning for the field that stateless clients keep. It is not secret from them."""
    return _OURS + b64encode(reasoning.encode()).decode()


def from_encrypted_content(content: str | None) -> str:
    """Decode what we have encoded. Other servers' gives nothing."""
    if content and content.startswith(_OURS):
        with suppress(ValueError):
            return b64decode(content.removeprefix(_OURS)).decode()
    return ""


def _text(value: object, depth: int) -> str:
    """Find the text in a string, a part, or a list of either, which are pieces of a stream."""
    if isinstance(value, str):
        return value
    if depth and isinstance(value, list | tuple):
        return "".join(_text(each, depth - 1) for each in value)
    if depth and isinstance(value, dict):
        return next(filter(None, (_text(value.get(key), depth - 1) for key in _KEYS)), "")
    return ""


def _without_summaries(details: object) -> object:
    """Leave out OpenRouter's summaries, if it has the reasoning itself too."""
    if not isinstance(details, list):
        return details
    return [each for each in details if isinstance(each, dict) and each.get("text")] or details
