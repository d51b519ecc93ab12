"""Limits on the JSON in a conversation, which is sorted and written out while the GIL is held."""

from contextlib import suppress

from rorqual.errors import RequestError
from rorqual.prompt.conversation import Conversation, JsonSchema
from rorqual.prompt.dialects.json_text import parse_json

MAX_VALUES = 2**17
MAX_CHARACTERS = 2**24


def check_size(conversation: Conversation) -> None:
    """Refuse a conversation whose tools, variables or calls are far beyond any real one's."""
    shown = _Budget("tools, schemas and template variables")
    shown.spend(conversation.variables, "chat_template_kwargs")
    if isinstance(format_ := conversation.format, JsonSchema):
        shown.spend(format_.schema, format_.path)
    # A few bytes load a tool by its name, and each load shows all of it again.
    loads = [tool for message in conversation.messages for tool in message.loads]
    for tool in (*conversation.tools, *loads):
        shown.spend([tool.description, tool.parameters], tool.path)
    for message in conversation.messages:
        for call in message.tool_calls:
            if len(call.arguments) > MAX_VALUES and not call.custom:
                with suppress(ValueError):  # They are then shown as text.
                    _Budget("a call's arguments").spend(parse_json(call.arguments), message.path)


class _Budget:
    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._values = self._characters = 0

    def spend(self, value: object, path: str) -> None:
        unseen = [value]
        while unseen:
            if isinstance(value := unseen.pop(), str):
                self._characters += len(value)
            elif isinstance(value, dict | list):
                self._values += len(value)
                if self._values > MAX_VALUES:
                    raise self._excess(path, f"{MAX_VALUES} JSON values")
                unseen += value
                unseen += value.values() if isinstance(value, dict) else ()
        if self._characters > MAX_CHARACTERS:
            raise self._excess(path, f"{MAX_CHARACTERS} characters")

    def _excess(self, path: str, limit: str) -> RequestError:
        return RequestError(f"{path}: {self._subject} may hold {limit} at most", path)
