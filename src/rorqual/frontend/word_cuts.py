"""Finds where a text can be cut into pieces whose tokens, end to end, are those of the whole.

A byte-level tokenizer splits a text into words by regular expressions, and then tokenises each word
alone. In nearly all such expressions a match is either white space only, or has a space only as its
first character, and nothing looks behind. So a word begins at every space between two letters,
whatever else the text holds. Only a tokenizer whose file shows this form is cut.
"""

import re
from typing import Any

import msgspec

from rorqual.frontend.parallel import SHARE

_CUT = re.compile(r"(?<=[A-Za-z]) [A-Za-z]")

# This is the form, as an expression over the text of a tokenizer's own.
_PROPERTY = r"\\p\{(?:[LMNPS][a-z]?|Han)\}"
_MEMBER = rf"(?:{_PROPERTY}|\\[rn](?!-)|\\[^\w\s]|[^\x00- \[\\\]])"  # Of a class; never a space.
_NO_SPACE = rf"{_PROPERTY}|\[(?:\^\\s|(?!\^)){_MEMBER}++\]|'[a-z]++|\(\?i:(?:'[a-z]++\|?)++\)"
_LEAD = rf"(?: |\[\^{_MEMBER}++\])\?"
_WORD = rf"(?:{_LEAD})?(?:(?:{_NO_SPACE})(?:[*+?]|\{{\d+(?:,\d+)?\}})?)++"
_SPACES = "|".join(map(re.escape, (r"\s*[\r\n]+", r"\s*[\r\n]", r"\s+(?!\S)", r"\s+")))
_FORM = re.compile(rf"(?:(?:{_WORD}|{_SPACES})(?:\||$))++")


class _Added(msgspec.Struct):
    content: str
    single_word: bool = False
    rstrip: bool = False


class _Model(msgspec.Struct):
    dropout: float | None = None


class _File(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added] = []
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None


def can_cut(tokenizer_json: bytes) -> bool:
    """Say whether this tokenizer gives the same tokens for the pieces that `cut` makes."""
    try:
        file = msgspec.json.decode(tokenizer_json, type=_File)
    except msgspec.DecodeError:
        return False
    spans_a_cut = (
        each.single_word or re.search(r"\w ", each.content + " " * each.rstrip)
        for each in file.added_tokens
    )
    steps = _steps(file.pre_tokenizer, "pretokenizers")
    splits = [_splits_at_cuts(step) for step in steps]
    return (
        not (file.model.dropout or any(spans_a_cut))
        and all(step.get("type") == "NFC" for step in _steps(file.normalizer, "normalizers"))
        and None not in splits
        and any(splits)
        and all(step["type"] != "ByteLevel" for step in steps[:-1])  # It makes letters of spaces.
    )


def cut(text: str) -> list[str]:
    """Cut a text into pieces that are each worth a thread."""
    pieces, start = [], 0
    while found := _CUT.search(text, start + SHARE):
        pieces.append(text[start : found.start()])
        start = found.start()
    return [*pieces, text[start:]]


def _steps(component: dict[str, Any] | None, field: str) -> list[dict[str, Any]]:
    return component.get(field, [component]) if component else []


def _splits_at_cuts(step: dict[str, Any]) -> bool | None:
    """Say whether a step of the pre-tokenizer always splits there, or None if a cut could show."""
    match step:
        case {"type": "Digits"}:
            return False
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return bool(step.get("use_regex", True))  # GPT-2's expression, which has the form.
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
            if not step.get("invert") and _FORM.fullmatch(pattern):
                return pattern.endswith(r"|\s+")
    return None
