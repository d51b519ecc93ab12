"""/tokenize and /detokenize, in vLLM's shapes."""

import msgspec

from rorqual.api.chat_completions import History
from rorqual.api.parsing import parse
from rorqual.api.wire.choices import token_name
from rorqual.api.wire.encoding import Json
from rorqual.api.wire.sampling import SamplingBody
from rorqual.errors import RequestError
from rorqual.prompt.pipeline import Pipeline


class TokenizeBody(msgspec.Struct):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(msgspec.Struct):
    tokens: list[int]


def tokenize(pipeline: Pipeline, data: bytes) -> Json:
    body, codec = parse(data, TokenizeBody), pipeline.codec
    if body.prompt is None:
        settings = parse(data, SamplingBody).settings(None)
        ids = pipeline.tokenize(parse(data, History).conversation(), settings)
    else:
        add_special = body.add_special_tokens is not False
        ids = codec.encode_text(body.prompt, _most_tokens(pipeline), add_special=add_special)
    pieces = codec.tokenizer.pieces
    return {
        "count": len(ids),
        "max_model_len": pipeline.service.info.max_context,
        "tokens": ids,
        "token_strs": [token_name(pieces[id_]) for id_ in ids] if body.return_token_strs else None,
    }


def detokenize(pipeline: Pipeline, data: bytes) -> Json:
    ids = parse(data, DetokenizeBody).tokens
    vocab_size = pipeline.service.info.vocab_size
    if len(ids) > (limit := _most_tokens(pipeline)):
        raise RequestError(f"tokens takes at most {limit} ids, not {len(ids)}", "tokens")
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        raise RequestError(f"tokens must be ids from 0 to {vocab_size - 1}", "tokens")
    return {"prompt": pipeline.codec.tokenizer.decode(ids)}


def _most_tokens(pipeline: Pipeline) -> int:
    """Well beyond the context, since callers count tokens to learn how much to cut."""
    return max(2**18, 2 * pipeline.service.info.max_context)
