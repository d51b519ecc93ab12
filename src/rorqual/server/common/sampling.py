"""The fields that every generating route spells alike."""

import math
from typing import Annotated

import msgspec
from msgspec import Meta

from rorqual.core.errors import RequestError, StartupError
from rorqual.frontend.settings import Settings
from rorqual.util.units import parse_duration

MAX_LOGIT_BIASES = 4096

Count = Annotated[int, Meta(ge=0)]


class PromptCacheOptions(msgspec.Struct):
    ttl: str | None = None
    prewarm: bool | None = None


class SamplingBody(msgspec.Struct, kw_only=True):
    """Null means the default everywhere. `model` is ignored, like every field not named."""

    stream: bool | None = None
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

    @property
    def prewarm(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def settings(self, max_tokens: int | None) -> Settings:
        if self.prompt_cache_options:
            check_ttl("prompt_cache_options.ttl", self.prompt_cache_options.ttl)
        return Settings(
            max_tokens=0 if self.prewarm else max_tokens,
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
            cache_salt=self.cache_salt,
            retention=retention_seconds("prompt_cache_retention", self.prompt_cache_retention),
        )


def check_ttl(field: str, ttl: str | None) -> None:
    """Refuse a malformed `ttl`. A sound one means "at least", and so never shortens retention."""
    retention_seconds(field, ttl)


def retention_seconds(field: str, retention: str | None) -> float:
    if retention in ("in_memory", "in-memory"):  # OpenAI's SDKs have spelled it both ways.
        return 0
    try:
        return math.inf if retention is None else parse_duration(field, retention)
    except StartupError:
        message = f"{field} must be in_memory or a time such as 30m or 24h, not {retention!r:.40}"
        raise RequestError(message, field) from None
