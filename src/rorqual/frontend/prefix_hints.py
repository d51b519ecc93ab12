"""Finds where later prompts will leave a chat prompt, so that a state is kept at those places.

Recurrent state cannot be cut back, so the engine must know of them while it computes the prompt.
"""

from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple
from zlib import crc32

from rorqual.core.errors import RequestError
from rorqual.core.request import Scope
from rorqual.frontend.chat_prompt import ChatPrompt
from rorqual.frontend.conversation import Message, Tool
from rorqual.frontend.prefix_rules.digests import first_difference
from rorqual.frontend.templates.chat_format import ChatFormat, Encoded, Recalled
from rorqual.frontend.templates.variables import is_system
from rorqual.prompt.parts import ToolCall
from rorqual.util.lru import ScopedLru

_MARGIN = 2  # Tokens before a user's text that may merge with it.

_TOOL = Tool("gannet", "Hoopoe")
_CALL = ToolCall("call", _TOOL.name, "{}")
_ASKED = (
    Message("user", "Bittern"),
    Message("assistant", "Capybara", reasoning="Lemur"),
    Message("user", "Dugong"),
)
_CALLED = (
    Message("assistant", "", reasoning="Marmot", tool_calls=[_CALL]),
    Message("tool", "Fulmar", tool_call_id=_CALL.id),
)
_ANSWERED = (Message("assistant", "Narwhal", reasoning="Ocelot"), Message("user", "Pangolin"))


class _Rewrite(Enum):
    """This is what a template renders anew once the user has sent another message."""

    NOTHING = auto()
    REPLY = auto()  # Only the turn that the prompt opens.
    LOOP = auto()  # All the assistant's turns since the user's last message.
    MORE = auto()  # Something earlier too, so nothing is promised.


class _Prefix(NamedTuple):
    """This is a run of tokens, known by its length and checksum."""

    length: int
    checksum: int


HintCache = ScopedLru[_Prefix | _Rewrite]


@dataclass(frozen=True, slots=True)
class PrefixHints:
    """These are the hints for one prompt: see `Request.shared_prefix` and `stable_prefix`.

    They come from rendering short conversations, and from earlier turns, and are cached by scope.
    """

    prompt: ChatPrompt
    chat: ChatFormat
    scope: Scope
    limit: int
    cache: HintCache

    def shared_prefix(self) -> int:
        system = list(takewhile(is_system, self.prompt.conversation.messages))
        tools = [tool.full_name for tool in self.prompt.shown_tools]
        name = hash((self.prompt.options, *tools, *(message.content for message in system)))

        def find() -> "array[int]":
            # This ends where the first user's text would begin.
            return self._encode([*system, Message("user", "")], continue_final=True).ids[:-_MARGIN]

        return self._length(name, find)

    def stable_prefix(self) -> int | None:
        rewrite = self._rewrite() if self.chat.traits.thinking else _Rewrite.NOTHING
        if rewrite is _Rewrite.NOTHING:
            return None
        if rewrite is _Rewrite.MORE:
            return 0
        prompt, messages = self.prompt, self.prompt.conversation.messages
        if rewrite is _Rewrite.LOOP:
            place = prompt.encoded.turns.first_after_user()
        else:
            place = len(messages) - prompt.conversation.continue_final

        def find() -> "array[int]":
            # The prompt that asked for that turn. If it was served here, the cache has answered.
            is_this = place == len(messages)
            asked = prompt.encoded if is_this else self._encode(messages[:place], prompt.recalled)
            return asked.ids[: asked.settled_tokens]

        return self._length(prompt.digests.links[place], find)

    def _length(self, name: Hashable, find: Callable[[], "array[int]"]) -> int:
        """Count how many of the ids that `find` gives begin this prompt. It is seldom called."""
        ids, key = self.prompt.encoded.ids, (self.scope, name)
        known = self.cache.get(key)
        if isinstance(known, _Prefix) and known.checksum == crc32(memoryview(ids)[: known.length]):
            return known.length
        try:
            found = find()
        except RequestError:  # The template refuses what no caller sent.
            return 0
        self.cache.put(key, _Prefix(len(found), crc32(found)), len(self.scope.salt))
        return len(found) if ids[: len(found)] == found else first_difference(found, ids)

    def _rewrite(self) -> _Rewrite:
        """Find what is rewritten under these settings, some of which keep reasoning."""
        tools = [_TOOL] if self.prompt.shown_tools else []
        key = self.scope, hash(self.prompt.options), bool(tools)
        if not isinstance(rewrite := self.cache.get(key), _Rewrite):
            try:
                rewrite = self._probe(tools)
            except RequestError:
                rewrite = _Rewrite.MORE
            self.cache.put(key, rewrite, len(self.scope.salt))
        return rewrite

    def _probe(self, tools: Sequence[Tool]) -> _Rewrite:
        asked, called, answered = (
            self._encode(messages, tools=tools)
            for messages in (_ASKED, _ASKED + _CALLED, _ASKED + _CALLED + _ANSWERED)
        )
        if not answered.settled.startswith(asked.settled):
            return _Rewrite.MORE
        if not answered.settled.startswith(called.settled):
            return _Rewrite.LOOP
        later = answered.settled + "".join(answered.last)
        opening = called.settled + "".join(called.last)
        # After an opening that closes the reasoning, a reply has none to lose.
        is_kept = later.startswith(opening) and (called.start == "answer" or "Ocelot" in later)
        return _Rewrite.NOTHING if is_kept else _Rewrite.REPLY

    def _encode(
        self,
        messages: Sequence[Message],
        recalled: Mapping[int, Recalled] | None = None,
        *,
        tools: Sequence[Tool] | None = None,
        continue_final: bool = False,
    ) -> Encoded:
        """Encode other messages under the prompt's settings."""
        conversation = replace(
            self.prompt.conversation,
            messages=messages,
            tools=self.prompt.shown_tools if tools is None else tools,
            open_reply=True,
            continue_final=continue_final,
        )
        return self.chat.encode(conversation, self.limit, self.scope, recalled, self.prompt.clock)
