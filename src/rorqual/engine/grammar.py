"""Grammars, which decide the tokens that may come next. llguidance does the matching."""

import asyncio
import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from rorqual.errors import EngineError, RequestError
from rorqual.request import Request, Scope

_CACHED = 64
_COMPILERS = 2
_LIMITS = LLParserLimits(verbose_errors=False)  # The long form quotes the reply.


@dataclass(frozen=True, slots=True)
class Vocabulary:
    read: Callable[[], str]  # Gives the tokenizer.json. It is called for the first grammar.
    end_token: int | None = None  # None leaves llguidance to find it by its name.


class _Bits:
    def __init__(self, data: bytes, count: int) -> None:
        length = -(-count // 8)
        self._data = bytearray(data[:length].ljust(length, b"\0"))
        self._data[-1] &= 0xFF >> -count % 8

    def __getitem__(self, index: int) -> bool:
        return bool(self._data[index // 8] >> index % 8 & 1)

    def __setitem__(self, index: int, value: bool) -> None:
        self._data[index // 8] ^= (self[index] != value) << index % 8

    def __bytes__(self) -> bytes:
        """Empty if no bit is set."""
        return b"" if self._data == bytes(len(self._data)) else bytes(self._data)


class Constraint:
    """One reply's place in its grammar. `size` is the model's vocabulary, not the tokenizer's."""

    def __init__(
        self, matcher: LLMatcher, tokenizer: LLTokenizer, stops: frozenset[int], size: int
    ) -> None:
        self._matcher, self._size = matcher, size
        self._tokens, end = tokenizer.vocab_size, tokenizer.eos_token
        self._ends = [end] if end < size else []
        self._stops = [token for token in stops if 0 <= token < size]

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)  # The next mask reports a failure.

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        return list(takewhile(self._size.__gt__, self._matcher.compute_ff_tokens()))

    def allows(self, tokens: list[int]) -> int:
        """How many of these may come next."""
        known = list(takewhile(self._tokens.__gt__, tokens))
        return self._matcher.validate_tokens(known)

    def masks(self, drafts: Sequence[int]) -> Iterator[bytes | EngineError]:
        """The mask here, then after each draft, for as long as the drafts can be drawn."""
        place = self
        try:
            yield (mask := place.mask())
            for draft in drafts:
                if not mask or not mask[draft // 8] >> draft % 8 & 1:
                    return
                if place is self:
                    place = copy.copy(self)
                    place._matcher = self._matcher.deep_copy()
                place.take(draft)
                yield (mask := place.mask())
        except EngineError as error:
            yield error

    def mask(self) -> bytes:
        """Empty if the grammar is complete and there is no stop token to say so."""
        allowed = _Bits(self._matcher.compute_bitmask(), self._size)
        if self._matcher.is_error():
            raise EngineError(f"the grammar failed: {_reason(self._matcher)}")
        complete = self._matcher.is_accepting()
        for token in self._ends if complete else ():
            allowed[token] = False  # Only the request says which tokens stop it.
        for token in self._stops:
            allowed[token] = complete or (allowed[token] and self._completes(token))
        if not (mask := bytes(allowed)) and not complete:
            raise EngineError("the grammar failed: it can only go on with a stop token")
        return mask

    def _completes(self, token: int) -> bool:
        trial = self._matcher.deep_copy()
        return trial.consume_token(token) and trial.is_accepting()


class Grammars:
    """Compiles on its own threads, and keeps the grammars that were last used."""

    def __init__(self, vocabulary: Vocabulary | None, vocab_size: int) -> None:
        self._vocabulary, self._vocab_size = vocabulary, vocab_size
        self._compilers = ThreadPoolExecutor(_COMPILERS, "rorqual-grammar")
        self._compiled = lru_cache(_CACHED)(self._compile)
        self._loading = threading.Lock()
        self._loaded: LLTokenizer | None = None

    async def constrain(self, request: Request) -> Constraint | None:
        if request.grammar is None:
            return None
        return await asyncio.wrap_future(self._compilers.submit(self.start, request))

    def start(self, request: Request) -> Constraint:
        """The request's grammar, after its output so far."""
        matcher = self._compiled(request.scope, request.grammar).deep_copy()
        output = list(request.output)
        if output and output[-1] in request.stop_tokens:
            output.pop()
        if output and not matcher.consume_tokens(output):
            raise RequestError(f"output does not follow the grammar: {_reason(matcher)}", "output")
        return Constraint(matcher, self._tokenizer(), request.stop_tokens, self._vocab_size)

    def _compile(self, scope: Scope, grammar: str) -> LLMatcher:
        """Cached by scope, or the time taken would tell one tenant of another's schemas."""
        matcher = LLMatcher(self._tokenizer(), grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Only this shows that a grammar matches nothing at all.
        if matcher.is_error():
            raise RequestError(f"the grammar cannot be enforced: {_reason(matcher)}", "grammar")
        return matcher

    def _tokenizer(self) -> LLTokenizer:
        with self._loading:
            if self._loaded is None:
                self._loaded = _load(self._vocabulary)
            return self._loaded


def _load(vocabulary: Vocabulary | None) -> LLTokenizer:
    if vocabulary is None:
        raise RequestError("a grammar needs a tokenizer, and this engine has none", "grammar")
    try:
        return LLTokenizer(vocabulary.read(), eos_token=vocabulary.end_token)
    except ValueError as error:
        cause = _first_line(str(error))
        raise RequestError(
            f"grammars do not work with this tokenizer: {cause}", "grammar"
        ) from None


def _reason(matcher: LLMatcher) -> str:
    reason = _first_line(matcher.get_error())
    return "nothing can match it" if reason == "NoExtensionBias" else reason


def _first_line(text: str) -> str:
    return text.partition("\n")[0][:300]
