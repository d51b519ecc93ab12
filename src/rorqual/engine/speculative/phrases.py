"""Drafts from phrases that were mined from earlier traffic, and the file that holds them."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
from blake3 import blake3

from rorqual.core.errors import StartupError
from rorqual.engine.speculative.guess import Guess
from rorqual.engine.speculative.lookup import MOST_DRAFTS
from rorqual.util.files import read_text

log = logging.getLogger(__name__)

LONGEST_CONTEXT = 12  # Tokens.

_LEAST_SURVIVAL = 0.02  # However cheap drafts are, a guess ends here.
_TOKEN_BITS = 32

Draft = tuple[int, float]  # A token, and its chance.
_Index = Annotated[int, msgspec.Meta(ge=0, lt=1 << _TOKEN_BITS)]


class Context(msgspec.Struct, array_like=True, gc=False):
    """A run of tokens, and the likeliest one to follow it."""

    shorter: _Index  # The context without its first token: its place from 1, or 0 for none.
    first: _Index
    following: _Index
    chance: Annotated[float, msgspec.Meta(ge=0, le=1)]


class PhraseFile(msgspec.Struct, kw_only=True):
    """What `rorqual vocab phrases` writes, as JSON."""

    format: Literal["rorqual-phrases"]
    version: Literal[1]
    tenants: list[str]
    mined_at: float  # Unix seconds. A later purge of one of its tenants ends its use for good.
    spelling: str  # A digest of what its token ids stand for.
    contexts: list[Context]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return msgspec.json.decode(read_text(path), type=cls)
        except (msgspec.MsgspecError, RecursionError) as error:
            raise StartupError(f"{path} is no result of `rorqual vocab phrases`: {error}") from None


def spelling_of(contexts: Sequence[Context], pieces: Mapping[int, bytes]) -> str:
    ids = sorted({id_ for each in contexts for id_ in (each.first, each.following)})
    return blake3(msgspec.msgpack.encode([(id_, pieces[id_]) for id_ in ids])).hexdigest(16)


class PhraseTable:
    """An n-gram model of replies, kept as a trie of contexts from their last token backwards.

    It holds its tenants' text, so it serves no others: timing would tell of it.
    """

    def __init__(
        self,
        contexts: Sequence[Context],
        tenants: Sequence[str] = (),
        was_purged: Callable[[str], bool | None] = lambda tenant: False,
    ) -> None:
        """`was_purged` says if a tenant was since the mining, or None while that is unknown."""
        self._tenants, self._was_purged = frozenset(tenants), was_purged
        self._predictions = [(0, 0.0), *((each.following, each.chance) for each in contexts)]
        self._longer = {
            each.shorter << _TOKEN_BITS | each.first: place
            for place, each in enumerate(contexts, 1)
        }

    @classmethod
    def read(
        cls,
        path: Path,
        vocab_size: int,
        pieces: Mapping[int, bytes] | None,
        purged_since: Callable[[str, float], bool | None] = lambda tenant, when: False,
    ) -> Self:
        file = PhraseFile.read(path)
        fits = all(max(each.first, each.following) < vocab_size for each in file.contexts)
        if not fits or (pieces is not None and spelling_of(file.contexts, pieces) != file.spelling):
            raise StartupError(f"{path} was mined with another tokenizer than this model's")
        mined_at = file.mined_at
        table = cls(file.contexts, file.tenants, lambda tenant: purged_since(tenant, mined_at))
        if table._heed_purges():
            log.info("the phrases of %s serve only these tenants: %r", path, file.tenants)
        return table

    def serves(self, tenant: str) -> bool:
        return tenant in self._tenants and self._heed_purges()

    def predict(self, tokens: Sequence[int]) -> Draft:
        """Give the token after the longest known context that ends a text, and its chance, or 0."""
        place = 0
        for token in reversed(tokens):
            if not (longer := self._longer.get(place << _TOKEN_BITS | token)):
                break
            place = longer
        return self._predictions[place]

    def guess(
        self, recent: Sequence[int], position: int, found: Iterable[Draft], least: float
    ) -> Guess | None:
        """Carry a text on for as long as the chance of all the new tokens is above `least`.

        What lookup has `found` has a say in each token, until it is outvoted.
        """
        tokens, claims, survival = list(recent), list[float](), 1.0
        others = iter(found)
        while len(claims) < MOST_DRAFTS:
            token, chance = self.predict(tokens)
            if other := next(others, None):
                token, chance = _pooled((token, chance), other)
                others = others if token == other[0] else iter(())
            if (survival := survival * chance) <= max(least, _LEAST_SURVIVAL):
                break
            tokens.append(token)
            claims.append(chance)
        return Guess("phrases", position, tokens[len(recent) :], claims) if claims else None

    def erase(self, selects: Callable[[str], bool]) -> None:
        """Forget everything if any of its tenants is selected, since their text is mingled."""
        if any(map(selects, self._tenants)):
            log.warning("a purge has ended drafts from phrases; delete their file")
            self._tenants, self._predictions, self._longer = frozenset(), self._predictions[:1], {}

    def _heed_purges(self) -> bool:
        """Carry out the purges that the file has outlasted, and say if there surely were none."""
        purged = {tenant: self._was_purged(tenant) for tenant in self._tenants}
        self.erase(lambda tenant: bool(purged[tenant]))
        return all(each is False for each in purged.values())


def _pooled(one: Draft, other: Draft) -> Draft:
    """Weigh two drafts for one position as independent evidence. `other` is never certain."""
    (_, low), (token, high) = (one, other) if one[1] <= other[1] else (other, one)
    if one[0] == other[0]:
        return token, 1 - (1 - low) * (1 - high)
    return token, high * (1 - low) / (1 - high * low)
