"""The calls in which tokenizers 1.0 differs from 0.23, the release that transformers asks for.

From 1.0 a `Tokenizer` is only a specification, which is compiled into the object that encodes.
Both releases read the tokenizer.json of checkpoints, but 1.0 writes a format that neither 0.23 nor
llguidance reads. So we make tokenizers from JSON, and never ask the library for it.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import tokenizers

Spec = Any  # A `tokenizers.Tokenizer`, for its components.
Compiled = Any  # It has encode, decode, token_to_id, id_to_token and get_vocab_size.

_COMPILES = hasattr(tokenizers.Tokenizer, "compile")


def compile_spec(spec: Spec) -> Compiled:
    """Make the object that encodes, without the truncation and padding left over from training."""
    if not _COMPILES:
        spec.no_truncation()
        spec.no_padding()
        return spec
    # Or one long text would take every core from the kernels.
    vars(tokenizers)["set_max_threads"](1)
    spec.truncation = spec.padding = None
    return spec.compile()


def encode(compiled: Compiled, text: str, *, add_special: bool = False) -> list[int]:
    """Give the ids of a text, while other threads run."""
    batch = compiled.encode_batch if _COMPILES else compiled.encode_batch_fast
    [encoding] = batch([text], add_special_tokens=add_special)
    return list(encoding.ids)


def added_tokens(compiled: Compiled) -> dict[int, tokenizers.AddedToken]:
    """Give the tokens that are looked for before the text is split, by their ids."""
    return dict(compiled.added_tokens if _COMPILES else compiled.get_added_tokens_decoder())


def with_normalizer(spec: Spec, normalizer: object) -> Spec:
    """Make a specification that shares this one's vocabulary and splitting, and adds no tokens."""
    twin: Spec = tokenizers.Tokenizer(spec.model)
    twin.normalizer, twin.pre_tokenizer = normalizer, spec.pre_tokenizer
    if _COMPILES:
        twin.piece_normalizer = spec.piece_normalizer
    return twin


def describe(component: Any) -> dict[str, Any]:
    """Give a decoder or a normalizer as the JSON object that stands for it in tokenizer.json."""
    return dict(json.loads(component.__getstate__()))


def make_normalizer(description: Mapping[str, Any]) -> Callable[[str], str]:
    """Make a function of a normalizer's JSON.

    From 1.0 a normalizer only runs inside a tokenizer, so it gets one whose ids are bytes.
    """
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
    source = json.dumps({"version": "1.0", "normalizer": description, "model": model})
    compiled = compile_spec(tokenizers.Tokenizer.from_str(source))
    return lambda text: bytes(encode(compiled, text)).decode()
