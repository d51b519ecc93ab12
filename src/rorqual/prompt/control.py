"""Encoding a conversation so that only the template makes control tokens.

A template may trim, join, split or quote what it is given, so its output cannot be traced back to
its input. Instead, the caller's strings get a mark beside each character that gives a control
token its shape, such as `<` and `|`. No spelling that borrows such a character is still whole in
the output. The tokenizer removes the marks after it has looked for control tokens.
"""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby

import tokenizers
from tokenizers import normalizers

from rorqual.prompt.conversation import Conversation
from rorqual.prompt.template import ChatTemplate
from rorqual.prompt.tokenizer import Tokenizer

# Digits pass unchanged through JSON, repr and changes of case. Random ones are in no one's text.
_MARK = str(10**14 + secrets.randbelow(9 * 10**14))


class ChatEncoder:
    """Gives harmless text exactly the ids of the plainly rendered template."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._tokenizer = tokenizer
        # Tokens such as <think> are not flagged special, but a template that writes them gives
        # them a meaning. Other added tokens, such as runs of spaces, are ordinary text.
        self._controls = {
            token.content
            for token in tokenizer.backend.get_added_tokens_decoder().values()
            if token.special or (token.content.strip() and token.content in template.source)
        }
        self._control = re.compile(_any_of(self._controls) or "(?!)")
        openers = {control[0] for control in self._controls}
        self._marked = {
            char: char + _MARK if char in openers else _MARK + char
            for char in sorted(set("".join(self._controls)))
            if char in "<>[]|" or not (char.isascii() or char.isalnum())
        }
        # A token that is spelled like a word can only be marked where it stands whole.
        self._words = sorted(word for word in self._controls if word[0] not in self._marked)

    def encode(self, conversation: Conversation, limit: int) -> list[int]:
        """`limit` only serves to refuse an enormous conversation without tokenising it."""
        written: list[str] = []

        def collect(text: str) -> str:
            written.append(text)
            return text

        plain = self._template.render(conversation, collect)
        self._tokenizer.refuse_enormous(plain, limit)
        everything = "\0".join(written)
        spelled = self._control.search(everything)
        if not spelled and not any(char in everything for char in self._marked):
            return self._tokenizer.encode(plain)
        marked = self._template.render(conversation, self._mark)
        if not spelled and self._control.findall(marked) == self._control.findall(plain):
            return self._tokenizer.encode(plain)
        # The template may have cut the plain text at a spelling, and so hidden its size.
        self._tokenizer.refuse_enormous(marked.replace(_MARK, ""), limit)
        return self._unmarking_tokenizer.encode(marked)

    def _mark(self, text: str) -> str:
        for word in self._words:
            text = text.replace(word, word[0] + _MARK + word[1:])
        for char, marked in self._marked.items():
            text = text.replace(char, marked)
        return text

    @cached_property
    def _unmarking_tokenizer(self) -> Tokenizer:
        original = self._tokenizer.backend
        twin = tokenizers.Tokenizer(original.model)  # The vocabulary is shared, not copied.
        steps = [normalizers.Replace(_MARK, ""), original.normalizer]
        twin.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        twin.pre_tokenizer = original.pre_tokenizer
        twin.add_tokens(
            [
                tokenizers.AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    # Control tokens must be looked for while the marks are still there.
                    normalized=token.normalized and token.content not in self._controls,
                )
                for _, token in sorted(original.get_added_tokens_decoder().items())
            ]
        )
        return Tokenizer(twin, {})


def _any_of(words: Iterable[str]) -> str:
    """A pattern shaped as a trie, so that a thousand control tokens cost no more than ten."""
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group) if first else ""
        for first, group in groupby(sorted(words, reverse=True), key=lambda word: word[:1])
    ]
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
