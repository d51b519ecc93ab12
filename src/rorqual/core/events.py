"""What a service reports about a request.

The order is `Accepted`, any number of `Prefilling`, `Prefilled`, a `Token` for each new token, and
`Finished`.
"""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, slots=True)
class Accepted:
    """The request is valid and has a place in the queue. It comes at once."""

    unenforced: tuple[str, ...] = ()  # Keywords of its schemas that its grammar leaves out.


@dataclass(frozen=True, slots=True)
class Token:
    """A token, with the model's raw log-probabilities if the request asked for them."""

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # (id, log-probability), likeliest first.
    logits: bytes | None = field(default=None, repr=False)  # float32, for `keep_logits`.


@dataclass(frozen=True, slots=True)
class Prefilling:
    """A step has taken on more of the prompt. It will be cached even if the request ends now."""

    cached_tokens: int
    done_tokens: int  # Of the prompt, the cached ones too.


@dataclass(frozen=True, slots=True)
class Prefilled:
    """The prompt has been computed or found."""

    cached_tokens: int  # Prompt tokens that were not computed for this request.
    scores: tuple[Token, ...] = ()  # For `score_prompt`: every prompt token but the first.
    # For `keep_logits` with no token to generate: the last token's, or a pooling model's result.
    logits: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class Finished:
    """The reply is complete.

    With "stop", its last `Token` was a stop token, or there are none and its grammar has ended.
    """

    reason: Literal["stop", "length"]


Event = Accepted | Prefilling | Prefilled | Token | Finished
