"""What a fitted vocabulary would save, counted by its own tokenizer on held-out conversations."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rorqual.frontend.text_processor import TextProcessor
from rorqual.tools.vocab.bpe import Bpe
from rorqual.tools.vocab.budget import Budget
from rorqual.tools.vocab.corpus import Corpus
from rorqual.tools.vocab.costs import Costs
from rorqual.tools.vocab.design import Designer, by_frequency, processor_with, worth_by_token
from rorqual.tools.vocab.traffic import Traffic

_SHOWN = 20  # Spans.
_KINDS = {  # The first that matches.
    "structure": re.compile(r'[{}\[\]<>|=]|":|\*\*'),
    "line": re.compile(r"\w.*\n"),
    "sentence": re.compile(r"\w \w.*[.?!]\s*\Z"),
    "expression": re.compile(r"\S\s+\S|\w[^\w\s]|[^\w\s]\w"),
    "word": re.compile(""),
}


@dataclass(frozen=True, slots=True)
class SpanSaving:
    text: str
    kind: str
    tokens: int  # Of the original, that it stands for.
    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class VocabularyReport:
    """The savings of a vocabulary. Tokens and seconds are those of the held-out conversations."""

    mined_conversations: int
    held_out_conversations: int
    held_out_requests: int
    token_seconds: Costs
    vocabulary_before: int
    vocabulary_after: int
    new_tokens: int
    unused_share: float  # Of the original vocabulary, in the whole corpus.
    reply_tokens_before: int
    reply_tokens_after: int
    computed_tokens_before: int
    computed_tokens_after: int
    cached_tokens_before: int
    cached_tokens_after: int
    seconds_before: float
    seconds_after: float
    reply_tokens_by_frequency: int  # With as many spans, chosen by frequency and not by cost.
    seconds_by_frequency: float
    seconds_saved_by_kind: dict[str, float]
    spans: list[SpanSaving]  # Those that save most.


class Design(NamedTuple):
    vocabulary: Bpe
    report: VocabularyReport


def design_vocabulary(
    mined: Corpus,
    held_out: Corpus,
    processor: TextProcessor,
    budget: Budget,
    find_costs: Callable[[], Costs],
) -> Design:
    """Fit a vocabulary to one corpus, and try it on another. Costs are found once both are read."""
    original = Bpe.of(processor.tokenizer)
    traffic = Traffic.of(mined, processor, "conversations")
    before = Traffic.of(held_out, processor, "held out")
    costs, ids = find_costs(), max(original.original_ids.values()) + 1
    used = sum(worth_by_token(each, ids, by_frequency) for each in (traffic, before))
    designer = Designer.of(
        mined, processor, original, worth_by_token(traffic, ids, costs.of), budget
    )
    del traffic

    vocabulary = designer.vocabulary(costs.of)
    new = len(vocabulary.tokens) - len(designer.base.tokens)
    after, of_rival = (
        Traffic.of(held_out, processor_with(each, processor), "held out")
        for each in (vocabulary, designer.vocabulary(by_frequency, new))
    )
    savings, by_kind = _savings(vocabulary, new, after, costs), dict.fromkeys(_KINDS, 0.0)
    for each in savings:
        by_kind[each.kind] += each.seconds
    old, fitted, rival = before.usage(), after.usage(), of_rival.usage()
    report = VocabularyReport(
        mined_conversations=len(mined),
        held_out_conversations=len(held_out),
        held_out_requests=before.requests,
        token_seconds=costs,
        vocabulary_before=len(original.tokens),
        vocabulary_after=len(vocabulary.tokens),
        new_tokens=new,
        unused_share=1 - int(np.count_nonzero(used)) / len(original.tokens),
        reply_tokens_before=old.generated,
        reply_tokens_after=fitted.generated,
        computed_tokens_before=old.computed,
        computed_tokens_after=fitted.computed,
        cached_tokens_before=old.cached,
        cached_tokens_after=fitted.cached,
        seconds_before=costs.of(old),
        seconds_after=costs.of(fitted),
        reply_tokens_by_frequency=rival.generated,
        seconds_by_frequency=costs.of(rival),
        seconds_saved_by_kind=by_kind,
        spans=savings[:_SHOWN],
    )
    return Design(vocabulary, report)


def _savings(vocabulary: Bpe, new: int, traffic: Traffic, costs: Costs) -> list[SpanSaving]:
    """Give what each of the last `new` tokens saves in some traffic, the most first."""
    size, origins, pieces = (
        len(vocabulary.tokens),
        vocabulary.origins(),
        vocabulary.tokenizer().pieces,
    )
    worth, savings = worth_by_token(traffic, size, costs.of), []
    for id_ in range(size - new, size):
        text, tokens = pieces[id_].decode(errors="replace"), len(origins[id_])
        kind = next(kind for kind, pattern in _KINDS.items() if pattern.search(text))
        if (seconds := float(worth[id_]) * (tokens - 1)) > 0:
            savings.append(SpanSaving(text, kind, tokens, seconds))
    return sorted(savings, key=lambda each: -each.seconds)
