"""Text to token ids and back, as a checkpoint's tokenizer.json defines it."""

from collections.abc import Iterable
from pathlib import Path

import tokenizers

from rorqual.errors import ContextOverflowError, StartupError
from rorqual.prompt.files import read_object, read_text
from rorqual.prompt.pieces import Pieces

_SAMPLE = 2**16  # Characters; some 30 ms of work.


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, backend: tokenizers.Tokenizer, named: dict[str, str]) -> None:
        backend.no_truncation()  # Left over from training; a prompt is never cut or padded.
        backend.no_padding()
        self.backend = backend
        self.named = named  # Spellings by purpose: bos_token, eos_token and so on.
        self.pieces = Pieces(backend)
        self.added: dict[int, tokenizers.AddedToken] = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(id_ for id_, token in self.added.items() if token.special)

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        path = folder / "tokenizer.json"
        source = read_text(path)
        try:
            backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing more specific.
            raise StartupError(f"{path} is damaged: {error}") from None
        named = {}
        for file in ("special_tokens_map.json", "tokenizer_config.json"):
            for name, token in read_object(folder / file).items():
                spelling = token.get("content") if isinstance(token, dict) else token
                if name.endswith("_token") and isinstance(spelling, str):
                    named[name] = spelling
        return cls(backend, named)

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        """`add_special` adds what the tokenizer puts around a whole text, such as BOS."""
        try:
            text.encode()
        except UnicodeEncodeError:  # Half a surrogate pair becomes U+FFFD.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        # Unlike `encode`, the batch form lets other threads run, and skips the offsets.
        [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=add_special)
        return list(encoding.ids)

    def decode(self, ids: Iterable[int]) -> str:
        """A whole text, with its special tokens spelled out."""
        text = b"".join(self.pieces[id_] for id_ in ids).decode(errors="replace")
        return text.removeprefix(" ") if self.pieces.leading_space else text

    def refuse_enormous(self, text: str, limit: int) -> None:
        """Raise, with an estimated count, for a text far beyond `limit` tokens.

        An exact count of many megabytes would take seconds and gigabytes.
        """
        if len(text) <= max(4 * _SAMPLE, 8 * limit):
            return
        count = 0
        for end in range(_SAMPLE, len(text), _SAMPLE):
            count += len(self.encode(text[end - _SAMPLE : end]))
            if count > 1.25 * limit:  # The margin is for words that the samples cut in two.
                raise ContextOverflowError(count * len(text) // end, limit)
