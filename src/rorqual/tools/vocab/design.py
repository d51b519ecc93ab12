"""Designs a vocabulary for a corpus: the old pieces to keep, and the spans to add."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rorqual.frontend.templates.chat_format import ChatFormat
from rorqual.frontend.templates.deepseek import DeepSeekTemplate, is_deepseek_v41
from rorqual.frontend.text_processor import TextProcessor
from rorqual.tools.vocab.bpe import Bpe
from rorqual.tools.vocab.budget import Budget
from rorqual.tools.vocab.corpus import Corpus
from rorqual.tools.vocab.spans import mine_spans
from rorqual.tools.vocab.traffic import Passage, Traffic

Weigh = Callable[[Passage], float]


def by_frequency(passage: Passage) -> float:
    return passage.written


def worth_by_token(traffic: Traffic, size: int, weigh: Weigh) -> NDArray[np.float64]:
    worth = np.zeros(size)
    for passage in traffic.passages:
        np.add.at(worth, np.asarray(passage.ids), weigh(passage))
    return worth


@dataclass(frozen=True, slots=True)
class Designer:
    """The pieces that stay, and the corpus in their terms, from which spans can be mined."""

    base: Bpe
    traffic: Traffic
    spans: int  # That there is room for.

    @classmethod
    def of(
        cls,
        corpus: Corpus,
        processor: TextProcessor,
        original: Bpe,
        worth: NDArray[np.float64],
        budget: Budget,
    ) -> Self:
        """`worth` ranks the original's tokens by id. Of equals, the earlier is the commoner."""
        size, essential = len(original.tokens), len(original.essential)
        room = max(size - essential, 0)
        # Where both layers do not fit, pieces give way, down to those that the corpus uses.
        used = int(np.count_nonzero(worth))
        pieces = min(budget.pieces, max(size - budget.spans, min(used, essential + room // 2)))
        stops = processor.defaults.stop_tokens
        ids = original.original_ids
        wanted = sorted(ids, key=lambda token: (ids[token] not in stops, -worth[ids[token]]))
        base = original.pruned(pieces, wanted)
        traffic = Traffic.of(corpus, processor_with(base, processor), "pieces")
        return cls(base, traffic, max(min(budget.spans, size - len(base.tokens)), 0))

    def vocabulary(self, weigh: Weigh, spans: int | None = None) -> Bpe:
        found = mine_spans(self.traffic, self.base, weigh, self.spans if spans is None else spans)
        return self.base.extended([span.merge for span in found])


def processor_with(vocabulary: Bpe, original: TextProcessor) -> TextProcessor:
    """Give a model's templates another vocabulary."""
    tokenizer, new_ids = vocabulary.tokenizer(), vocabulary.renumbering()
    built_in = DeepSeekTemplate() if is_deepseek_v41(tokenizer) else None
    chat, tool_chat = (
        each and ChatFormat(built_in or each.template.source, tokenizer)
        for each in (original.chat, original.tool_chat)
    )
    stops = frozenset(new_ids[id_] for id_ in original.defaults.stop_tokens if id_ in new_ids)
    return TextProcessor(tokenizer, chat, replace(original.defaults, stop_tokens=stops), tool_chat)
