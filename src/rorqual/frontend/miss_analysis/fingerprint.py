"""What is kept of a request to compare later ones with: its tokens, and hashes of its parts."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rorqual.frontend.prefix_rules.digests import Digests, definition, sorted_json
from rorqual.frontend.turn import Turn

FIRST_IMAGE_ID = 1 << 31  # Beyond any vocabulary.


@dataclass(frozen=True, slots=True, eq=False)
class PromptFingerprint:
    ids: "array[int]"  # An image's rows have an id of their own, since the cache tells them apart.
    messages: Digests
    tools: Sequence[int]
    settings: int
    answered: bool = False  # The last message and tokens are the model's reply.

    @classmethod
    def of(cls, turn: Turn) -> "PromptFingerprint":
        chat = turn.conversation
        settings = [chat.variables, chat.wants_thinking, chat.effort, repr(chat.format)]
        tools = [hash(repr(definition(tool))) for tool in turn.shown_tools]
        return cls(_ids(turn), turn.digests, tools, hash(sorted_json(settings)))

    def with_reply(self, messages: Digests, ids: Sequence[int]) -> "PromptFingerprint":
        return replace(self, ids=self.ids + array("I", ids), messages=messages, answered=True)

    @property
    def size(self) -> int:
        return 1000 + 4 * len(self.ids) + 100 * len(self.messages) + 40 * len(self.tools)


def _ids(turn: Turn) -> "array[int]":
    ids = turn.ids[:] if turn.images else turn.ids
    for image in turn.images:
        np.asarray(ids)[image.positions] = FIRST_IMAGE_ID | int.from_bytes(image.digest[:4])
    return ids
