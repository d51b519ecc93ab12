"""Names the chat APIs' routes, and reads a logged request to any of them."""

import msgspec

from rorqual.core.metadata import MemoryMetadata
from rorqual.core.request import Scope
from rorqual.frontend.conversation import Conversation
from rorqual.server.chat_completions.request import ChatHistory
from rorqual.server.common.encoding import Json
from rorqual.server.messages.request import MessagesHistory
from rorqual.server.parsing import parse
from rorqual.server.responses.request import ResponsesHistory
from rorqual.server.responses.store import ResponseStore

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"

_ANTHROPIC_FIELDS = {"system", "stop_sequences", "output_config"}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "document", "image")


class _Message(msgspec.Struct):
    content: str | list[Json] | None = None


class _Shape(msgspec.Struct):
    messages: list[_Message] | None = None
    tools: list[Json] | None = None


def read_conversation(body: bytes, path: str | None = None) -> Conversation:
    """Read a request's conversation without a server, and so without stored responses.

    The route's path tells the API, or else the body's own shape does.
    """
    route = next((r for r in (CHAT, MESSAGES, RESPONSES) if r[3:] in (path or "")), None)
    route = route or _guess_route(body)
    if route == RESPONSES:
        history = parse(body, ResponsesHistory)
        nothing = ResponseStore(MemoryMetadata(), Scope(), 0)
        return history.conversation(nothing, history.read_input(nothing))
    if route == MESSAGES:
        return parse(body, MessagesHistory).conversation()
    return parse(body, ChatHistory).conversation()


def _guess_route(body: bytes) -> str:
    fields, shape = parse(body, dict[str, msgspec.Raw]), parse(body, _Shape)
    if shape.messages is None:
        return RESPONSES if fields.keys() & {"input", "previous_response_id"} else CHAT
    blocks = [b for turn in shape.messages if isinstance(turn.content, list) for b in turn.content]
    is_anthropic = (
        fields.keys() & _ANTHROPIC_FIELDS
        or any("input_schema" in tool for tool in shape.tools or ())
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )
    return MESSAGES if is_anthropic else CHAT
