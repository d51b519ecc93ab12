"""OpenAI's Chat Completions format."""

from rorqual.api.chat_completions.answer import ChatCompletion
from rorqual.api.chat_completions.request import History

__all__ = ["ChatCompletion", "History"]
