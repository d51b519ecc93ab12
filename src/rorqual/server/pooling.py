"""Reads and answers /v1/embeddings, in OpenAI's shape, and /v1/rerank, in Cohere's and Jina's."""

import base64
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from rorqual.core.errors import RequestError
from rorqual.frontend.pipeline import Pipeline
from rorqual.frontend.pooling import (
    Embedding,
    Input,
    Pooling,
    PoolingSettings,
    Reranking,
    Vector,
)
from rorqual.server.common.encoding import Json, encode
from rorqual.server.parsing import JsonBody, parse
from rorqual.util.cancellation import checkpoint

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"


class PoolingCall(NamedTuple):
    """A parsed request: its work, and what writes its answer from the results."""

    pooling: Pooling
    write: Callable[[Sequence[Vector]], bytes]


PoolingParser = Callable[[Pipeline, str, JsonBody], PoolingCall]  # It takes an id and the body.


class PoolingBody(msgspec.Struct, kw_only=True):
    """The fields of both routes, which `LLM` takes as keywords."""

    instruction: str | None = None
    prompt_name: str | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # vLLM's. -1 is the context.
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None

    def settings(self, limited: bool, dimensions: int | None = None) -> PoolingSettings:
        if (most := self.truncate_prompt_tokens) == 0:
            field = "truncate_prompt_tokens"
            raise RequestError(f"{field} must be above 0, or -1 for the whole context", field)
        return PoolingSettings(
            prompt=self.instruction,
            prompt_name=self.prompt_name,
            truncate=bool(self.truncate or most),
            max_tokens=None if most == -1 else most,
            dimensions=dimensions,
            cache_salt=self.cache_salt,
            limited=limited,
        )


class EmbeddingsBody(PoolingBody, kw_only=True):
    input: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] | None = None

    def prepare(self, pipeline: Pipeline, request_id: str, limited: bool = True) -> Embedding:
        return Embedding.prepare(
            pipeline, request_id, self._inputs(), self.settings(limited, self.dimensions)
        )

    def _inputs(self) -> Sequence[Input]:
        if isinstance(self.input, str):
            return [self.input]
        ids = [each for each in self.input if isinstance(each, int)]
        others = [each for each in self.input if not isinstance(each, int)]
        if ids and others:
            raise RequestError("input mixes single token ids with texts or lists", "input")
        return others or [ids]


class Document(msgspec.Struct):
    text: str


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(min_length=1)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool | None = None

    def prepare(self, pipeline: Pipeline, request_id: str, limited: bool = True) -> Reranking:
        return Reranking.prepare(
            pipeline, request_id, self.query, self.texts(), self.settings(limited)
        )

    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]


def parse_embeddings(pipeline: Pipeline, request_id: str, data: JsonBody) -> PoolingCall:
    pipeline.require("embed")
    body = parse(data, EmbeddingsBody)
    call, as_base64 = body.prepare(pipeline, request_id), body.encoding_format == "base64"

    def item(index: int, result: Vector) -> msgspec.Raw:
        checkpoint()  # One by one, since all at once could hold the GIL for a second.
        vector = call.finish(result)
        shown = base64.b64encode(vector.tobytes()).decode() if as_base64 else vector.tolist()
        return msgspec.Raw(encode({"object": "embedding", "index": index, "embedding": shown}))

    def write(results: Sequence[Vector]) -> bytes:
        data = [item(index, result) for index, result in enumerate(results)]
        return encode({"object": "list", "data": data} | _about(pipeline, call.pooling))

    return PoolingCall(call.pooling, write)


def parse_rerank(pipeline: Pipeline, request_id: str, data: JsonBody) -> PoolingCall:
    pipeline.require("rerank")
    body = parse(data, RerankBody)
    call, texts = body.prepare(pipeline, request_id), body.texts()

    def item(index: int, score: float) -> Json:
        shown = {"document": {"text": texts[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": score} | shown

    def write(results: Sequence[Vector]) -> bytes:
        ranked = [item(*each) for each in call.ranking(results, body.top_n)]
        answer = {"id": f"rerank-{request_id}", "object": "list", "results": ranked}
        return encode(answer | _about(pipeline, call.pooling))

    return PoolingCall(call.pooling, write)


def _about(pipeline: Pipeline, pooling: Pooling) -> Json:
    usage = pooling.usage()
    return {
        "model": pipeline.model_name,
        "system_fingerprint": pipeline.service.info.numerics_id,
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "total_tokens": usage.prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
    }
