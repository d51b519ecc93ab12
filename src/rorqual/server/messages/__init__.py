"""Anthropic's Messages format."""

from rorqual.server.messages.request import MessagesHistory
from rorqual.server.messages.response import MessagesAdapter, count_tokens

__all__ = ["MessagesAdapter", "MessagesHistory", "count_tokens"]
