"""What Chat Completions and Completions have in common."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from rorqual.api.failures import Failure, UnsupportedError
from rorqual.errors import RequestError, StartupError
from rorqual.prompt.pipeline import Pipeline, Prompt
from rorqual.prompt.reply import Delta
from rorqual.prompt.settings import Settings
from rorqual.request import MAX_TOP_LOGPROBS
from rorqual.sizes import parse_duration

MAX_REPLIES = 256  # To one call: n times the number of prompts.
MAX_LOGIT_BIASES = 4096

Json = dict[str, Any]
Count = Annotated[int, Meta(ge=0)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]

_encode = msgspec.json.Encoder().encode


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ResponseFormat(msgspec.Struct):
    type: str | None = None


class PromptCacheOptions(msgspec.Struct):
    ttl: str | None = None


class Body(msgspec.Struct, kw_only=True):
    """Null means the default everywhere. `model` is ignored, like every field not named here."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_REPLIES)] | None = None
    max_tokens: Count | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], Meta(max_length=MAX_LOGIT_BIASES)] | None = None
    seed: int | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: PromptCacheOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Json | None = None

    def settings(
        self, max_tokens: int | None, logprobs: int | None, score_prompt: bool = False
    ) -> Settings:
        """The arguments are what the two routes spell differently."""
        if self.response_format and self.response_format.type not in (None, "text"):
            raise UnsupportedError("response_format", "formats other than text")
        if self.structured_outputs:
            raise UnsupportedError("structured_outputs", "constrained output")
        return Settings(
            n=self.n or 1,
            max_tokens=max_tokens,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            logprobs=logprobs,
            score_prompt=score_prompt,
            cache_salt=self.cache_salt,
            retention=self._retention(),
        )

    def _retention(self) -> float:
        ttl = self.prompt_cache_options.ttl if self.prompt_cache_options else None
        return min(
            _seconds("prompt_cache_retention", self.prompt_cache_retention),
            _seconds("prompt_cache_options.ttl", ttl),
        )


class OpenAiExchange(ABC):
    """The envelope around a route's own kind of choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    heartbeat = b": keep-alive\n\n"

    def __init__(
        self,
        pipeline: Pipeline,
        call_id: str,
        body: Body,
        prompts: Sequence[Prompt],
        settings: Settings,
    ) -> None:
        if (replies := len(prompts) * settings.n) > MAX_REPLIES:
            raise RequestError(
                f"n times the number of prompts must be at most {MAX_REPLIES}, not {replies}",
                "prompt",
            )
        self.generation = pipeline.prepare(call_id, prompts, settings)
        self.streamed = bool(body.stream)
        self.tokenizer = pipeline.codec.tokenizer
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._envelope: Json = {
            "id": f"{self.id_prefix}-{call_id}",
            "object": self.chunk_object if self.streamed else self.whole_object,
            "created": int(time.time()),
            "model": pipeline.model_name,
            "system_fingerprint": pipeline.service.info.numerics_id,
        }
        if self._include_usage:
            self._envelope["usage"] = None

    @abstractmethod
    def choice(self, delta: Delta) -> Json: ...

    def whole(self, replies: Sequence[Delta]) -> bytes:
        choices = [self.choice(reply) for reply in replies]
        return _encode(self._envelope | {"choices": choices, "usage": self._usage()})

    def events(self, deltas: Sequence[Delta]) -> bytes:
        return b"".join([_event(self._envelope | {"choices": [self.choice(d)]}) for d in deltas])

    def closing(self, failure: Failure | None) -> bytes:
        last = b""
        if failure:
            last = _event(error_body(failure))
        elif self._include_usage:
            last = _event(self._envelope | {"choices": [], "usage": self._usage()})
        return last + b"data: [DONE]\n\n"

    def _usage(self) -> Json:
        usage = self.generation.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


def error_body(failure: Failure) -> Json:
    return {
        "error": {
            "message": failure.message,
            "type": "invalid_request_error" if failure.status < 500 else "server_error",
            "param": failure.field,
            "code": failure.code,
        }
    }


def finite(logprob: float | None) -> float:
    """JSON has no infinity; OpenAI writes -9999 for a token that cannot occur."""
    return logprob if logprob is not None and logprob > -9999.0 else -9999.0


def token_name(piece: bytes) -> str:
    """Part of a character is written as OpenAI writes it, which keeps such tokens distinct."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _seconds(field: str, retention: str | None) -> float:
    if retention in ("in_memory", "in-memory"):  # OpenAI's SDKs have spelled it both ways.
        return 0
    try:
        return math.inf if retention is None else parse_duration(field, retention)
    except StartupError:
        message = f"{field} must be in_memory or a time such as 30m or 24h, not {retention!r:.40}"
        raise RequestError(message, field) from None


def _event(data: Json) -> bytes:
    return b"data: %b\n\n" % _encode(data)
