"""The `date` rule shows a conversation the date on which it began, for as long as it runs."""

from collections.abc import Sequence
from datetime import date, datetime, timedelta

from rorqual.frontend.conversation import Message
from rorqual.frontend.prefix_rules.metadata import ScopedMetadata

_LONGEST_PAUSE = 7  # Days.
_TURNS_BACK = 2


def pinned_moment(
    messages: Sequence[Message], links: Sequence[bytes], metadata: ScopedMetadata, now: datetime
) -> datetime:
    """Give the moment that the last turn was shown, and store it for the next.

    The entry's name has the day of the request in it. So a conversation that begins today gets
    today's date, even if one began with the same words yesterday.
    """
    turns = [place for place, message in enumerate(messages) if message.role == "assistant"]
    pause = int(min(_LONGEST_PAUSE, metadata.retention / 86400 + 1))
    own = _name(links[-1], now.date())
    earlier = (
        _name(links[place], now.date() - timedelta(days))
        # The opening serves where the history between has been edited.
        for place in dict.fromkeys((*reversed(turns[-_TURNS_BACK:]), *turns[:1]))
        for days in range(pause + 1)
    )
    found = next(filter(None, map(metadata.get, (*earlier, own))), None)
    metadata.put(own, found or now.isoformat().encode())
    return datetime.fromisoformat(found.decode()) if found else now


def _name(link: bytes, day: date) -> bytes:
    return b"date:%d:%b" % (day.toordinal(), link)
