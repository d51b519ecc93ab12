"""DeepSeek-V4.1's decoder replay: only a prompt's last window of tokens runs the decoder."""

import logging
from collections.abc import Iterable

from rorqual.backends.sparse import SparseAttention
from rorqual.core.errors import StartupError
from rorqual.core.options import Replay

log = logging.getLogger(__name__)

REPLAY_SUMMARIES = {"off": "", "decoder": ", decoder replay", "both": ", approximate replay"}


def choose_replay(states: Iterable[object], wanted: Replay | None) -> tuple[Replay, int]:
    """Give the mode, and how many of a prompt's last tokens then run the decoder."""
    windows = [
        each.window for each in states if isinstance(each, SparseAttention) and each.in_decoder
    ]
    replay = wanted or ("decoder" if windows else "off")
    if replay != "off" and not windows:
        raise StartupError(f"replay is {replay}, but this model was not trained for it; use off")
    if replay == "both":
        log.warning("replay is both: replies are approximate, and vary with what is cached")
    return replay, 0 if replay == "off" else max(windows)
