"""Mines phrases for drafts: the contexts that recur in replies, and what follows each."""

import time
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from rorqual.core.errors import StartupError
from rorqual.core.options import phrase_file
from rorqual.engine.speculative.phrases import (
    LONGEST_CONTEXT,
    Context,
    PhraseFile,
    PhraseTable,
    spelling_of,
)
from rorqual.frontend.text_processor import TextProcessor
from rorqual.tools.vocab.corpus import Corpus
from rorqual.tools.vocab.traffic import Turn, read_turns
from rorqual.train.work import write_whole

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

_SUPPORT = 2  # Conversations that must hold a phrase.
_DISCOUNT, _STRENGTH = 0.75, 1.0  # Of Pitman-Yor smoothing.
_ALIKE = 0.02  # A longer context that changes a chance by less is not worth its place.
_BINS = 10
_PRIOR_WEIGHT = 20  # Tokens in a bin that count as much as its chances do.
_BEFORE = 2**32 - 1  # No token: it stands before a short prompt.


@dataclass(frozen=True, slots=True, kw_only=True)
class PhraseReport:
    phrases: str
    tenants: list[str]
    conversations: int
    contexts: int
    held_out_tokens: int
    predicted_share: float  # Of those, by the phrases of the other conversations.


class Replies(NamedTuple):
    """Replies end to end, each after the last tokens of its prompt."""

    tokens: Ints
    places: Ints  # Of the tokens that were generated.
    conversations: Ints  # The number of each one's.

    @classmethod
    def of(cls, conversations: Iterable[tuple[int, Sequence[Turn]]]) -> "Replies":
        """Take turns, each time with the number of their conversation."""
        tokens, places, numbers = array("q"), array("q"), array("q")
        for number, turns in conversations:
            for prompt, reply in turns:
                tokens.extend([_BEFORE] * (LONGEST_CONTEXT - len(prompt)))
                tokens.extend(iter(prompt[-LONGEST_CONTEXT:]))
                places.extend(range(len(tokens), len(tokens) + len(reply)))
                tokens.extend(iter(reply))
                numbers.extend([number] * len(reply))
        return cls(np.array(tokens), np.array(places), np.array(numbers))

    def among(self, chosen: NDArray[np.bool_]) -> "Replies":
        return Replies(self.tokens, self.places[chosen], self.conversations[chosen])

    def tried(self, table: PhraseTable) -> tuple[Floats, NDArray[np.bool_]]:
        """Give the table's chance for each generated token, and whether it was right."""
        tokens, places = self.tokens.tolist(), self.places.tolist()
        drafts = [table.predict(tokens[at - LONGEST_CONTEXT : at]) for at in places]
        guessed, chances = np.array(drafts).T
        return chances, (guessed == self.tokens[self.places]) & (chances > 0)


def check_destination(out: Path) -> None:
    if not phrase_file(str(out)):
        raise StartupError(f"out must end in .json, by which --draft knows phrases, not {out}")
    if not out.parent.is_dir():
        raise StartupError(f"cannot write {out}: there is no folder {out.parent}")
    if out.exists():
        try:
            PhraseFile.read(out)
        except StartupError:
            raise StartupError(f"{out} exists, and holds no phrases; give another --out") from None


def write_phrases(
    corpus: Corpus, processor: TextProcessor, tenants: Sequence[str], out: Path
) -> PhraseReport:
    """Mine a whole corpus. The chances are corrected by how those of a part fare on the rest."""
    began, numbers = time.time(), corpus.numbers()
    replies = Replies.of(zip(numbers, read_turns(corpus, processor, "conversations"), strict=True))
    number_of = dict(zip(corpus.entries, numbers, strict=True))
    is_held = np.isin(
        replies.conversations, [number_of[each] for each in corpus.split()[1].entries]
    )
    trial = PhraseTable(mine_contexts(replies.among(~is_held)))
    chances, right = replies.among(is_held).tried(trial)
    if not (contexts := mine_contexts(replies)):
        raise StartupError(f"{corpus.path} has no phrase that {_SUPPORT} conversations share")
    _calibrate(contexts, chances, right)
    spelling, names = spelling_of(contexts, processor.tokenizer.pieces), sorted(set(tenants))
    file = PhraseFile(
        format="rorqual-phrases",
        version=1,
        tenants=names,
        mined_at=began,
        spelling=spelling,
        contexts=contexts,
    )
    write_whole(out, msgspec.json.encode(file), private=True)
    return PhraseReport(
        phrases=str(out),
        tenants=names,
        conversations=len(corpus),
        contexts=len(contexts),
        held_out_tokens=len(right),
        predicted_share=float(right.mean()),
    )


