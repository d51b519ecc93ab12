"""Chat Completions and Completions both answer with an envelope around a list of choices."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from rorqual.frontend.generation import Generation
from rorqual.frontend.pipeline import Pipeline
from rorqual.frontend.reply import Delta
from rorqual.frontend.settings import Settings
from rorqual.server.adapter import ApiAdapter
from rorqual.server.common.encoding import Json, data_event, encode
from rorqual.server.common.logprobs import MAX_LOGPROBS
from rorqual.server.common.sampling import SamplingBody
from rorqual.server.errors import Failure, openai_error


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ChoicesBody(SamplingBody, kw_only=True):
    stream_options: StreamOptions | None = None

    def choices_settings(
        self, pipeline: Pipeline, max_tokens: int | None, logprobs: int | None, **more: Any
    ) -> Settings:
        return self.settings(
            pipeline,
            max_tokens,
            several=True,
            logprobs=self.n_probs or logprobs,
            max_unread_logprobs=MAX_LOGPROBS,
            **more,
        )


@dataclass(eq=False, repr=False)
class ChoicesAdapter(ApiAdapter):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    pipeline: Pipeline
    request_id: str
    body: ChoicesBody
    settings: Settings
    generation: Generation

    def __post_init__(self) -> None:
        self.streamed, options = bool(self.body.stream), self.body.stream_options
        self.tokenizer = self.pipeline.processor.tokenizer
        self._usage_asked = options.include_usage if options else None
        self._unfinished = len(self.generation.replies)
        self._envelope: Json = {
            "id": f"{self.id_prefix}-{self.request_id}",
            "object": self.chunk_object if self.streamed else self.whole_object,
            "created": int(time.time()),
            "model": self.pipeline.model_name,
            "system_fingerprint": self.pipeline.service.info.numerics_id,
        }
        if self._usage_asked:
            self._envelope["usage"] = None

    @abstractmethod
    def choice(self, delta: Delta) -> Json: ...

    def whole(self, replies: Sequence[Delta]) -> Iterator[bytes]:
        yield encode(self._envelope | {"usage": self._usage()})[:-1] + b',"choices":['
        for number, reply in enumerate(replies):
            yield (b"," if number else b"") + encode(self.choice(reply))
        yield b"]}"

    def work(self, delta: Delta) -> int:
        return (len(delta.tokens) + len(delta.prompt_scores)) * (1 + (self.settings.logprobs or 0))

    def events(self, deltas: Sequence[Delta]) -> bytes:
        return b"".join([data_event(self._chunk(delta)) for delta in deltas])

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    def closing(self, failure: Failure | None) -> bytes:
        last = b""
        if failure:
            last = data_event(openai_error(failure))
        elif self._usage_asked:
            last = data_event(self._envelope | {"choices": [], "usage": self._usage()})
        return last + b"data: [DONE]\n\n"

    def _chunk(self, delta: Delta) -> Json:
        chunk = self._envelope | {"choices": [self.choice(delta)]}
        self._unfinished -= delta.finish is not None
        # A client that did not ask for usage may not survive a chunk without choices.
        if not self._unfinished and self._usage_asked is None:
            chunk["usage"] = self._usage()
        return chunk

    def _usage(self) -> Json:
        usage = self.generation.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "prompt_cache_hit_tokens": usage.cached_tokens,
            "prompt_cache_miss_tokens": usage.prompt_tokens - usage.cached_tokens,
        }
