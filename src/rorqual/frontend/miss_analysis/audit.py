"""Finds the misses in a log of requests, as a server with room for everything would meet them."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

import tokenizers

from rorqual.core.metadata import MemoryMetadata
from rorqual.core.options import PrefixRule
from rorqual.core.request import Image, Scope
from rorqual.frontend.chat_prompt import render_chat
from rorqual.frontend.conversation import Conversation
from rorqual.frontend.images import ImageLoader
from rorqual.frontend.miss_analysis.detector import MissDetector, RecentRequests
from rorqual.frontend.miss_analysis.miss import Miss
from rorqual.frontend.prefix_rules.histories import Histories
from rorqual.frontend.prefix_rules.metadata import ScopedMetadata
from rorqual.frontend.templates.chat_format import ChatFormat
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.util.lru import ScopedLru

_LIMIT = 2**24  # Tokens; no model's context is near it.
_BOUNDARY = "<|turn|>"
_IMAGE = "<|image|>"
_WORD = re.compile(r"<\|(?:turn|image)\|>| ?[^\W\d_]{1,10}|\d{1,3}|\s+|[^\w\s<]{1,3}|.", re.DOTALL)
_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{{ message.reasoning_content }}{{ message.content }}{% endfor %}<|turn|>assistant{{ '\\n' }}"
)


@dataclass(frozen=True, slots=True)
class Finding:
    prompt_tokens: int
    reused_tokens: int
    miss: Miss | None


class Audit:
    def __init__(self, chat: ChatFormat, rules: Collection[PrefixRule], retention: float) -> None:
        self._chat, self._rules, self._retention = chat, rules, retention
        self._metadata, self._absent = MemoryMetadata(), ScopedLru[bool](32 << 20)
        self._histories, self._image_loader = Histories(), ImageLoader()
        self._detector = MissDetector(RecentRequests(size=1 << 30, per_scope=4096))

    def add(self, conversation: Conversation, scope: Scope, at: datetime) -> Finding:
        chat = self._chat
        metadata = ScopedMetadata(self._metadata, self._absent, scope, self._retention, b"")
        conversation = self._image_loader.load(conversation, chat.image_layout, metadata, _LIMIT)
        prompt = render_chat(conversation, chat, self._rules, metadata, self._histories, _LIMIT, at)
        compared = self._detector.compare(prompt, chat.tokenizer, scope, at)
        compared.record(at, self._retention)
        reused = 0 if compared.expected_hit.overdue else compared.expected_hit.reusable
        return Finding(len(prompt.encoded.ids), reused, compared.expected_hit.miss(reused))


class _Words(Tokenizer):
    """This tokenizer's tokens are words, each numbered when it is first met."""

    def __init__(self) -> None:
        vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
        model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
        whole = {"version": "1.0", "model": model, "decoder": {"type": "ByteFallback"}}
        spec = tokenizers.Tokenizer.from_str(json.dumps(whole))
        spec.add_special_tokens([_BOUNDARY, _IMAGE])
        super().__init__(spec, {})
        self._ids = {_BOUNDARY: len(vocab), _IMAGE: len(vocab) + 1}

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        return [self._ids.get(word) or self._number(word) for word in _WORD.findall(text)]

    def _number(self, word: str) -> int:
        id_ = self._ids[word] = self._ids[_BOUNDARY] + len(self._ids)
        self.pieces[id_] = word.encode(errors="replace")
        return id_


class _Squares:
    """This layout spends a token on each square of 32 pixels, up to about what models spend."""

    token = _IMAGE

    def spell(self, image: Image) -> str:
        return _IMAGE * min(1 + image.width * image.height // 32**2, 64 if image.coarse else 1024)


def estimating_format() -> ChatFormat:
    """Give a stand-in for a model's format, which is near enough to compare prompts."""
    return ChatFormat(_TEMPLATE, _Words(), _Squares())
