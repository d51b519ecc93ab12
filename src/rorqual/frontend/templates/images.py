"""Shows images to a chat template, and finds them again in its output and its tokens."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rorqual.core.errors import RequestError, StartupError
from rorqual.core.request import Image
from rorqual.frontend.conversation import IMAGE
from rorqual.frontend.templates.template import Clock, Template
from rorqual.frontend.templates.traits import Json, tool_turn, try_render
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.images.layout import ImageLayout

_TAG = re.compile(rf"{IMAGE}([0-9a-f]{{64}})")
_PART = {"type": "image"}


class ImageFormat:
    def __init__(self, layout: ImageLayout, template: Template, tokenizer: Tokenizer) -> None:
        self.layout, self._template = layout, template
        self._id = tokenizer.backend.token_to_id(layout.token)
        if self._id not in tokenizer.special_ids:  # Any text could then spell it.
            raise StartupError(f"the tokenizer lacks the special token {layout.token} for images")
        question = {"role": "user", "content": [_PART, {"type": "text", "text": "?"}]}
        self._takes_parts = layout.token in try_render(template, [question])
        # Some leave the images out of a tool's result, which must then bring their tokens itself.
        shown = try_render(template, [question, *tool_turn(question["content"])], tools=True)
        self._drops_from_results = shown.count(layout.token) == 1

    def render(
        self, variables: Json, clock: Clock, images: Mapping[str, Image]
    ) -> tuple[str, list[str]]:
        """Give the text with every image spelled out, and their digests in its order."""
        messages, shown = [], []
        for message in variables["messages"]:
            if IMAGE in message["content"]:
                pieces = _TAG.split(message["content"])
                shown += pieces[1::2]
                message = message | {"content": self._content(message["role"], pieces[::2])}
            messages.append(message)
        text = self._template.render(variables | {"messages": messages}, clock)
        # The caller's text is marked, and stays whole.
        first, *rest = text.split(self.layout.token)
        if len(rest) != len(shown):
            complaint = f"the chat template shows {len(rest)} of these {len(shown)} images"
            raise RequestError(complaint, "messages")
        spelled = (self.layout.spell(images[digest]) for digest in shown)
        return first + "".join(map(str.__add__, spelled, rest)), shown

    def place(self, images: Sequence[Image], ids: Sequence[int]) -> list[Image]:
        """Give each image the positions of its tokens in `ids`."""
        positions, placed = np.flatnonzero(np.asarray(ids) == self._id), []
        for image in images:
            rows = self.layout.spell(image).count(self.layout.token)
            placed.append(replace(image, positions=positions[:rows].tolist()))
            positions = positions[rows:]
        return placed

    def _content(self, role: str, texts: Sequence[str]) -> str | list[Json]:
        """Make a message's content, with an image between each text and the next."""
        if not self._takes_parts or (role == "tool" and self._drops_from_results):
            return self.layout.token.join(texts)
        parts = [part for text in texts for part in (_PART, {"type": "text", "text": text})]
        return [part for part in parts[1:] if part.get("text") != ""]
