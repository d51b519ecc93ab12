"""Parses the fields that every generating route spells alike, and llama.cpp's names for them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta

from rorqual.core.errors import RequestError, StartupError, UnsupportedError
from rorqual.core.request import BANNED, MAX_BIAS, SAMPLING_FIELDS
from rorqual.frontend.pipeline import Pipeline
from rorqual.frontend.settings import MAX_STOPS, Settings
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.server.common.logprobs import Alternatives
from rorqual.server.common.unsupported import UnsupportedFields
from rorqual.util.units import parse_duration

MAX_LOGIT_BIASES = 4096
MAX_REPLIES = 256  # To one call: n times the number of prompts.

Limit = Annotated[int, Meta(ge=-1)]  # Of tokens, where -1 is none.
Replies = Annotated[int, Meta(ge=1, le=MAX_REPLIES)]
Bias = Annotated[float, Meta(ge=-MAX_BIAS, le=MAX_BIAS)] | bool
Phrase = Annotated[str, Meta(max_length=1024)]
Biases = (
    Annotated[dict[Phrase, Bias], Meta(max_length=MAX_LOGIT_BIASES)]
    | Annotated[list[tuple[int | Phrase, Bias]], Meta(max_length=MAX_LOGIT_BIASES)]
)

_ID = re.compile(r"-?[0-9]+")
_NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
# The samplers that llama.cpp and we both have, by its letters, each with what turns it off.
_SAMPLERS: dict[str, dict[str, float]] = {
    "e": _NO_PENALTIES,
    "k": {"top_k": 0},
    "p": {"top_p": 1.0},
    "m": {"min_p": 0.0},
    "t": {"temperature": 1.0},
}
_LETTERS = {"penalties": "e", "topk": "k", "topp": "p", "nucleus": "p", "minp": "m"}
_LETTERS |= {"temperature": "t", "temp": "t"}
_ORDERS = re.compile("e?t?k?p?m?|e?k?p?m?t?")  # Ours, and llama.cpp's default.


class PromptCacheOptions(msgspec.Struct):
    ttl: str | None = None
    prewarm: bool | None = None


if TYPE_CHECKING:
    _SamplingFields = UnsupportedFields
else:
    _SamplingFields = msgspec.defstruct(
        "_SamplingFields",
        [(name, each.type | None, None) for name, each in SAMPLING_FIELDS.items()],
        bases=(UnsupportedFields,),
        kw_only=True,
    )


class SamplingBody(_SamplingFields, kw_only=True):
    """These are the fields of every generating route. Null is the default; others are ignored."""

    stream: bool | None = None
    n: Replies | None = None
    max_tokens: Limit | None = None
    stop: str | list[str] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOPS)] | None = None
    logit_bias: Biases | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: PromptCacheOptions | None = None
    # The rest are llama.cpp's.
    n_cmpl: Replies | None = None
    n_predict: Annotated[int, Meta(ge=-2)] | None = None  # -2 is the rest of the context too.
    n_probs: Alternatives | None = None
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    repeat_last_n: Limit | None = None
    samplers: Annotated[list[str], Meta(max_length=64)] | Phrase | None = None

    @property
    def prewarm(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def settings(
        self, pipeline: Pipeline, max_tokens: int | None, several: bool = False, **more: Any
    ) -> Settings:
        """Make the settings. `max_tokens` is the API's own limit, and `several` that it has `n`."""
        self.refuse_unsupported()
        if self.prompt_cache_options:
            check_ttl("prompt_cache_options.ttl", self.prompt_cache_options.ttl)
        if (n := self.n_cmpl or self.n or 1) > 1 and not several:
            raise UnsupportedError("n_cmpl" if self.n_cmpl else "n", "several replies in this API")
        limits = [each for each in (max_tokens, self.n_predict) if each is not None and each >= 0]
        return Settings(
            n=n,
            max_tokens=0 if self.prewarm else min(limits, default=None),
            stop=self.stop,
            stop_tokens=self._stop_tokens(pipeline.service.info.vocab_size),
            ignore_eos=self.ignore_eos,
            sampling=self._sampling(pipeline),
            cache_salt=self.cache_salt,
            retention=retention_seconds("prompt_cache_retention", self.prompt_cache_retention),
            **more,
        )

    def _stop_tokens(self, vocab_size: int) -> frozenset[int]:
        if not all(0 <= token < vocab_size for token in self.stop_token_ids or ()):
            message = f"stop_token_ids must be ids from 0 to {vocab_size - 1}"
            raise RequestError(message, "stop_token_ids")
        return frozenset(self.stop_token_ids or ())

    def _sampling(self, pipeline: Pipeline) -> dict[str, Any]:
        sampling = {name: getattr(self, name) for name in SAMPLING_FIELDS}
        if self.logit_bias is not None:
            given = self.logit_bias
            pairs = given if isinstance(given, list) else map(_with_id, given.items())
            sampling["logit_bias"] = _biases(pairs, pipeline.processor.tokenizer)
        if sampling["seed"] == -1:  # llama.cpp's and vLLM's way to ask for a random one.
            sampling["seed"] = None
        if sampling["repetition_penalty"] is None:
            sampling["repetition_penalty"] = self.repeat_penalty
        if self.samplers is not None:
            sampling |= _without_others(self.samplers)
        if self.repeat_last_n == 0:
            sampling |= _NO_PENALTIES
        elif 0 < (self.repeat_last_n or 0) < pipeline.service.info.max_context:
            penalties = {name: sampling[name] for name in _NO_PENALTIES}
            if pipeline.processor.defaults.sampling_with(penalties).penalises:
                raise UnsupportedError("repeat_last_n", "penalties over a window; give -1 or 0")
        return sampling


def _with_id(pair: tuple[str, float]) -> tuple[int | str, float]:
    """Read a key of `logit_bias` as a token id, if it is a number."""
    return (int(pair[0]), pair[1]) if _ID.fullmatch(pair[0]) else pair


def _biases(pairs: Iterable[tuple[int | str, float]], tokenizer: Tokenizer) -> dict[int, float]:
    """Add up the biases of each token. A text stands for all its tokens, and false bans them."""
    sums, banned, count = defaultdict[int, float](float), set[int](), 0
    for key, bias in pairs:
        if bias is True:
            raise RequestError("logit_bias takes numbers, or false to ban a token", "logit_bias")
        tokens = [key] if isinstance(key, int) else tokenizer.encode(key)
        if (count := count + len(tokens)) > MAX_LOGIT_BIASES:
            raise RequestError(f"logit_bias takes at most {MAX_LOGIT_BIASES} tokens", "logit_bias")
        banned.update(tokens if bias is False else ())
        for token in tokens:
            sums[token] += bias
    clamped = {token: max(-MAX_BIAS, min(total, MAX_BIAS)) for token, total in sums.items()}
    return clamped | dict.fromkeys(banned, BANNED)


def _without_others(samplers: list[str] | str) -> dict[str, float]:
    """Turn off the samplers that a chain leaves out. It is given by their names, or letters."""
    if not isinstance(samplers, str):
        samplers = "".join(_LETTERS.get(re.sub("[-_]", "", name), "") for name in samplers)
    if not _ORDERS.fullmatch(chain := "".join(filter(_SAMPLERS.__contains__, samplers))):
        raise UnsupportedError("samplers", "samplers in another order than the usual")
    return {
        k: v for letter, off in _SAMPLERS.items() if letter not in chain for k, v in off.items()
    }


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
