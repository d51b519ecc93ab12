"""Which workers to start and which to retire, so that a fleet becomes what is wanted."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Post(NamedTuple):
    """A worker that is not leaving already."""

    name: str
    role: str
    ready: bool
    busy: bool


def replaced(
    old: Sequence[Post], new: Sequence[Post], wanted: Mapping[str, int], crowded: bool
) -> list[str]:
    """The old workers that may retire now. In a `crowded` cluster, one goes to make room.

    A request cannot move to other numerics, so the last that can stream waits until all are idle.
    """
    going = [each for each in old if not each.ready]
    for role in {each.role for each in old}:
        ready = [each for each in old if each.ready and each.role == role]
        successors = sum(each.ready for each in new if each.role == role)
        if role in wanted:
            going += ready[: max(len(ready) + successors - wanted[role], 0)]
        elif sum(each.ready for each in new) >= sum(wanted.values()):
            going += ready
    if crowded and not going:
        going = sorted(old, key=_streams)[:1]
    if any(each.busy for each in old) and not any(_streams(e) for e in old if e not in going):
        last = next((each for each in going if _streams(each)), None)
        going = [each for each in going if each is not last]
    return [each.name for each in going]


def _streams(post: Post) -> bool:
    return post.ready and post.role in ("decode", "all")
