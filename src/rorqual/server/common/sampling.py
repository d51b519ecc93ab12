"""Parses the fields that every generating route spells alike."""

import math
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta

from rorqual.core.errors import RequestError, StartupError
from rorqual.core.request import SAMPLING_FIELDS
from rorqual.frontend.settings import Settings
from rorqual.util.units import parse_duration

MAX_LOGIT_BIASES = 4096

Count = Annotated[int, Meta(ge=0)]


class PromptCacheOptions(msgspec.Struct):
    ttl: str | None = None
    prewarm: bool | None = None


if TYPE_CHECKING:
    _SamplingFields = msgspec.Struct
else:
    _SamplingFields = msgspec.defstruct(
        "_SamplingFields",
        [(name, each.type | None, None) for name, each in SAMPLING_FIELDS.items()],
        kw_only=True,
    )


class SamplingBody(_SamplingFields, kw_only=True):
    """These are the fields of every generating route. Null is the default; others are ignored."""

    stream: bool | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    logit_bias: Annotated[dict[int, float], Meta(max_length=MAX_LOGIT_BIASES)] | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: PromptCacheOptions | None = None

    @property
    def prewarm(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def settings(self, max_tokens: int | None, **more: Any) -> Settings:
        if self.prompt_cache_options:
            check_ttl("prompt_cache_options.ttl", self.prompt_cache_options.ttl)
        return Settings(
            max_tokens=0 if self.prewarm else max_tokens,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            sampling={name: getattr(self, name) for name in SAMPLING_FIELDS},
            cache_salt=self.cache_salt,
            retention=retention_seconds("prompt_cache_retention", self.prompt_cache_retention),
            **more,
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
