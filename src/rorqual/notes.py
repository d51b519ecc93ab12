"""What the front end remembers between requests, such as a reply's tokens."""

from typing import Protocol

from rorqual.request import Scope


class Notes(Protocol):
    """Values by name, kept with a tenant's KV: any gateway finds them, and a purge removes them.

    A note never changes, and may be lost at any time. Any thread may call.
    """

    def get(self, scope: Scope, name: bytes, retention: float) -> bytes | None:
        """Find a note and renew it. This may wait for a tier, so keep it off the event loop."""

    def put(self, scope: Scope, name: bytes, value: bytes, retention: float) -> None:
        """Return at once. This process finds the note from now on, and others soon."""
