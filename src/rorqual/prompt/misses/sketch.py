"""What is kept of a request to compare later ones with: its tokens, and hashes of its parts."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rorqual.prompt.stable.digests import Digests, definition, sorted_json
from rorqual.prompt.turn import Turn


@dataclass(frozen=True, slots=True, eq=False)
class Sketch:
    ids: "array[int]"
    messages: Digests
    tools: Sequence[int]
    settings: int
    answered: bool = False  # The last message and tokens are the model's reply.

    @classmethod
    def of(cls, turn: Turn) -> "Sketch":
        chat = turn.conversation
        settings = [chat.variables, chat.wants_thinking, chat.effort, repr(chat.format)]
        tools = [hash(repr(definition(tool))) for tool in turn.shown_tools]
        return cls(turn.ids, turn.digests, tools, hash(sorted_json(settings)))

    def with_reply(self, messages: Digests, ids: Sequence[int]) -> "Sketch":
        return replace(self, ids=self.ids + array("I", ids), messages=messages, answered=True)

    @property
    def size(self) -> int:
        return 1000 + 4 * len(self.ids) + 100 * len(self.messages) + 40 * len(self.tools)
