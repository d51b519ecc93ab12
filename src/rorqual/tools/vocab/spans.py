"""Mines spans: BPE training, carried on across words, in which a pair is worth what it costs.

Merging the best pair over the whole corpus, again and again, is what the tokenizer will do with
the same merges. So every saving is exact, whatever the earlier choices already cover.
"""

import heapq
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from rorqual.frontend.tokenizer import Tokenizer
from rorqual.tools.vocab.bpe import Bpe, Merge
from rorqual.tools.vocab.decisions import CopiedValues, Decisions
from rorqual.tools.vocab.traffic import MOST_SUPPORT, Passage, Traffic
from rorqual.train.progress import Progress

_LONGEST = 128  # Bytes in a token.
# The conversations that must hold a span. A model learns a rare token badly, and chance alone makes
# rare runs of digits recur in a large corpus.
_LEAST_SUPPORT, _SUPPORT_SHARE = 3, 1 / 30
_RESOLUTION = 2**40  # Weights are whole numbers, so that sums do not depend on their order.
_NONE = -1
_LINE_END = re.compile(rb"\n *\Z")

Pair = tuple[int, int]


class Span(NamedTuple):
    """A new token."""

    merge: Merge
    text: bytes


def mine_spans(
    traffic: Traffic, base: Bpe, weigh: Callable[[Passage], float], budget: int
) -> list[Span]:
    """Find up to `budget` new tokens, best first. The traffic is in the tokens of `base`."""
    progress, spans = Progress("spans", budget), []
    for span in islice(_Merger(traffic, base, base.tokenizer(), weigh).spans(), budget):
        spans.append(span)
        progress.advance()
    progress.finish()
    return spans


class _Merger:
    """The corpus as linked lists of tokens, one for each line, with an index of their pairs."""

    def __init__(
        self, traffic: Traffic, base: Bpe, tokenizer: Tokenizer, weigh: Callable[[Passage], float]
    ) -> None:
        self._spellings, self._taken = list(base.tokens), set(base.tokens)
        self._texts = [tokenizer.pieces[id_] for id_ in range(len(base.tokens))]
        self._controls = [each.encode() for each in base.added]
        self._passages = traffic.passages
        self._support = min(
            max(_SUPPORT_SHARE * traffic.conversations, _LEAST_SUPPORT), MOST_SUPPORT
        )
        weights = [weigh(passage) for passage in self._passages]
        unit = max(weights) / _RESOLUTION
        self._weights = [round(weight / unit) for weight in weights]
        # By position in the corpus:
        self._token, self._owner = array("i"), array("i")
        self._before, self._after = array("i"), array("i")
        self._apart = bytearray()  # Whether a token must stay apart from the one before.
        self._places: dict[Pair, array[int]] = defaultdict(lambda: array("i"))  # Some are stale.
        self._worth: dict[Pair, int] = defaultdict(int)
        decisions = Decisions(self._passages, traffic.conversations)
        values = CopiedValues(traffic, decisions, self._texts)
        for number, passage in enumerate(self._passages):
            self._link(number, passage.ids, tokenizer)
            apart = bytearray(
                decisions.within(passage.ids) if passage.generated else len(passage.ids)
            )
            for at in values.edges(passage.ids):
                apart[at] = True
            self._apart += apart

    def spans(self) -> Iterator[Span]:
        queue = [(-worth, pair) for pair, worth in self._worth.items()]
        heapq.heapify(queue)
        while queue:
            minus_worth, pair = heapq.heappop(queue)
            if (worth := self._worth[pair]) <= 0:
                continue
            if worth < -minus_worth:  # Other merges have taken some of its tokens.
                heapq.heappush(queue, (-worth, pair))
                continue
            left, right = pair
            places = [at for at in sorted(self._places.pop(pair)) if self._pair_at(at) == pair]
            merge = self._spellings[left], self._spellings[right]
            span = Span(merge, self._texts[left] + self._texts[right])
            if self._is_common(places) and self._is_safe(span) and not self._swallows(places):
                for new in self._merge(pair, places, span):
                    heapq.heappush(queue, (-self._worth[new], new))
                yield span

    def _link(self, owner: int, ids: Sequence[int], tokenizer: Tokenizer) -> None:
        joins = False
        for token in ids:
            at, is_text = len(self._token), token not in tokenizer.added
            self._token.append(token)
            self._owner.append(owner)
            self._before.append(at - 1 if joins and is_text else _NONE)
            self._after.append(_NONE)
            if joins and is_text:
                self._after[at - 1] = at
                self._note(at - 1)
            joins = is_text and not _LINE_END.search(self._texts[token])

    def _pair_at(self, at: int) -> Pair:
        after = self._after[at]
        return self._token[at], _NONE if after == _NONE else self._token[after]

    def _note(self, at: int) -> Pair:
        self._worth[pair := self._pair_at(at)] += self._weights[self._owner[at]]
        self._places[pair].append(at)
        return pair

    def _is_common(self, places: list[int]) -> bool:
        conversations: set[int] = set()
        for at in places:
            conversations |= self._passages[self._owner[at]].conversations
            if len(conversations) >= self._support:
                return True
        return False

    def _is_safe(self, span: Span) -> bool:
        """Say whether a span is short enough, and can be taken for no other token."""
        if len(span.text) > _LONGEST or "".join(span.merge) in self._taken:
            return False
        return not any(control in span.text for control in self._controls)

    def _swallows(self, places: list[int]) -> bool:
        """Say whether merging a pair would ever join a decision to its frame, or touch a value."""
        return any(self._apart[self._after[at]] for at in places)

    def _merge(self, pair: Pair, places: list[int], span: Span) -> set[Pair]:
        """Put a new token in place of the pair, and give the pairs that it is part of."""
        token, made = len(self._texts), set()
        self._texts.append(span.text)
        self._spellings.append("".join(span.merge))
        self._taken.add(self._spellings[-1])
        for at in places:
            if self._pair_at(at) != pair:  # It overlaps the one before, as in "aaa".
                continue
            before, gone = self._before[at], self._after[at]
            after = self._after[gone]
            for start in (before, at, gone):
                if start != _NONE:
                    self._worth[self._pair_at(start)] -= self._weights[self._owner[at]]
            self._token[at], self._token[gone], self._after[at] = token, _NONE, after
            if before != _NONE:
                made.add(self._note(before))
            if after != _NONE:
                self._before[after] = at
                made.add(self._note(at))
        return made
