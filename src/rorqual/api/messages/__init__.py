"""Anthropic's Messages format."""

from rorqual.api.messages.answer import MessagesExchange, count_tokens
from rorqual.api.messages.request import MessagesHistory

__all__ = ["MessagesExchange", "MessagesHistory", "count_tokens"]
