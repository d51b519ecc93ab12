"""Misses in a log of requests, as a server with room for everything would have met them."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from rorqual.notes import MemoryNotes
from rorqual.options import PrefixRule
from rorqual.prompt.conversation import Conversation
from rorqual.prompt.gallery import Gallery
from rorqual.prompt.memo import Memo
from rorqual.prompt.misses.miss import Miss
from rorqual.prompt.misses.recent import RecentRequests
from rorqual.prompt.misses.watch import Watch
from rorqual.prompt.rendering.chat_format import ChatFormat
from rorqual.prompt.stable.histories import Histories
from rorqual.prompt.stable.notebook import Notebook
from rorqual.prompt.turn import Turn
from rorqual.request import Scope

_LIMIT = 2**24  # Tokens; no model's context is near it.


@dataclass(frozen=True, slots=True)
class Finding:
    prompt_tokens: int
    reused_tokens: int
    miss: Miss | None


class Audit:
    def __init__(self, chat: ChatFormat, rules: Collection[PrefixRule], retention: float) -> None:
        self._chat, self._rules, self._retention = chat, rules, retention
        self._notes, self._absent = MemoryNotes(), Memo[bool](32 << 20)
        self._histories, self._gallery = Histories(), Gallery()
        self._recent = RecentRequests(size=1 << 30, per_scope=4096)

    def add(self, conversation: Conversation, scope: Scope, at: datetime) -> Finding:
        notebook = Notebook(self._notes, self._absent, scope, self._retention, b"")
        conversation = self._gallery.show(conversation, self._chat.image_layout, notebook, _LIMIT)
        turn = Turn(conversation, self._chat, self._rules, notebook, self._histories, _LIMIT, at)
        watch = Watch(turn, self._chat.tokenizer, self._recent, scope, at.timestamp())
        watch.served(at.timestamp(), self._retention)
        reused = 0 if watch.outlook.overdue else watch.outlook.reusable
        return Finding(len(turn.ids), reused, watch.outlook.miss(reused))
