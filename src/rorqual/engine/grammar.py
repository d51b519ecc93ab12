"""Grammars, which decide the tokens that may come next. llguidance does the matching."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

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


class Constraint:
    """One reply's place in its grammar. Sets of tokens are integers, with a bit for each."""

    def __init__(self, matcher: LLMatcher, end: int, stops: frozenset[int], size: int) -> None:
        self._matcher, self._size = matcher, size
        self._stops = [token for token in stops if 0 <= token < size]
        self._known = (1 << size) - 1
        self._end = 1 << end

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)  # The next mask reports a failure.

    def mask(self) -> bytes:
        """Empty if the grammar is complete and there is no stop token to say so."""
        allowed = int.from_bytes(self._matcher.compute_bitmask(), "little") & self._known
        if self._matcher.is_error():
            raise EngineError(f"the grammar failed: {_reason(self._matcher)}")
        if complete := self._matcher.is_accepting():
            allowed &= ~self._end  # Only the request says which tokens stop it.
        for token in self._stops:
            if complete:
                allowed |= 1 << token
            elif allowed >> token & 1 and not self._completes(token):
                allowed ^= 1 << token
        if not allowed and not complete:
            raise EngineError("the grammar failed: it can only go on with a stop token")
        return allowed.to_bytes(-(-self._size // 8), "little") if allowed else b""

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
        end = self._tokenizer().eos_token
        return Constraint(matcher, end, request.stop_tokens, self._vocab_size)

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
