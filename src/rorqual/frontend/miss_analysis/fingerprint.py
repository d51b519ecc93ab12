"""A fingerprint is what later prompts are compared with: tokens, and hashes of the parts."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rorqual.frontend.chat_prompt import ChatPrompt
from rorqual.frontend.prefix_rules.digests import Digests, definition

FIRST_IMAGE_ID = 1 << 31  # Beyond any vocabulary.


@dataclass(frozen=True, slots=True, eq=False)
class PromptFingerprint:
    ids: "array[int]"  # An image's rows have an id of their own, since the cache tells them apart.
    messages: Digests
    tools: Sequence[int]
    settings: int
    answered: bool = False  # The last message and tokens are the model's reply.

    @classmethod
    def of(cls, prompt: ChatPrompt) -> "PromptFingerprint":
        ids = prompt.encoded.ids[:] if prompt.images else prompt.encoded.ids
        for image in prompt.images:
            np.asarray(ids)[image.positions] = FIRST_IMAGE_ID | int.from_bytes(image.digest[:4])
        tools = [hash(repr(definition(tool))) for tool in prompt.shown_tools]
        return cls(ids, prompt.digests, tools, hash(prompt.options))

    def with_reply(self, messages: Digests, ids: Sequence[int]) -> "PromptFingerprint":
        return replace(self, ids=self.ids + array("I", ids), messages=messages, answered=True)

    @property
    def size(self) -> int:
        return 1000 + 4 * len(self.ids) + 100 * len(self.messages) + 40 * len(self.tools)
