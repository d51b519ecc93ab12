"""Misses in a log of requests, as a server with room for everything would have met them."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from rorqual.core.metadata import MemoryMetadata
from rorqual.core.options import PrefixRule
from rorqual.core.request import Scope
from rorqual.frontend.conversation import Conversation
from rorqual.frontend.images import ImageLoader
from rorqual.frontend.miss_analysis.detector import MissDetector
from rorqual.frontend.miss_analysis.miss import Miss
from rorqual.frontend.miss_analysis.recent import RecentRequests
from rorqual.frontend.prefix_rules.histories import Histories
from rorqual.frontend.prefix_rules.metadata import ScopedMetadata
from rorqual.frontend.templates.chat_format import ChatFormat
from rorqual.frontend.turn import Turn
from rorqual.util.lru import Memo

_LIMIT = 2**24  # Tokens; no model's context is near it.


@dataclass(frozen=True, slots=True)
class Finding:
    prompt_tokens: int
    reused_tokens: int
    miss: Miss | None


class Audit:
    def __init__(self, chat: ChatFormat, rules: Collection[PrefixRule], retention: float) -> None:
        self._chat, self._rules, self._retention = chat, rules, retention
        self._notes, self._absent = MemoryMetadata(), Memo[bool](32 << 20)
        self._histories, self._image_loader = Histories(), ImageLoader()
        self._recent = RecentRequests(size=1 << 30, per_scope=4096)

    def add(self, conversation: Conversation, scope: Scope, at: datetime) -> Finding:
        metadata = ScopedMetadata(self._notes, self._absent, scope, self._retention, b"")
        conversation = self._image_loader.show(
            conversation, self._chat.image_layout, metadata, _LIMIT
        )
        turn = Turn(conversation, self._chat, self._rules, metadata, self._histories, _LIMIT, at)
        watch = MissDetector(turn, self._chat.tokenizer, self._recent, scope, at.timestamp())
        watch.served(at.timestamp(), self._retention)
        reused = 0 if watch.expected_hit.overdue else watch.expected_hit.reusable
        return Finding(len(turn.ids), reused, watch.expected_hit.miss(reused))
