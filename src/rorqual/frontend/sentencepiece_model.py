"""A folder's SentencePiece tokenizer.model, as the tokenizer.json that transformers would write."""

import base64
import json
from pathlib import Path
from typing import Annotated, Any

import msgspec

from rorqual.core.errors import StartupError
from rorqual.models.loaders.gguf.text import GgufTokenizer
from rorqual.util.files import read_object

Json = dict[str, Any]
TokenId = Annotated[int, msgspec.Meta(ge=0, lt=1 << 22)]

_CONTROL, _USER_DEFINED, _UNUSED = 3, 4, 5  # The types of pieces, which GGUF has taken over.
_UNIGRAM, _BPE = 1, 2


class _Added(msgspec.Struct):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _Settings(msgspec.Struct):
    """What tokenizer_config.json and special_tokens_map.json say of the ids."""

    added_tokens_decoder: dict[TokenId, _Added] = {}
    additional_special_tokens: list[str | _Added] = []
    extra_special_tokens: list[str | _Added] | dict[str, str | _Added] = []
    add_bos_token: bool = True
    add_prefix_space: bool | None = None
    legacy: bool = False  # A space is also put after each special token.


def convert(path: Path, named: dict[str, str]) -> tuple[str, dict[str, str]]:
    """Give the JSON, and the `named` special tokens with those that only the model names."""
    model, (settings, added) = _read_model(path), _read_settings(path.parent)
    trainer = model.trainer_spec
    tokens, types, scores = (
        [getattr(piece, field) for piece in model.pieces] for field in ("piece", "type", "score")
    )
    own = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
    named = {name: tokens[id_] for name, id_ in own.items() if 0 <= id_ < len(tokens)} | named
    extra = settings.extra_special_tokens
    listed = [
        *settings.additional_special_tokens,
        *(extra.values() if isinstance(extra, dict) else extra),
    ]
    special = [*named.values(), *(getattr(each, "content", each) for each in listed)]

    def put(id_: int, content: str, kind: int) -> None:
        for unused in range(len(tokens), id_ + 1):
            tokens.append(f"<unused {unused}>")
            types.append(_UNUSED)
            scores.append(0)
        tokens[id_], types[id_] = content, kind

    for id_, token in added.items():
        was_control = id_ < len(types) and types[id_] == _CONTROL
        put(id_, token.content, _CONTROL if token.special or was_control else _USER_DEFINED)
    for content in map(str, special):
        put(tokens.index(content) if content in tokens else len(tokens), content, _CONTROL)
    prefixed = model.normalizer_spec.add_dummy_prefix and settings.add_prefix_space is not False
    vocabulary = GgufTokenizer(
        model="llama",
        tokens=tokens,
        token_type=types,
        scores=scores,
        bos_token_id=tokens.index(named["bos_token"]) if "bos_token" in named else None,
        unknown_token_id=trainer.unk_id,
        add_bos_token=settings.add_bos_token,
        add_space_prefix=prefixed,
    )
    spec: Json = json.loads(vocabulary.files(None)["tokenizer.json"])
    scheme = "never" if not prefixed else "always" if settings.legacy else "first"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    spec.update(normalizer=_normalizer(model.normalizer_spec, prefixed), pre_tokenizer=spaces)
    if trainer.model_type == _UNIGRAM:
        spec["model"] = {
            "type": "Unigram",
            "unk_id": trainer.unk_id,
            "vocab": list(zip(tokens, scores, strict=True)),
            "byte_fallback": trainer.byte_fallback,
        }
    for entry in spec["added_tokens"]:
        if given := added.get(entry["id"]):
            entry.update(lstrip=given.lstrip, rstrip=given.rstrip, single_word=given.single_word)
    return json.dumps(spec), named


def _read_model(path: Path) -> Any:
    from google.protobuf.message import DecodeError  # Few models come without a tokenizer.json.
    from sentencepiece import sentencepiece_model_pb2 as schema

    try:
        model = vars(schema)["ModelProto"].FromString(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        model = None
    if not model or not model.pieces or not model.HasField("trainer_spec"):
        raise StartupError(
            f"{path} is not a whole SentencePiece model, and there is no tokenizer.json"
        )
    trainer = model.trainer_spec
    if trainer.model_type not in (_UNIGRAM, _BPE) or trainer.treat_whitespace_as_suffix:
        raise StartupError(f"{path}: only BPE and unigram models with leading spaces are supported")
    return model


def _read_settings(folder: Path) -> tuple[_Settings, dict[int, _Added]]:
    """Give the settings, and the tokens that were added to the model's, by their ids."""
    given = read_object(folder / "special_tokens_map.json")
    given |= {
        k: v for k, v in read_object(folder / "tokenizer_config.json").items() if v is not None
    }
    try:
        settings = msgspec.convert(given, _Settings, strict=False, str_keys=True)
        ids = msgspec.convert(read_object(folder / "added_tokens.json"), dict[str, TokenId])
    except msgspec.ValidationError as error:
        raise StartupError(f"{folder}: the tokenizer's settings are damaged: {error}") from None
    added = {id_: _Added(content) for content, id_ in ids.items()} | settings.added_tokens_decoder
    return settings, dict(sorted(added.items()))


def _normalizer(spec: Any, prefixed: bool) -> Json | None:
    steps: list[Json] = []
    if spec.precompiled_charsmap:
        table = base64.b64encode(spec.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": table})
    if spec.remove_extra_whitespaces:
        # One leading space stays as the prefix, which Metaspace would not put after a cut.
        extra = r" +(?= |\z)" if prefixed else r"\A +| +(?= |\z)"
        steps.append({"type": "Replace", "pattern": {"Regex": extra}, "content": ""})
    return {"type": "Sequence", "normalizers": steps} if steps else None
