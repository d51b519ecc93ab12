"""Parses and answers llama.cpp's /infill, which editors call to complete code."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta

from rorqual.frontend.detokenizer import LineLimits
from rorqual.frontend.generation import Generation
from rorqual.frontend.infill import File, Infill
from rorqual.frontend.pipeline import Pipeline
from rorqual.frontend.reply import Delta
from rorqual.server.adapter import ApiAdapter, ParsedRequest
from rorqual.server.common.encoding import Json, data_event, encode
from rorqual.server.common.reasoning import BudgetFields
from rorqual.server.common.sampling import Phrase, SamplingBody
from rorqual.server.errors import Failure, openai_error
from rorqual.server.parsing import JsonBody, parse

MAX_FILES = 1024


class ExtraFile(msgspec.Struct):
    text: str
    filename: str | None = None


class InfillBody(SamplingBody, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[ExtraFile], Meta(max_length=MAX_FILES)] | None = None
    prompt: str | None = None  # What follows the prefix, up to the cursor.
    response_fields: Annotated[list[Phrase], Meta(max_length=64)] | None = None

    def infill(self) -> Infill:
        files = [File(each.filename or "untitled", each.text) for each in self.input_extra or ()]
        return Infill(self.input_prefix + (self.prompt or ""), self.input_suffix, files)

    def line_limits(self) -> LineLimits | None:
        indent, ms = max(self.n_indent or 0, 0), max(self.t_max_predict_ms or 0, 0)
        return LineLimits(indent, ms / 1000 or math.inf) if indent or ms else None


def parse_request(pipeline: Pipeline, request_id: str, data: JsonBody) -> ParsedRequest:
    body, shared = parse(data, InfillBody), parse(data, BudgetFields)
    pipeline.processor.require_infill("input_suffix")
    shared.refuse_budgets()
    # The other routes refuse these two.
    settings = msgspec.structs.replace(body, n_indent=None, t_max_predict_ms=None).settings(
        pipeline,
        body.max_tokens,
        several=True,
        format=shared.format(None, ""),
        line_limits=body.line_limits(),
    )
    if isinstance(body.samplers, list) and "infill" in body.samplers:
        # That sampler leaves only the few likeliest tokens, so its callers set no temperature.
        settings = replace(settings, sampling={**settings.sampling, "temperature": 0.0})
    adapter = partial(InfillAdapter, pipeline.model_name, body.response_fields, bool(body.stream))
    return ParsedRequest([body.infill()], settings, adapter)


@dataclass(eq=False, repr=False)
class InfillAdapter(ApiAdapter):
    model: str
    response_fields: Sequence[str] | None
    streamed: bool
    generation: Generation
    _began: float = field(default_factory=time.monotonic)

    def whole(self, replies: Sequence[Delta]) -> Iterator[bytes]:
        results = [self._result(reply) for reply in replies]
        yield encode(results if len(results) > 1 else results[0])

    def events(self, deltas: Sequence[Delta]) -> bytes:
        events = []
        for delta in deltas:
            if delta.text:
                events.append({"index": delta.index, "content": delta.text, "stop": False})
            if delta.finish:
                events.append(self._result(replace(delta, parts=[])))
        return b"".join(map(data_event, events))

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    def closing(self, failure: Failure | None) -> bytes:
        return data_event(openai_error(failure)) if failure else b""

    def _result(self, delta: Delta) -> Json:
        reply = self.generation.replies[delta.index]
        prompt, cached = len(reply.request.prompt), reply.cached_tokens or 0
        prefill_seconds = (reply.first_token_at or time.monotonic()) - self._began
        decode_seconds = reply.last_token_at - reply.first_token_at
        at_limit = delta.finish == "length" or delta.stop_string == ""
        result = {
            "index": delta.index,
            "content": delta.text,
            "stop": True,
            "model": self.model,
            "stop_type": "limit" if at_limit else "word" if delta.stop_string else "eos",
            "stopping_word": delta.stop_string or "",
            "truncated": False,  # A prompt that is too long is refused.
            "tokens_evaluated": prompt,
            "tokens_predicted": reply.output_tokens,
            "tokens_cached": prompt + reply.output_tokens,  # Now, and not before the request.
            "timings": {
                "cache_n": cached,
                **_timing("prompt", prompt - cached, prefill_seconds),
                **_timing("predicted", reply.output_tokens, decode_seconds),
            },
        }
        return _selected(result, self.response_fields) if self.response_fields else result


def _timing(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }


def _selected(result: Json, paths: Sequence[str]) -> Json:
    """Keep the fields at these paths, such as `timings/prompt_n`, each under its whole path."""
    by_path = result | {f"timings/{name}": value for name, value in result["timings"].items()}
    return {path: by_path[path] for path in paths if path in by_path}
