"""Which old workers to retire, as a new generation rolls out."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Replica(NamedTuple):
    """A worker that is not leaving already."""

    name: str
    role: str
    ready: bool

    @property
    def streams(self) -> bool:
        return self.ready and self.role in ("decode", "all")


def to_retire(
    old: Sequence[Replica],
    new: Sequence[Replica],
    wanted: Mapping[str, int],
    crowded: bool,
    busy: bool,
) -> list[Replica]:
    """Choose the old workers that may retire now. In a `crowded` cluster, one goes to make room.

    A request cannot move to other numerics. So while any old worker is `busy`, even one that is
    leaving, the last that can stream stays, unless nothing else could make room.
    """
    going = [each for each in old if not each.ready]
    for role in sorted({each.role for each in old}):
        ready = [each for each in old if each.ready and each.role == role]
        successors = sum(each.ready for each in new if each.role == role)
        if role in wanted:
            going += ready[: max(len(ready) + successors - wanted[role], 0)]
        elif sum(each.ready for each in new) >= sum(wanted.values()):
            going += ready
    if busy and not any(each.streams for each in old if each not in going):
        last = next((each for each in going if each.streams), None)
        going = [each for each in going if each is not last]
    return going or sorted(old, key=lambda each: each.streams)[: int(crowded)]
