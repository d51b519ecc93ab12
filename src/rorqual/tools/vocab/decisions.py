"""Finds what no span may swallow: the decisions in replies, and the values copied from prompts."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from rorqual.tools.vocab.traffic import Passage, Traffic

_FRAME = 4  # Tokens.
_RECURRING = 0.1  # A frame comes at least so many times for each conversation,
_LEAST = 3  # and so many in all.
_CERTAIN = 0.95  # A token that follows its frame this often decides nothing.
_FEW = 0.2  # Of the conversations.
_WORD = re.compile(rb"[\w\x80-\xff]+")


class Decisions:
    """The frames that a decision follows, such as `"grade": `."""

    def __init__(self, passages: Sequence[Passage], conversations: int) -> None:
        totals: Counter[tuple[int, ...]] = Counter()
        replies = [passage for passage in passages if passage.generated]
        for reply in replies:
            for frame in _frames(reply.ids):
                totals[frame] += reply.generated
        least = max(_LEAST, _RECURRING * conversations)
        following: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        for reply in replies:
            for frame, token in zip(_frames(reply.ids), reply.ids, strict=True):
                if totals[frame] >= least:
                    following[frame][token] += reply.generated
        self._open = {
            frame
            for frame, tokens in following.items()
            if max(tokens.values()) < _CERTAIN * totals[frame]
        }

    def within(self, reply: Sequence[int]) -> Iterator[bool]:
        """Say for each token of a reply whether it is a decision."""
        return (frame in self._open for frame in _frames(reply))


class CopiedValues:
    """The words, such as ids, that few prompts hold and that are mostly decisions in replies.

    A model copies a value well only if it keeps its old pieces, in the prompt and in the reply.
    """

    def __init__(self, traffic: Traffic, decisions: Decisions, texts: Sequence[bytes]) -> None:
        self._texts = texts  # Of the tokens.
        lead: Counter[bytes] = Counter()  # A word's uses as a decision, less its others.
        for reply in (each for each in traffic.passages if each.generated):
            decides = list(decisions.within(reply.ids))
            for word, first, _ in self._words(reply.ids):
                lead[word] += reply.generated if decides[first] else -reply.generated
        holders: dict[bytes, list[Passage]] = defaultdict(list)
        for prompt in (each for each in traffic.passages if not each.generated):
            for word in {word for word, _, _ in self._words(prompt.ids) if lead[word] > 0}:
                holders[word].append(prompt)
        most = _FEW * traffic.conversations
        self._values = {word for word, held in holders.items() if _reach(held) < most}

    def edges(self, ids: Sequence[int]) -> Iterator[int]:
        """Yield the place of each token of a value, and of the token after it."""
        for word, first, last in self._words(ids):
            if word in self._values:
                yield from range(first, min(last + 2, len(ids)))

    def _words(self, ids: Sequence[int]) -> Iterator[tuple[bytes, int, int]]:
        """Yield each word, with the places of its first and its last token."""
        texts = [self._texts[id_] for id_ in ids]
        ends = list(accumulate(map(len, texts)))
        for word in _WORD.finditer(b"".join(texts)):
            yield word[0], bisect_right(ends, word.start()), bisect_right(ends, word.end() - 1)


def _reach(passages: Sequence[Passage]) -> int:
    """Estimate the conversations that hold any of some passages, which list only their first."""
    listed = {number for each in passages for number in each.conversations}
    return max(len(listed), *(each.written for each in passages))


def _frames(reply: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return (tuple(reply[max(at - _FRAME, 0) : at]) for at in range(len(reply)))
