"""Failover: a request whose worker is lost is submitted again, with its tokens so far.

A gateway and a group of ranks both use it. So do handoff and draining, whose attempts end early
without an error.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from rorqual.core.errors import EngineError
from rorqual.core.events import Accepted, Event, Finished, Prefilled, Prefilling, Token
from rorqual.core.request import Request
from rorqual.distributed.rpc.client import LostError

# A request that kills a worker kills the next at the same token, while its neighbours get on. So
# those that have been unlucky twice in a row are kept apart, and the guilty one fails alone.
_SUSPECT_AFTER = 2
_FAILS_AFTER = 3
_MOST_LOSSES = 8  # In all.


class Failover:
    """Joins the attempts at one request into one stream of events, and limits their number."""

    def __init__(self, request: Request, max_context: int) -> None:
        # Workers may differ in their memory, which must not decide where a reply ends.
        self.max_tokens = request.most_tokens(max_context)
        self.output = list(request.output)
        self.finished = False
        self._request = request
        self._accepted = self._prefilled = False
        self._losses = self._losses_in_a_row = 0

    @property
    def is_suspect(self) -> bool:
        """Whether the request may be what kills its workers."""
        return self._losses_in_a_row >= _SUSPECT_AFTER

    def so_far(self) -> Request:
        """Give the request as it is to be submitted now."""
        return replace(self._request, output=self.output.copy(), max_tokens=self.max_tokens)

    def progressed(self) -> None:
        """Record a new token from a worker that is to finish the request."""
        self._losses_in_a_row = 0

    async def events(
        self, attempt: Callable[[], AsyncGenerator[Event, None]]
    ) -> AsyncGenerator[Event, None]:
        """Run `attempt` again and again, until one finishes the request."""
        while not self.finished:
            try:
                async with aclosing(attempt()) as events:
                    async for event in events:
                        if self._record(event):
                            yield event
            except EngineError as error:
                self._losses += 1
                self._losses_in_a_row += 1
                if self._gives_up():
                    cause = "its workers died" if isinstance(error, LostError) else error
                    raise EngineError(f"the request failed on every try: {cause}") from None

    def _gives_up(self) -> bool:
        too_many = self._losses_in_a_row >= _FAILS_AFTER or self._losses >= _MOST_LOSSES
        return too_many and not self.finished

    def _record(self, event: Event) -> bool:
        """Note an event, and tell whether it is news to the caller."""
        match event:
            case Token():
                self.output.append(event.id)
            case Finished():
                self.finished = True
            case Accepted() if not self._accepted:
                self._accepted = True
            case Prefilling() | Prefilled() if not self._prefilled:
                self._prefilled = isinstance(event, Prefilled)
            case _:
                return False
        return True
