"""All the kinds of state that one model has, and the search for a hit that suits them all."""

from collections.abc import Mapping
from dataclasses import dataclass

from rorqual.backends.step import Backend
from rorqual.engine.cache.full_context import DraftContext, FullContext
from rorqual.engine.cache.kind import Resume, SnapshotKind, StateKind
from rorqual.engine.cache.prefix_cache import PrefixCache, PrefixHit
from rorqual.engine.cache.recurrent import RecurrentState
from rorqual.engine.cache.sliding_window import SlidingWindow
from rorqual.engine.cache.snapshot_points import snapshot_interval
from rorqual.engine.sequence import Sequence


@dataclass(frozen=True, slots=True)
class CacheHit:
    """What memory has for a waiting sequence. It holds until the pools next change."""

    start: int  # The first token that the sequence would compute.
    goal: int  # Where it would start if no snapshot were missing.
    covered: int  # Tokens that nobody needs to compute for it, beside those that it replays.
    pages: int  # Those that it would take from the available ones.
    prefix: PrefixHit
    resumes: Mapping[StateKind, Resume]


class ModelState:
    """A model's kinds of state, with the full-context pages first. A new kind is added here."""

    def __init__(self, backend: Backend) -> None:
        limits = backend.limits
        self.prefix_cache = PrefixCache(limits.pages, limits.page_tokens)
        self.context = FullContext(self.prefix_cache)
        self.kinds: list[StateKind] = [self.context]
        self.block_bytes = backend.block_bytes
        if "draft" in backend.parts:
            self.kinds.append(DraftContext())
        sizes = {part: info.page_bytes for part, info in backend.parts.items()}
        window_pages = limits.window_back // limits.page_tokens + 2
        snapshot_bytes = window_pages * sizes.get("window", 0) + sizes.get("recurrent", 0)
        interval = snapshot_interval(snapshot_bytes, sizes["kv"], limits.page_tokens)
        if limits.window_pages:
            self.kinds.append(SlidingWindow(limits, self.context, interval))
        if limits.recurrent_blocks:
            self.kinds.append(RecurrentState(limits, self.context, interval))

    @property
    def snapshot_kinds(self) -> list[SnapshotKind]:
        return [kind for kind in self.kinds if isinstance(kind, SnapshotKind)]

    @property
    def paged_kinds(self) -> list[StateKind]:
        """The kinds that lie in the prefix cache's pages."""
        return [kind for kind in self.kinds if not isinstance(kind, SnapshotKind)]

    def find(self, sequence: Sequence) -> CacheHit:
        """Find the longest cached prefix, and in it the last place where every kind can begin."""
        scope, limit = sequence.request.scope, sequence.hit_limit
        prefix = self.prefix_cache.match(scope, sequence.tokens, limit)
        resumes = {kind: kind.find(sequence, prefix, prefix.length) for kind in self.kinds}
        goal = min(resume.goal for resume in resumes.values())
        while True:
            start = min(resume.position for resume in resumes.values())
            if not (later := [kind for kind in self.kinds if resumes[kind].position > start]):
                break
            resumes |= {kind: kind.find(sequence, prefix, start) for kind in later}
        pages = self.context.blocks_to_begin(sequence, prefix, resumes[self.context])
        return CacheHit(
            start, goal, prefix.length if start == goal else start, pages, prefix, resumes
        )
