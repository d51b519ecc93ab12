"""One reply's place in its grammar, and the masks that follow from it."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from llguidance import LLMatcher, LLTokenizer

from rorqual.core.errors import RequestError
from rorqual.structured_output.compiler import reason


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
        """Give the bits, or nothing if none is set."""
        return b"" if self._data == bytes(len(self._data)) else bytes(self._data)


class Matcher:
    """llguidance's matcher, fitted to the request's stop tokens and the model's vocabulary."""

    def __init__(
        self, start: LLMatcher, tokenizer: LLTokenizer, stops: frozenset[int], vocab_size: int
    ) -> None:
        self._matcher, self._size = start.deep_copy(), vocab_size
        self._ends = [tokenizer.eos_token] if tokenizer.eos_token < vocab_size else []
        self._stops = [token for token in stops if 0 <= token < vocab_size]
        self._latest = b""

    def resume(self, output: list[int]) -> None:
        """Consume what the reply has already said."""
        if output and output[-1] in self._stops:
            output = output[:-1]
        if output and not self._matcher.consume_tokens(output):
            complaint = f"output does not follow the grammar: {reason(self._matcher.get_error())}"
            raise RequestError(complaint, "output")

    def advance(self, tokens: list[int]) -> None:
        for token in tokens:
            self._matcher.consume_token(token)  # The next mask reports a failure.

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        return list(takewhile(self._size.__gt__, self._matcher.compute_ff_tokens()))

    def mask(self) -> bytes:
        """The tokens that may come next. Empty if it is complete, with no stop token to say so."""
        self._latest = self._mask_of(self._matcher)
        return self._latest

    def preview(self, drafts: Sequence[int]) -> Iterator[bytes]:
        """The mask after each draft, for as long as the drafts can be sampled."""
        mask, trial = self._latest, self._matcher.deep_copy()
        for draft in drafts:
            if not mask or not mask[draft // 8] >> draft % 8 & 1:
                return
            trial.consume_token(draft)
            yield (mask := self._mask_of(trial))

    def _mask_of(self, matcher: LLMatcher) -> bytes:
        allowed = _Bits(matcher.compute_bitmask(), self._size)
        if matcher.is_error():
            raise RequestError(f"the grammar failed: {reason(matcher.get_error())}", "grammar")
        complete = matcher.is_accepting()
        for token in self._ends if complete else ():
            allowed[token] = False  # Only the request says which tokens stop it.
        for token in self._stops:
            allowed[token] = complete or (allowed[token] and _completes(matcher, token))
        if not (mask := bytes(allowed)) and not complete:
            raise RequestError("the grammar failed: it can only go on with a stop token", "grammar")
        return mask


def _completes(matcher: LLMatcher, token: int) -> bool:
    trial = matcher.deep_copy()
    return trial.consume_token(token) and trial.is_accepting()
