"""A byte-level BPE vocabulary that can drop tokens and gain merges, and its tokenizer.json."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import tokenizers

from rorqual.core.errors import StartupError
from rorqual.frontend.tokenizer import Tokenizer

Merge = tuple[str, str]

_BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
# Text is split after line breaks only, so a merge may join words. A template ends its prompt with
# a line break or a control token, so no token holds both a prompt's end and a reply's start.
_BY_LINE = {
    "type": "Sequence",
    "pretokenizers": [
        {
            "type": "Split",
            "pattern": {"Regex": r"\n+(?: +(?= ))?"},
            "behavior": "MergedWithPrevious",
            "invert": False,
        },
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
    ],
}


@dataclass(frozen=True, slots=True)
class Bpe:
    """A vocabulary that derives from a model's own. Tokens are spelled as in tokenizer.json."""

    source: Mapping[str, Any]  # The original tokenizer.json.
    named: dict[str, str]
    original_ids: Mapping[str, int]
    tokens: Sequence[str]  # By id.
    merges: Sequence[Merge]  # By rank.

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        source = json.loads(tokenizer.to_json())
        model, steps = source["model"], list(_objects(source.get("pre_tokenizer")))
        bytewise = [each for each in steps if each.get("type") == "ByteLevel"]
        affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if "merges" not in model or affixed or not bytewise or bytewise[0].get("add_prefix_space"):
            raise StartupError(
                "a vocabulary can be fitted only to a byte-level BPE tokenizer that adds no space; "
                "`rorqual vocab phrases` takes any"
            )
        ids = model["vocab"] | {token.content: id_ for id_, token in tokenizer.added.items()}
        pairs = (each.split(" ") if isinstance(each, str) else each for each in model["merges"])
        merges = [(left, right) for left, right in pairs]
        return cls(source, tokenizer.named, ids, sorted(ids, key=ids.__getitem__), merges)

    @property
    def added(self) -> list[str]:
        """The tokens that are found before a text is split, control tokens among them."""
        return [each["content"] for each in self.source.get("added_tokens") or ()]

    @property
    def essential(self) -> set[str]:
        """The tokens without which some text would not encode, or the template would not work."""
        return {*self.added, *_BYTES, *self.named.values()} & {*self.tokens, *_BYTES}

    def pruned(self, size: int, wanted: Iterable[str]) -> Self:
        """Keep the essential tokens, then as many of the wanted as fit, each with its parts."""
        ranks, kept = {merge: rank for rank, merge in enumerate(self.merges)}, self.essential
        for token in wanted:
            if len(kept) >= size:
                break
            if token not in kept:
                new = _derivation(token, ranks) - kept
                kept |= new if len(kept) + len(new) <= size else set()
        tokens = [token for token in self.tokens if token in kept]
        merges = [pair for pair in self.merges if kept.issuperset((*pair, "".join(pair)))]
        return replace(self, tokens=[*tokens, *sorted(kept.difference(tokens))], merges=merges)

    def extended(self, merges: Sequence[Merge]) -> Self:
        """Add a token for each merge. The new merges apply after all the others."""
        tokens = [*self.tokens, *map("".join, merges)]
        return replace(self, tokens=tokens, merges=[*self.merges, *merges])

    def origins(self) -> list[list[int]]:
        """Give each token's pieces, as ids of the original. A byte that it lacked has none."""
        pieces = {token: [id_] for token, id_ in self.original_ids.items()}
        for left, right in self.merges:
            pieces.setdefault(left + right, pieces.get(left, []) + pieces.get(right, []))
        return [pieces.get(token, []) for token in self.tokens]

    def renumbering(self) -> dict[int, int]:
        """Map the original id of each token that is still here to its new one."""
        old = self.original_ids
        return {old[token]: id_ for id_, token in enumerate(self.tokens) if token in old}

    def to_json(self) -> str:
        ids = {token: id_ for id_, token in enumerate(self.tokens)}
        added = [each | {"id": ids[each["content"]]} for each in self.source["added_tokens"]]
        around = json.loads(json.dumps(self.source.get("post_processor")))
        for each in _objects(around):
            if "ids" in each:
                each["ids"] = [ids[token] for token in each["tokens"]]
        model = {"vocab": ids, "merges": self.merges, "ignore_merges": False, "dropout": None}
        changed = {"added_tokens": added, "pre_tokenizer": _BY_LINE, "post_processor": around}
        changed |= {"model": self.source["model"] | model, "padding": None, "truncation": None}
        return json.dumps({**self.source, **changed})

    def tokenizer(self) -> Tokenizer:
        source = self.to_json()
        return Tokenizer(tokenizers.Tokenizer.from_str(source), self.named, source)


def _derivation(token: str, ranks: Mapping[Merge, int]) -> set[str]:
    """Give the tokens that BPE makes on its way to one, or none if it does not get there."""
    parts, made = list(token), set(token)
    while len(parts) > 1:
        rank, at = min((ranks.get(pair, math.inf), at) for at, pair in enumerate(pairwise(parts)))
        if rank == math.inf:
            return set()
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
        made.add(parts[at])
    return made


def _objects(value: object) -> Iterator[dict[str, Any]]:
    """Yield every object in a JSON value."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _objects(each)
