"""Finds the decisions in replies: the places where a recurring frame goes on in several ways."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rorqual.tools.vocab.traffic import Passage

_FRAME = 4  # Tokens.
_RECURRING = 0.1  # A frame comes at least so many times for each conversation,
_LEAST = 3  # and so many in all.
_CERTAIN = 0.95  # A token that follows its frame this often decides nothing.


class Decisions:
    """The frames that a decision follows, such as `"grade": `."""

    def __init__(self, passages: Sequence[Passage], conversations: int) -> None:
        totals: Counter[tuple[int, ...]] = Counter()
        replies = [passage for passage in passages if passage.generated]
        for reply in replies:
            for frame in _frames(reply.ids):
                totals[frame] += reply.generated
        least = max(_LEAST, _RECURRING * conversations)
        following: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        for reply in replies:
            for frame, token in zip(_frames(reply.ids), reply.ids, strict=True):
                if totals[frame] >= least:
                    following[frame][token] += reply.generated
        self._open = {
            frame
            for frame, tokens in following.items()
            if max(tokens.values()) < _CERTAIN * totals[frame]
        }

    def within(self, reply: Sequence[int]) -> Iterator[bool]:
        """Say for each token of a reply whether it is a decision."""
        return (frame in self._open for frame in _frames(reply))


def _frames(reply: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return (tuple(reply[max(at - _FRAME, 0) : at]) for at in range(len(reply)))
