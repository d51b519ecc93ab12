"""What is kept of a request to compare later ones with: its tokens, and hashes of its parts."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rorqual.prompt.conversation import Message
from rorqual.prompt.stable.digests import chain, definition, meaning, sorted_json
from rorqual.prompt.turn import Turn


@dataclass(frozen=True, slots=True, eq=False)
class Sketch:
    ids: "array[int]"
    link: bytes  # Names the whole conversation.
    meanings: "array[int]"  # One hash for each message, and so are the next two.
    contents: "array[int]"
    reasonings: "array[int]"  # 0 where there is none.
    tools: Sequence[int]
    settings: int
    answered: bool = False  # The last message and tokens are the model's reply.

    @classmethod
    def of(cls, turn: Turn) -> "Sketch":
        chat = turn.conversation
        settings = [chat.variables, chat.wants_thinking, chat.effort, repr(chat.format)]
        return cls(
            turn.ids,
            turn.links[-1],
            array("q", map(hash, turn.meanings)),
            array("q", [hash(message.content.strip()) for message in chat.messages]),
            array("q", [_reasoning(message) for message in chat.messages]),
            [hash(repr(definition(tool))) for tool in chat.tools if not tool.deferred],
            hash(sorted_json(settings)),
        )

    def with_reply(self, message: Message, ids: Sequence[int]) -> "Sketch":
        return replace(
            self,
            ids=self.ids + array("I", ids),
            link=chain(self.link, [meaning(message)])[-1],
            meanings=self.meanings + array("q", [hash(meaning(message))]),
            contents=self.contents + array("q", [hash(message.content.strip())]),
            reasonings=self.reasonings + array("q", [_reasoning(message)]),
            answered=True,
        )

    @property
    def size(self) -> int:
        return 1000 + 4 * len(self.ids) + 24 * len(self.meanings) + 40 * len(self.tools)


def _reasoning(message: Message) -> int:
    return hash(message.reasoning.strip()) if message.reasoning else 0
