"""OpenAI's Responses format."""

from rorqual.api.responses.answer import ResponsesExchange, input_tokens
from rorqual.api.responses.request import ResponsesHistory

__all__ = ["ResponsesExchange", "ResponsesHistory", "input_tokens"]
