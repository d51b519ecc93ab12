"""Merges what a caller asks for with the checkpoint's defaults, into engine requests."""

import copy
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from rorqual.core.errors import RequestError, StartupError
from rorqual.core.request import SAMPLING_FIELDS, Image, ReasoningBudget, Request, Sampling, Scope
from rorqual.frontend.conversation import Format
from rorqual.frontend.detokenizer import LineLimits
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.util.cancellation import checkpoint

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

_FROM_CHECKPOINT = [name for name, f in SAMPLING_FIELDS.items() if f.metadata.get("in_checkpoint")]


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """Settings are what a caller asks of its replies, in any API. `None` means the default."""

    sampling: Mapping[str, Any] = field(default_factory=dict)  # By the fields of `Sampling`.
    n: int = 1
    max_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    stop_tokens: frozenset[int] = frozenset()  # Beside the model's.
    line_limits: LineLimits | None = None
    ignore_eos: bool | None = None
    format: Format | None = None  # For raw prompts; a conversation has its own.
    logprobs: int | None = None
    score_prompt: bool = False
    max_unread_logprobs: float = math.inf  # The generation fails if more wait for their reader.
    cache_salt: str | None = None
    retention: float = math.inf  # At most.

    @classmethod
    def of(cls, **keywords: Any) -> Self:
        """Make settings from keywords, among which are the sampling parameters."""
        sampling = {name: keywords.pop(name) for name in SAMPLING_FIELDS if name in keywords}
        return cls(sampling=sampling, **keywords)

    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        if len(stops) > MAX_STOPS:
            raise RequestError(f"stop takes at most {MAX_STOPS} strings, not {len(stops)}", "stop")
        if not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in stops):
            raise RequestError(f"stop takes strings of up to {MAX_STOP_LENGTH} characters", "stop")
        return [stop for stop in stops if stop]


@dataclass(frozen=True, slots=True)
class Defaults:
    """These are the checkpoint's sampling parameters and stop tokens."""

    sampling: Sampling
    stop_tokens: frozenset[int]

    @classmethod
    def read(
        cls, generation_config: Mapping[str, Any], config: Mapping[str, Any], tokenizer: Tokenizer
    ) -> "Defaults":
        given = {name: generation_config.get(name) for name in _FROM_CHECKPOINT}
        if generation_config.get("do_sample") is False:
            given["temperature"] = 0.0
        try:
            sampling = _override(Sampling(), given)
        except RequestError as error:
            raise StartupError(f"generation_config.json: {error}") from None

        sources = (generation_config, config, config.get("text_config"))
        stated = (each.get("eos_token_id") for each in sources if isinstance(each, Mapping))
        eos = next((each for each in stated if each is not None), None)
        # Many chat models name their end-of-turn token only in the tokenizer's files.
        named = tokenizer.backend.token_to_id(tokenizer.named.get("eos_token", ""))
        ids = [
            id_ for id_ in (*(eos if isinstance(eos, list) else [eos]), named) if id_ is not None
        ]
        if not all(isinstance(id_, int) for id_ in ids):
            raise StartupError(f"eos_token_id must be a token id or a list of them, not {eos!r}")
        return cls(sampling, frozenset(ids))

    def sampling_with(self, given: Mapping[str, Any]) -> Sampling:
        """Give the parameters that take effect when a caller gives these."""
        return _override(self.sampling, dict(given))

    def requests(
        self,
        request_id: str,
        prompt: Sequence[int],
        settings: Settings,
        scope: Scope,
        retention: float,
        grammar: str | None = None,
        reasoning_budget: ReasoningBudget | None = None,
        images: Sequence[Image] = (),
        shared_prefix: int = 0,
        stable_prefix: int | None = None,
        more_ends: frozenset[int] = frozenset(),
    ) -> list[Request]:
        """Make one request for each of the prompt's `n` replies."""
        checkpoint()
        given = dict(settings.sampling)
        if given.get("seed") is None:
            given["seed"] = secrets.randbits(63)
        sampling = self.sampling_with(given)
        ends = frozenset() if settings.ignore_eos else self.stop_tokens | more_ends
        return [
            Request(
                id=request_id,
                prompt=prompt,
                images=images,
                shared_prefix=shared_prefix,
                stable_prefix=stable_prefix,
                sampling=_for_choice(sampling, choice),
                max_tokens=settings.max_tokens,
                stop_tokens=ends | settings.stop_tokens,
                grammar=grammar,
                reasoning_budget=reasoning_budget,
                logprobs=settings.logprobs,
                score_prompt=settings.score_prompt,
                scope=scope,
                retention=retention,
            )
            for choice in range(settings.n)
        ]


def _for_choice(sampling: Sampling, choice: int) -> Sampling:
    """Number a copy. Unlike `replace`, this does not check thousands of biases again."""
    sampling = copy.copy(sampling)
    object.__setattr__(sampling, "choice", choice)
    return sampling


def _override(sampling: Sampling, given: dict[str, Any]) -> Sampling:
    if given.get("top_k") == -1:  # vLLM's way to say "all".
        given = given | {"top_k": 0}
    return replace(sampling, **{name: value for name, value in given.items() if value is not None})
