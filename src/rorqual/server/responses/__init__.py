"""OpenAI's Responses format."""

from rorqual.server.responses.request import ResponsesHistory
from rorqual.server.responses.response import ResponsesAdapter, input_tokens

__all__ = ["ResponsesAdapter", "ResponsesHistory", "input_tokens"]
