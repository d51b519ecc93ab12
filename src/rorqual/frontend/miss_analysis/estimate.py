"""A stand-in for when no model is named. Its tokens are words, which is near enough to compare."""

import json
import re

import tokenizers

from rorqual.core.request import Image
from rorqual.frontend.templates.chat_format import ChatFormat
from rorqual.frontend.tokenizer import Tokenizer

_BOUNDARY = "<|turn|>"
_IMAGE = "<|image|>"
_WORD = re.compile(r"<\|(?:turn|image)\|>| ?[^\W\d_]{1,10}|\d{1,3}|\s+|[^\w\s<]{1,3}|.", re.DOTALL)
_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{{ message.reasoning_content }}{{ message.content }}{% endfor %}<|turn|>assistant{{ '\\n' }}"
)


class _Words(Tokenizer):
    """Numbers each word when it first meets it."""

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
    """A token for each square of 32 pixels, up to about what vision models spend."""

    token = _IMAGE

    def spell(self, image: Image) -> str:
        return _IMAGE * min(1 + image.width * image.height // 32**2, 64 if image.coarse else 1024)


def estimating_format() -> ChatFormat:
    return ChatFormat(_TEMPLATE, _Words(), _Squares())
