"""Answers /tokenize and /detokenize, in vLLM's shapes."""

import msgspec

from rorqual.core.errors import RequestError
from rorqual.frontend.pipeline import Pipeline
from rorqual.server.chat_completions.request import ChatHistory
from rorqual.server.common.encoding import Json
from rorqual.server.common.logprobs import token_name
from rorqual.server.common.sampling import SamplingBody
from rorqual.server.parsing import JsonBody, parse


class TokenizeBody(msgspec.Struct):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(msgspec.Struct):
    tokens: list[int]


def tokenize(pipeline: Pipeline, data: JsonBody) -> Json:
    body, processor = parse(data, TokenizeBody), pipeline.processor
    if body.prompt is None:
        settings = parse(data, SamplingBody).settings(pipeline, None, several=True)
        ids = pipeline.tokenize(parse(data, ChatHistory).conversation(), settings)
    else:
        limit, add_special = pipeline.max_counted_tokens, body.add_special_tokens is not False
        ids = processor.encode_text(body.prompt, limit, add_special=add_special)
    pieces = processor.tokenizer.pieces
    return {
        "count": len(ids),
        "max_model_len": pipeline.service.info.max_context,
        "tokens": ids,
        "token_strs": [token_name(pieces[id_]) for id_ in ids] if body.return_token_strs else None,
    }


def detokenize(pipeline: Pipeline, data: JsonBody) -> Json:
    ids = parse(data, DetokenizeBody).tokens
    vocab_size = pipeline.service.info.vocab_size
    if len(ids) > (limit := pipeline.max_counted_tokens):
        raise RequestError(f"tokens takes at most {limit} ids, not {len(ids)}", "tokens")
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        raise RequestError(f"tokens must be ids from 0 to {vocab_size - 1}", "tokens")
    return {"prompt": pipeline.processor.tokenizer.decode(ids)}
