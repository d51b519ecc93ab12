"""Tokenises a rendered conversation so that only the template makes control tokens.

A template may trim, join, split or quote what it is given, so its output cannot be traced back to
its input. Instead, the caller's strings get a mark beside each character that gives a control token
its shape, such as `<` and `|`. No spelling that borrows such a character is still whole in the
output. The marks are removed after control tokens have been looked for.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import groupby

import tokenizers
from tokenizers import normalizers

from rorqual.frontend.tokenizer import Tokenizer
from rorqual.util.cancellation import checkpoint
from rorqual.util.tokenizers_compat import describe, make_normalizer, with_normalizer

Segment = tuple[str, str]  # A control token, and the marked text up to the next such token.


def random_word() -> str:
    """Make a word that is in no one's text, of digits, which JSON, repr and case leave alone."""
    return str(10**14 + secrets.randbelow(9 * 10**14))


MARK = random_word()


def unmark(text: str) -> str:
    return text.replace(MARK, "")


class ControlTokens:
    """This marks a caller's text. Harmless text gets the ids of the plainly rendered template."""

    def __init__(self, tokenizer: Tokenizer, source: str, in_replies: Collection[str] = ()) -> None:
        """`source` is the template's, and `in_replies` are the markers inside a model's turn."""
        self._tokenizer = tokenizer
        # Tokens such as <think> are not flagged special, but a template that writes them gives
        # them a meaning. Other added tokens, such as runs of spaces, are ordinary text.
        controls = {
            id_: token
            for id_, token in tokenizer.added.items()
            if token.special
            or token.content in in_replies
            or (token.content.strip() and token.content in source)
        }
        self._controls = {token.content for token in controls.values()}
        self._control = re.compile(_any_of(self._controls) or "(?!)")
        found_late = any(token.normalized for token in controls.values())
        normalizer = tokenizer.spec.normalizer
        self._normalize = (
            make_normalizer(describe(normalizer)) if found_late and normalizer else str
        )
        openers = {control[0] for control in self._controls}
        self._marked = [
            (char, char + MARK if char in openers else MARK + char)
            for char in sorted(set("".join(self._controls)))
            if char in "<>[]|" or not (char.isascii() or char.isalnum())
        ]
        # A token that is spelled like a word can only be marked where it stands whole.
        words = sorted(word for word in self._controls if word[0] not in dict(self._marked))
        self._marked[:0] = [(word, word[0] + MARK + word[1:]) for word in words]

        # The tokenizer itself splits before these, whatever surrounds them.
        inner = "\0".join(token.content[1:] for token in tokenizer.added.values())
        self.boundaries = {
            token.content: id_
            for id_, token in controls.items()
            if not (token.lstrip or token.single_word or token.content in in_replies)
            and not (token.normalized and normalizer)
            and token.content not in inner
        }
        self._boundary = re.compile(f"({_any_of(self.boundaries) or '(?!)'})")

    def mark(self, text: str) -> str:
        for plain, marked in self._marked:
            if plain in text:
                text = text.replace(plain, marked)
        return text

    def split(self, marked: str) -> list[Segment]:
        """Split into segments that can be tokenised one by one. The first has no control token."""
        pieces = ["", *self._boundary.split(marked)]
        return list(zip(pieces[::2], pieces[1::2], strict=True))

    def encode(self, marked: str) -> list[int]:
        checkpoint()
        plain = unmark(marked)
        # NFKC, for one, makes `<` of its full-width form.
        seen = self._normalize(plain)
        if seen == marked or self._control.findall(seen) == self._control.findall(marked):
            return self._tokenizer.encode(plain)
        return self._unmarking_tokenizer.encode(marked)

    @cached_property
    def _unmarking_tokenizer(self) -> Tokenizer:
        original = self._tokenizer.spec
        steps = [normalizers.Replace(MARK, ""), original.normalizer]
        twin = with_normalizer(original, normalizers.Sequence([step for step in steps if step]))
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
                for _, token in sorted(self._tokenizer.added.items())
            ]
        )
        return Tokenizer(twin, {})


def _any_of(words: Iterable[str]) -> str:
    """Make a pattern shaped as a trie, so that a thousand control tokens cost no more than ten."""
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group) if first else ""
        for first, group in groupby(sorted(words, reverse=True), key=lambda word: word[:1])
    ]
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