def mine_contexts(replies: Replies) -> list[Context]:
    """Lengthen the contexts a token at a time, at the places where they are still common.

    A token counts once in each conversation that has it after a context. Its chance is smoothed
    towards its chance after the shorter context.
    """
    tokens, places, conversations = replies
    _, token_at, counts = np.unique(tokens[places], return_inverse=True, return_counts=True)
    chance_at = counts[token_at] / len(places)  # Of the token at each place, after its context.
    shorter_at = np.zeros_like(places)
    contexts: list[Context] = []
    for length in range(1, LONGEST_CONTEXT + 1):
        keys, context_at = np.unique(
            shorter_at << 32 | tokens[places - length], return_inverse=True
        )
        pairs, seen, pair_at = np.unique(
            context_at << 32 | tokens[places], return_index=True, return_inverse=True
        )
        counts = np.bincount(np.unique(pair_at << 32 | conversations) >> 32)
        of_pair = pairs >> 32
        totals, kinds = np.bincount(of_pair, counts)[of_pair], np.bincount(of_pair)[of_pair]
        passed_down = (_STRENGTH + _DISCOUNT * kinds) * chance_at[seen]
        chances = (counts - _DISCOUNT + passed_down) / (totals + _STRENGTH)

        ranked = np.argsort(-chances, kind="stable")
        is_whole = (keys & _BEFORE) != _BEFORE
        ranked = ranked[((counts >= _SUPPORT) & is_whole[of_pair])[ranked]]
        common, best = np.unique(of_pair[ranked], return_index=True)
        place_of = np.zeros_like(keys)
        place_of[common] = len(contexts) + 1 + np.arange(len(common))
        key, pair = keys[common], ranked[best]
        columns = key >> 32, key & _BEFORE, pairs[pair] & _BEFORE, chances[pair]
        contexts += map(Context, *(column.tolist() for column in columns))

        alive = place_of[context_at] > 0
        shorter_at, chance_at = place_of[context_at][alive], chances[pair_at][alive]
        places, conversations = places[alive], conversations[alive]
    return _pruned(contexts)


def _pruned(contexts: Sequence[Context]) -> list[Context]:
    """Drop the contexts that say what a shorter one does, unless a longer one builds on them."""
    needed = set[int]()
    for place, each in reversed(list(enumerate(contexts, 1))):
        shorter = contexts[each.shorter - 1]
        alike = shorter.following == each.following and abs(shorter.chance - each.chance) < _ALIKE
        if place in needed or not (each.shorter and alike):
            needed |= {place, each.shorter}
    kept = sorted(needed - {0})
    moved = {old: new for new, old in enumerate([0, *kept])}
    return [
        msgspec.structs.replace(each, shorter=moved[each.shorter])
        for each in (contexts[place - 1] for place in kept)
    ]


def _calibrate(contexts: Sequence[Context], chances: Floats, right: NDArray[np.bool_]) -> None:
    """Shift each chance by the mean error of those like it."""
    made = chances > 0
    bins = np.minimum(chances[made] * _BINS, _BINS - 1).astype(int)
    errors = np.bincount(bins, right[made] - chances[made], _BINS)
    shifts = errors / (np.bincount(bins, minlength=_BINS) + _PRIOR_WEIGHT)
    claimed = np.array([each.chance for each in contexts])
    shifted = claimed + np.interp(claimed, (np.arange(_BINS) + 0.5) / _BINS, shifts)
    for each, chance in zip(contexts, shifted.clip(0, 1).round(3).tolist(), strict=True):
        each.chance = chance
