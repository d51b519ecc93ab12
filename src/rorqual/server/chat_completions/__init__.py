"""OpenAI's Chat Completions format."""

from rorqual.server.chat_completions.request import ChatHistory
from rorqual.server.chat_completions.response import ChatAdapter

__all__ = ["ChatAdapter", "ChatHistory"]
