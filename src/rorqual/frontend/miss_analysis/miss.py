"""Describes a cache miss, and the hit that was expected."""

from dataclasses import dataclass, replace
from typing import Literal

Cause = Literal[
    "timestamp",  # A date or time differs.
    "id",  # Something like a UUID, a hash or a counter differs.
    "edited_history",  # An earlier message was changed or removed.
    "changed_tools",
    "changed_settings",  # Thinking, effort, the response format or a template's variable.
    "template",  # Equal messages were rendered differently, as when past reasoning is dropped.
    "expired",  # Nothing differs, but the tokens had been idle for longer than they are kept.
    "evicted",  # Nothing differs, but the cache no longer had them.
]

_SLACK = 64  # The cache may round a hit down to whole pages.


@dataclass(frozen=True, slots=True, kw_only=True)
class Miss:
    """This reports one miss. It holds none of the prompt's text, so it is safe to log."""

    cause: Cause
    where: str  # A path in the request, such as "messages[3].content" or "tools[2]"; or "".
    token: int  # The position in the prompt from which nothing could be reused.
    lost_tokens: int  # Tokens of this prompt that would otherwise have been hits.

    def __str__(self) -> str:
        """Give one line of ASCII, fit for a header."""
        where = f" where={self.where};" if self.where else ""
        return f"cause={self.cause};{where} token={self.token}; lost={self.lost_tokens}"


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpectedHit:
    """This is what earlier requests computed of a prompt, before the cache has been asked."""

    reusable: int = 0  # Its first tokens, which they computed.
    overdue: bool = False  # Those have been idle for longer than they are kept.
    divergence: Miss | None = None

    def miss(self, cached: int | None, replayed: int = 0) -> Miss | None:
        """Give the miss, if any. `cached` is what the cache really had, once that is known."""
        divergence = self.divergence
        if cached is None:
            return divergence
        if self.reusable - cached > replayed + max(
            _SLACK, divergence.lost_tokens if divergence else 0
        ):
            cause: Cause = "expired" if self.overdue else "evicted"
            return Miss(cause=cause, where="", token=cached, lost_tokens=self.reusable - cached)
        if divergence and cached > divergence.token:  # A request that is no longer known left more.
            lost = divergence.token + divergence.lost_tokens - cached
            return replace(divergence, token=cached, lost_tokens=lost) if lost > 1 else None
        return divergence
