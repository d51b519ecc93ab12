"""A GGUF file's tokenizer and chat template, as the files that transformers would write."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from rorqual.models.loaders.gguf.header import Json
from rorqual.models.loaders.gguf.splitting import SPLITTINGS

# Raise it with any change to what is written here, since the files are cached.
VERSION = 5

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
# Files name one end token, but chat models also end a turn with these.
_ENDS = {
    "[EOT]",
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
}
_ENDS_IF_CONTROL = {"</s>", "<eos>"}  # Some vocabularies have them as ordinary text.
_GLM_ENDS = {"<|user|>", "<|observation|>"}  # Its turns end where the next begins.
# By architecture, the rule for a file that names none or "default", as old ones and Ollama's do.
_USUAL_RULES = {
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe", "qwen3next"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    **dict.fromkeys(("lfm2", "lfm2moe"), "lfm2"),
    "gpt-oss": "gpt-4o",
    "mistral3": "tekken",
}


class GgufTokenizer(msgspec.Struct, frozen=True, kw_only=True):
    """The settings under tokenizer.ggml."""

    model: str
    tokens: list[str]
    token_type: list[int] = []
    pre: str | None = None
    merges: list[str] = []
    scores: list[float] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eos_token_ids: list[int] = []
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_space_prefix: bool | None = None
    nfc: bool = msgspec.field(default=False, name="normalizer.nfc")

    @classmethod
    def read(cls, metadata: Mapping[str, Any]) -> "GgufTokenizer":
        """Read the settings. This and the other methods raise `ValueError` for bad ones."""
        prefix = "tokenizer.ggml."
        given = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
        try:
            stated = msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise ValueError(f"its tokenizer is incomplete or damaged: {error}") from None
        return msgspec.structs.replace(stated, **stated._corrections(metadata))

    def _corrections(self, metadata: Mapping[str, Any]) -> Json:
        """Give the original tokenizer's settings, where converters are known to write others."""
        architecture = str(metadata.get("general.architecture"))
        types, fixed = list(self.token_type), Json()
        for id_, token in enumerate(self.tokens if types else ()):
            if token in _ENDS:  # Such as <end_of_turn> in Google's own files of Gemma 3.
                types[id_] = _CONTROL
        if "gemma4" in (self.model, self.pre):
            # Its markers of calls and thoughts are written as ordinary added tokens.
            types = [_CONTROL if each == _USER_DEFINED else each for each in types]
            fixed = {"model": "gemma4", "add_bos_token": True}
        elif architecture == "gemma3" and self.add_space_prefix is None:
            fixed = {"add_space_prefix": False}
        elif self.model == "gpt2" and self.pre in (None, "", "default"):
            fixed = {"pre": self._usual_rule(architecture) or self.pre}
        elif self.pre == "refact" and metadata.get("granitemoe.context_length") == 2**17:
            fixed = {"pre": "gpt-2"}  # Granite 3.1, known by its context, keeps digits together.
        elif self.pre == "smaug-bpe" and architecture == "smollm3":
            # Smaug merges even a word that is a token.
            fixed = {"pre": "llama-bpe", "add_bos_token": bool(self.add_bos_token)}
        return fixed | {"token_type": types}

    def _usual_rule(self, architecture: str) -> str | None:
        if self._spelling(128009) == "<|eot_id|>":
            return "llama-bpe"
        return "glm4" if "[gMASK]" in self.tokens else _USUAL_RULES.get(architecture)

    def __post_init__(self) -> None:
        if {len(self.token_type), len(self.scores)} - {0, len(self.tokens)}:
            raise ValueError("the lists of tokens, types and scores differ in length")

    @property
    def end_ids(self) -> list[int]:
        named = (self.eos_token_id, self.eot_token_id, self.eom_token_id, *self.eos_token_ids)
        controls = self._of_type(_CONTROL)
        spellings = _ENDS | _ENDS_IF_CONTROL
        if "[gMASK]" in controls.values():
            spellings |= _GLM_ENDS
        if "<|return|>" in controls.values():  # In gpt-oss, it ends each part of a reply.
            spellings.remove("<|end|>")
        ends = {id_ for id_, token in controls.items() if token in spellings}
        return sorted(ends | {id_ for id_ in named if id_ is not None and self._spelling(id_)})

    def files(self, chat_template: object) -> dict[str, str]:
        named = {
            "bos_token": self._spelling(self.bos_token_id),
            "eos_token": self._spelling(self.eos_token_id),
            "unk_token": self._spelling(self.unknown_token_id),
            "pad_token": self._spelling(self.padding_token_id),
        }
        return {
            "tokenizer.json": msgspec.json.encode(self._tokenizer()).decode(),
            "tokenizer_config.json": json.dumps(named | {"chat_template": chat_template}),
        }

    def _tokenizer(self) -> Json:
        match self.model:
            case "gemma4":
                parts, usually_bos = self._pieces(self._stated_merges(), prefixed=False), True
            case "gpt2":
                parts, usually_bos = self._byte_level()
            case "llama":
                prefixed = self.add_space_prefix is not False
                parts, usually_bos = self._pieces(self._merges_by_score(), prefixed=prefixed), True
            case _:
                raise ValueError(f"tokenizer {self.model!r:.40} is not supported")
        bos = self._spelling(self.bos_token_id)
        if bos and (usually_bos if self.add_bos_token is None else self.add_bos_token):
            first, second = ({"Sequence": {"id": id_, "type_id": 0}} for id_ in "AB")
            parts["post_processor"] = {
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "bos", "type_id": 0}}, first],
                "pair": [first, second],
                "special_tokens": {
                    "bos": {"id": "bos", "ids": [self.bos_token_id], "tokens": [bos]}
                },
            }
        return {"version": "1.0", "added_tokens": self._added(parts["model"]["vocab"]), **parts}

    def _added(self, ids: Mapping[str, int]) -> list[Json]:
        is_special = {
            token: kind != _USER_DEFINED
            for kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            for token in self._of_type(kind).values()
            if token
        }
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return [
            {"id": ids[token], "content": token, "special": is_special[token], **flags}
            for token in sorted(is_special, key=ids.__getitem__)
        ]

    def _byte_level(self) -> tuple[Json, bool]:
        if not (splitting := SPLITTINGS.get(self.pre or "default")):
            raise ValueError(
                f"pre-tokenizer {self.pre!r:.40} is not supported; supported are "
                + ", ".join(SPLITTINGS)
            )
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        split: Json = {"type": "Split", "behavior": "Isolated", "invert": False}
        steps = [split | {"pattern": {"Regex": pattern}} for pattern in splitting.patterns]
        steps.append(to_bytes | {"use_regex": splitting.then_as_gpt2})
        return {
            "model": self._bpe(self._stated_merges(), ignore_merges=splitting.whole_words),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "normalizer": {"type": "NFC"} if self.nfc else None,
            "decoder": to_bytes,
        }, splitting.adds_bos

    def _stated_merges(self) -> list[tuple[str, str]]:
        return [merge.partition(" ")[::2] for merge in self.merges]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the piece with the highest score."""
        pieces, known = self._of_type(_NORMAL), set(self.tokens)
        ranked = sorted(pieces, key=lambda id_: -self.scores[id_] if self.scores else 0)
        return [
            (piece[:cut], piece[cut:])
            for piece in map(pieces.__getitem__, ranked)
            for cut in range(1, min(len(piece), 256))
            if piece[:cut] in known and piece[cut:] in known
        ]

    def _pieces(self, merges: list[tuple[str, str]], *, prefixed: bool) -> Json:
        unknown = self._spelling(self.unknown_token_id)
        prefix = [{"type": "Prepend", "prepend": "▁"}] if prefixed else []
        decoders = [
            _replace("▁", " "),
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": int(prefixed), "stop": 0},
        ]
        return {
            "model": self._bpe(merges, unk_token=unknown, fuse_unk=True, byte_fallback=True),
            "normalizer": {"type": "Sequence", "normalizers": [*prefix, _replace(" ", "▁")]},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _bpe(self, merges: list[tuple[str, str]], **options: Any) -> Json:
        ids = {token: id_ for id_, token in reversed(list(enumerate(self.tokens)))}
        for left, right in merges:
            if not (left in ids and right in ids and left + right in ids):
                raise ValueError(f"its tokenizer merges {(left, right)!r:.60}, which are no tokens")
        return {"type": "BPE", "vocab": ids, "merges": merges, **options}

    def _of_type(self, kind: int) -> dict[int, str]:
        types = self.token_type or [_NORMAL] * len(self.tokens)
        return {id_: self.tokens[id_] for id_, each in enumerate(types) if each == kind}

    def _spelling(self, id_: int | None) -> str | None:
        return self.tokens[id_] if id_ is not None and 0 <= id_ < len(self.tokens) else None


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
