"""What the engine is asked to do, in token ids."""

import math
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, NamedTuple

import msgspec

from rorqual.core.errors import ContextOverflowError, RequestError

MAX_TOP_LOGPROBS = 20
MAX_BIAS = 100
BANNED = -1e9  # As a bias, it keeps a token out unless a grammar allows nothing else.
DEFAULT_TENANT = "default"  # Everyone, where there are no keys.


def _ranged(default: float, low: float, high: float, *, in_checkpoint: bool = False) -> Any:
    """Declare a sampling parameter, its range, and whether a checkpoint may give its default."""
    return field(default=default, metadata={"range": (low, high), "in_checkpoint": in_checkpoint})


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """These are the sampling parameters. The HTTP APIs and `LLM` take their fields from here.

    The steps apply in this order: repetition, presence and frequency penalties, bias, the
    grammar, temperature, top-k, top-p, min-p. The noise is a hash of (seed, choice, position,
    token id). The C++ bindings read the attributes by name.
    """

    temperature: float = _ranged(1.0, 0, 100, in_checkpoint=True)  # 0 takes the likeliest token.
    top_k: int = _ranged(0, 0, 2**63 - 1, in_checkpoint=True)  # 0 keeps all.
    top_p: float = _ranged(1.0, 0, 1, in_checkpoint=True)
    min_p: float = _ranged(0.0, 0, 1, in_checkpoint=True)
    # This one sees prompt and output, as in transformers.
    repetition_penalty: float = _ranged(1.0, 0.01, 100, in_checkpoint=True)
    presence_penalty: float = _ranged(0.0, -2, 2)  # These two see the output only, as at OpenAI.
    frequency_penalty: float = _ranged(0.0, -2, 2)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = _ranged(0, -(2**63), 2**64 - 1)
    choice: int = _ranged(0, 0, 2**31 - 1)  # Which of a prompt's `n` replies this is.

    def __post_init__(self) -> None:
        for each in fields(self):
            if "range" in each.metadata:
                _check_range(each.name, getattr(self, each.name), *each.metadata["range"])
            if each.type is int:
                _check_integer(each.name, getattr(self, each.name))
        for bias in self.logit_bias.values():
            if bias != BANNED:
                _check_range("logit_bias", bias, -MAX_BIAS, MAX_BIAS)

    @property
    def penalises(self) -> bool:
        """Whether the choice depends on the tokens so far."""
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


# Those that a caller may set, by name. The front end numbers the choices.
SAMPLING_FIELDS = {each.name: each for each in fields(Sampling) if each.name != "choice"}


class Scope(NamedTuple):
    """A scope is a tenant and a salt. Only requests of one scope share cached tokens."""

    tenant: str = DEFAULT_TENANT  # From the authenticated key, never from the request's body.
    salt: str = ""  # The caller's own division of its tenant.


@dataclass(frozen=True, slots=True, kw_only=True)
class Image:
    """This is a file that is known to decode. It stays a file until an encoder needs its pixels."""

    file: bytes = field(repr=False)
    coarse: bool = False  # It is shown in as few tokens as the model allows.
    digest: bytes  # Of those two.
    width: int  # When it is upright.
    height: int
    positions: Sequence[int] = field(default=(), repr=False)  # Of its rows in the prompt, rising.


Marker = Sequence[int | str]  # Control tokens, and text that any tokens may spell.


@dataclass(frozen=True, slots=True, kw_only=True)
class ReasoningBudget:
    """This limits the reasoning with which a reply begins, and says how its model marks that."""

    tokens: int  # The markers and the closing count too, as far as they fit.
    closings: Sequence[Sequence[int]]  # One is forced at the budget. The model chooses which.
    closers: Sequence[Marker]  # With any of these, the model ends its reasoning itself.
    opener: Marker = ()  # Empty if the prompt has opened the reasoning.
    reopener: Marker = ()  # Straight after a closer, this carries the reasoning on.


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """A request asks for one reply. Sent again with `output` filled in, it carries on."""

    id: str  # Shared by the requests of one call, which take one place in the queue.
    prompt: Sequence[int]
    images: Sequence[Image] = ()  # In the prompt's order.
    output: Sequence[int] = ()
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None  # Counts `output` too, and shrinks to fit the context.
    stop_tokens: frozenset[int] = frozenset()
    grammar: str | None = None  # All output must follow it. See `structured_output.compiler`.
    reasoning_budget: ReasoningBudget | None = None
    logprobs: int | None = None  # Report log-probabilities, with this many alternatives.
    score_prompt: bool = False  # Report the prompt's tokens too; none of it is then a hit.
    keep_logits: bool = False  # Attach the raw logits to every reported token.
    scope: Scope = field(default_factory=Scope)
    retention: float | None = None  # Idle seconds before the store drops it. None: its default.
    # Two hints, in tokens, at where later prompts will leave this one. Snapshots are taken there.
    shared_prefix: int = 0  # Other conversations begin with this much: the system text and tools.
    stable_prefix: int | None = None  # After the user's next message, the template keeps this much.

    @property
    def tenant(self) -> str:
        return self.scope.tenant

    @property
    def call(self) -> str:
        return self.id

    def most_tokens(self, max_context: int) -> int:
        """Give `max_tokens`, shrunk to fit this context."""
        room = max_context - len(self.prompt)
        return room if self.max_tokens is None else min(self.max_tokens, room)

    def check(self, vocab_size: int, max_context: int) -> None:
        """Raise `RequestError` unless a model of this size can serve the request."""
        if not self.prompt:
            raise RequestError("the prompt is empty", "prompt")
        if self.max_tokens is not None:
            _check_range("max_tokens", self.max_tokens, 0, math.inf)
            _check_integer("max_tokens", self.max_tokens)
        if self.logprobs is not None:
            _check_range("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS)
            _check_integer("logprobs", self.logprobs)
        if (length := len(self.prompt) + len(self.output)) > max_context:
            raise ContextOverflowError(length, max_context)
        _check_ids("prompt", self.prompt, vocab_size)
        _check_ids("output", self.output, vocab_size)
        _check_ids("logit_bias", list(self.sampling.logit_bias), vocab_size)
        for closing in self.reasoning_budget.closings if self.reasoning_budget else ():
            _check_ids("reasoning_budget", closing, vocab_size)
        edges = [-1, *(at for image in self.images for at in image.positions), len(self.prompt)]
        if not all(map(operator.lt, edges, edges[1:])):
            raise RequestError("the positions of images must rise, within the prompt", "images")


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not isinstance(value, int | float) or not low <= value <= high:  # NaN fails too.
        allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise RequestError(f"{name} must be {allowed}, not {value!r:.40}", name)


def _check_integer(name: str, value: object) -> None:
    if not isinstance(value, int):
        raise RequestError(f"{name} must be an integer, not {value!r:.40}", name)


def _check_ids(name: str, ids: Sequence[int], vocab_size: int) -> None:
    with suppress(msgspec.ValidationError):  # Several times quicker than the loop that says why.
        msgspec.convert(ids, list[Annotated[int, msgspec.Meta(ge=0, lt=vocab_size)]])
        return
    for token in ids:
        if not isinstance(token, int) or not 0 <= token < vocab_size:
            raise RequestError(
                f"{name} holds token id {token!r:.40}, but ids run from 0 to {vocab_size - 1}", name
            )
