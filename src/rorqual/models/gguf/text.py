"""A GGUF file's tokenizer and chat template, as the files that transformers would write."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

# Raise it with any change to what is written here, since the files are cached.
VERSION = 1

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
# Files name one end token, but chat models also end a turn with these.
_ENDS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<end_of_turn>",
}

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n%s]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"


class _Splitting(NamedTuple):
    pattern: str | None = None
    then_as_gpt2: bool = False
    whole_words: bool = False  # A word that is a token skips the merges. These models also add BOS.


_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST % ''}"
# A file does not hold its rule for splitting text into words, only a name for it.
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 mpt olmo phi-2": _Splitting(then_as_gpt2=True),
        "smollm refact starcoder codeshell exaone minerva-7b": _Splitting(r"\p{N}", True),
        "llama-bpe llama3 llama-v3": _Splitting(_LLAMA3, whole_words=True),
        "dbrx smaug-bpe": _Splitting(_LLAMA3),
        "qwen2 deepseek-r1-qwen": _Splitting(rf"{_WORDS}|\p{{N}}|{_REST % ''}"),
        "tekken pixtral": _Splitting(rf"{_CASED_WORDS}|\p{{N}}|{_REST % '/'}", whole_words=True),
    }.items()
    for name in names.split()
}


class Vocabulary(msgspec.Struct, frozen=True, kw_only=True):
    """The settings under tokenizer.ggml."""

    model: str
    tokens: list[str]
    token_type: list[int] = []
    pre: str | None = None
    merges: list[str] = []
    scores: list[float] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_space_prefix: bool | None = None

    @classmethod
    def read(cls, metadata: Mapping[str, Any]) -> "Vocabulary":
        """Raises `ValueError`, as do the methods."""
        prefix = "tokenizer.ggml."
        given = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"its tokenizer is incomplete or damaged: {error}") from None

    def __post_init__(self) -> None:
        if {len(self.token_type), len(self.scores)} - {0, len(self.tokens)}:
            raise ValueError("the lists of tokens, types and scores differ in length")

    @property
    def end_ids(self) -> list[int]:
        named = (self.eos_token_id, self.eot_token_id, self.eom_token_id)
        ends = {id_ for id_, token in self._of_type(_CONTROL).items() if token in _ENDS}
        return sorted(ends | {id_ for id_ in named if id_ is not None and self._spelling(id_)})

    def files(self, chat_template: object) -> dict[str, str]:
        named = {
            "bos_token": self._spelling(self.bos_token_id),
            "eos_token": self._spelling(self.eos_token_id),
            "unk_token": self._spelling(self.unknown_token_id),
            "pad_token": self._spelling(self.padding_token_id),
        }
        return {
            "tokenizer.json": self._tokenizer().to_str(),
            "tokenizer_config.json": json.dumps(named | {"chat_template": chat_template}),
        }

    def _tokenizer(self) -> tokenizers.Tokenizer:
        if self.model not in ("gpt2", "llama"):
            raise ValueError(f"tokenizer {self.model!r:.40} is not supported")
        tokenizer, usually_bos = self._byte_level() if self.model == "gpt2" else self._pieces()
        for kind in (_UNKNOWN, _CONTROL, _USER_DEFINED):
            special = kind != _USER_DEFINED
            added = self._of_type(kind).values()
            tokenizer.add_tokens([AddedToken(t, special=special, normalized=False) for t in added])
        bos = self._spelling(self.bos_token_id)
        if bos and (usually_bos if self.add_bos_token is None else self.add_bos_token):
            first = {"id": "bos", "ids": [self.bos_token_id], "tokens": [bos]}
            tokenizer.post_processor = processors.TemplateProcessing("bos $A", None, [first])
        return tokenizer

    def _byte_level(self) -> tuple[tokenizers.Tokenizer, bool]:
        if not (splitting := _SPLITTINGS.get(self.pre or "")):
            raise ValueError(
                f"pre-tokenizer {self.pre!r:.40} is not supported; supported are "
                + ", ".join(_SPLITTINGS)
            )
        merges = [merge.partition(" ")[::2] for merge in self.merges]
        tokenizer = self._bpe(merges, ignore_merges=splitting.whole_words)
        pattern = splitting.pattern
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                *([pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitting.then_as_gpt2),
            ]
        )
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer, splitting.whole_words

    def _pieces(self) -> tuple[tokenizers.Tokenizer, bool]:
        """SentencePiece joins the neighbours that make the piece with the highest score."""
        pieces, known = self._of_type(_NORMAL), set(self.tokens)
        ranked = sorted(pieces, key=lambda id_: -self.scores[id_] if self.scores else 0)
        merges = [
            (piece[:cut], piece[cut:])
            for piece in map(pieces.__getitem__, ranked)
            for cut in range(1, min(len(piece), 256))
            if piece[:cut] in known and piece[cut:] in known
        ]
        unknown = self._spelling(self.unknown_token_id)
        tokenizer = self._bpe(merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        prefixed = self.add_space_prefix is not False
        tokenizer.normalizer = normalizers.Sequence(
            [*([normalizers.Prepend("▁")] if prefixed else []), normalizers.Replace(" ", "▁")]
        )
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(prefixed), 0)])
        return tokenizer, True

    def _bpe(self, merges: list[tuple[str, str]], **options: Any) -> tokenizers.Tokenizer:
        ids = {token: id_ for id_, token in reversed(list(enumerate(self.tokens)))}
        for left, right in merges:
            if not (left in ids and right in ids and left + right in ids):
                raise ValueError(f"its tokenizer merges {(left, right)!r:.60}, which are no tokens")
        return tokenizers.Tokenizer(BPE(ids, merges, **options))

    def _of_type(self, kind: int) -> dict[int, str]:
        types = self.token_type or [_NORMAL] * len(self.tokens)
        return {id_: self.tokens[id_] for id_, each in enumerate(types) if each == kind}

    def _spelling(self, id_: int | None) -> str | None:
        return self.tokens[id_] if id_ is not None and 0 <= id_ < len(self.tokens) else None
