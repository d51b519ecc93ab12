"""Which of a step's rows each operation computes, and the replay that spares a decoder most."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Protocol

from rorqual.backends.sparse import SparseAttention
from rorqual.core.errors import StartupError
from rorqual.core.options import Replay

log = logging.getLogger(__name__)

REPLAY_SUMMARIES = {"off": "", "decoder": ", decoder replay", "both": ", approximate replay"}


class Rows(IntEnum):
    """A step's rows are sorted so that each of these sets is a prefix of the next."""

    READ = 0
    LATE = 1
    ALL = 2


class Recorded(Protocol):
    """A call in a back end's recording of a model."""

    @property
    def name(self) -> str: ...

    @property
    def arguments(self) -> Sequence[object]: ...

    @property
    def values(self) -> Sequence[object]:
        """Those of its arguments that calls compute."""

    @property
    def out(self) -> object: ...


def choose_replay(states: Iterable[object], wanted: Replay | None) -> tuple[Replay, int]:
    """The mode, and how many of a prompt's last tokens then run the decoder."""
    windows = [
        each.window for each in states if isinstance(each, SparseAttention) and each.in_decoder
    ]
    replay = wanted or ("decoder" if windows else "off")
    if replay != "off" and not windows:
        raise StartupError(f"replay is {replay}, but this model was not trained for it; use off")
    if replay == "both":
        log.warning("replay is both: replies are approximate, and vary with what is cached")
    return replay, 0 if replay == "off" else max(windows)


def rows_served(calls: Sequence[Recorded], lasting: Iterable[str], replays: bool) -> list[Rows]:
    """A call computes the rows that its readers compute, or all if its effect is `lasting`."""
    needed: dict[object, Rows] = defaultdict(lambda: Rows.READ)
    served, names = [], set(lasting)
    for call in reversed(calls):
        own = Rows.READ
        if call.name in names:
            late = any(isinstance(a, SparseAttention) and a.in_decoder for a in call.arguments)
            own = Rows.LATE if late and replays else Rows.ALL
        served.append(rows := max(own, needed[call.out]))
        needed.update({value: max(rows, needed[value]) for value in call.values})
    return served[::-1]
