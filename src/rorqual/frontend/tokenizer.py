"""Turns text into token ids and back, as a checkpoint's tokenizer files define it."""

import json
import threading
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import tokenizers

from rorqual.core.errors import ContextOverflowError, RequestError, StartupError
from rorqual.frontend import sentencepiece_model, word_cuts
from rorqual.frontend.parallel import encode_each
from rorqual.frontend.pieces import Pieces
from rorqual.util.files import read_object, read_text
from rorqual.util.tokenizers_compat import Spec, added_tokens, compile_spec, encode

_SAMPLE = 2**16  # Characters; some 30 ms of work.
# Tokenising costs time and memory by the byte, but contexts and bills count tokens. So beyond its
# first bytes, a text must make a token of so many. English has 4 or 5, and Tamil about 10.
_FREE_BYTES = 2**18
_BYTES_PER_TOKEN = 16


class Tokenizer:
    """A tokenizer turns text into token ids and back. It is safe to share between threads."""

    def __init__(self, spec: Spec, named: dict[str, str], source: str | None = None) -> None:
        """`source` is the JSON that `spec` was read from."""
        self.spec = spec
        self.backend = compile_spec(spec)
        self.named = named  # Spellings by purpose: bos_token, eos_token and so on.
        self.added = added_tokens(self.backend)
        self.pieces = Pieces(self.backend, spec.decoder, self.added)
        self.special_ids = frozenset(id_ for id_, token in self.added.items() if token.special)
        self._source = source and source.encode()  # A string would be up to four times larger.
        self._one_long_text = threading.Lock()

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        named = {}
        for file in ("special_tokens_map.json", "tokenizer_config.json"):
            for name, token in read_object(folder / file).items():
                spelling = token.get("content") if isinstance(token, dict) else token
                if name.endswith("_token") and isinstance(spelling, str):
                    named[name] = spelling
        path, pieces = folder / "tokenizer.json", folder / "tokenizer.model"
        if pieces.exists() and not path.exists():
            source, named = sentencepiece_model.convert(path := pieces, named)
        else:
            source = read_text(path)
        try:
            return cls(tokenizers.Tokenizer.from_str(source), named, source)
        except StartupError:
            raise
        except Exception as error:  # The library raises nothing more specific.
            raise StartupError(f"{path} is damaged: {error}") from None

    def with_normalizer(self, description: object) -> "Tokenizer":
        """Make a copy with another normalizer, which is given as in tokenizer.json."""
        source = json.dumps(json.loads(self.to_json()) | {"normalizer": description})
        return Tokenizer(tokenizers.Tokenizer.from_str(source), self.named, source)

    def to_json(self) -> str:
        """Give the tokenizer.json, which is the same with every release of the library."""
        return self._source.decode() if self._source else str(self.spec.to_str())

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        """Tokenise a text. `add_special` adds what goes around a whole one, such as BOS."""
        try:
            size = len(text.encode())
        except UnicodeEncodeError:  # Half a surrogate pair becomes U+FFFD.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            size = len(text.encode())
        # The library may hold a hundred times a text's size, so long texts take turns.
        with self._one_long_text if size > _FREE_BYTES else nullcontext():
            if len(parts := word_cuts.cut(text)) == 1 or not self._can_cut:
                return encode(self.backend, text, add_special=add_special)
            pieces = encode_each(partial(encode, self.backend), parts)
        before, after = self._around if add_special else ([], [])
        return list(chain(before, *pieces, after))

    def decode(self, ids: Iterable[int]) -> str:
        """Decode a whole text, with its special tokens spelled out."""
        text = b"".join(self.pieces[id_] for id_ in ids).decode(errors="replace")
        return text.removeprefix(" ") if self.pieces.leading_space else text

    def refuse_enormous(self, text: str, limit: int) -> None:
        """Refuse a text far beyond `limit` tokens, or one that is far larger than its tokens.

        It is read a sample at a time, and no further than it takes to tell, since a text of many
        megabytes would take seconds and gigabytes. An overflow has an estimated count.
        """
        if excess := self._find_excess(text, limit):
            count, end = excess
            raise ContextOverflowError(count * len(text) // end, limit)

    def beginning(self, text: str, limit: int) -> str:
        """Cut an enormous text well after `limit` tokens, or refuse one far larger than its own."""
        excess = self._find_excess(text, limit)
        return text[: excess[1] + _SAMPLE] if excess else text

    @cached_property
    def _can_cut(self) -> bool:
        return bool(self._source and word_cuts.can_cut(self._source) and self.encode("a"))

    @cached_property
    def _around(self) -> tuple[list[int], list[int]]:
        """The tokens that `add_special` puts before a text, and after it."""
        whole, own = self.encode("a", add_special=True), self.encode("a")
        at = whole.index(own[0])
        return whole[:at], whole[at + len(own) :]

    def _find_excess(self, text: str, limit: int) -> tuple[int, int] | None:
        """Give the tokens and characters that were read until they were far beyond `limit`."""
        if (whole := _size(text)) <= _FREE_BYTES:
            return None
        count = size = 0
        for end in range(_SAMPLE, len(text), _SAMPLE):
            sample = text[end - _SAMPLE : end]
            count += len(self.encode(sample))
            size += _size(sample)
            if count > 1.25 * limit:  # The margin is for words that the samples cut in two.
                return count, end
            if size > _FREE_BYTES + _BYTES_PER_TOKEN * count:
                raise RequestError(
                    f"the text is too large for its tokens: its first {size} bytes make {count}, "
                    f"and the limit is {_FREE_BYTES} bytes plus {_BYTES_PER_TOKEN} for each token"
                )
            if whole <= _FREE_BYTES + _BYTES_PER_TOKEN * count and count * whole <= limit * size:
                break  # It has paid for all its bytes, and seems to fit.
        return None


def _size(text: str) -> int:
    return len(text.encode(errors="surrogatepass"))
