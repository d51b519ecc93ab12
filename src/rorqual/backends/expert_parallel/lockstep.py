"""Ranks step together: each one's nth step is its part in the group's nth round.

A rank that starts a round announces it. One without tokens of its own then launches a step
that only serves its experts. Between rounds, every thread sleeps.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from rorqual.backends.expert_parallel.peers import Peers
from rorqual.core.errors import EngineError

T = TypeVar("T")
Serve = Callable[[], Callable[[], object]]  # Launches a step without tokens, and gives its `wait`.

_LEAVING = -1  # In place of a round's number.
_FAREWELL_SECONDS = 2


class Lockstep:
    def __init__(self, peers: Peers) -> None:
        self.rounds = 0  # That this rank has launched.
        self.idle_rounds = 0  # Those of them without tokens of its own.
        self._peers = peers
        self._changed = threading.Condition()
        self._reserved = 0  # One more than `rounds` during a launch.
        self._announced = 0  # The last round that any rank is known to have begun.
        self._limit = math.inf  # The last that may be reserved.
        self._expecting = False
        self._leavers = 0
        peers.on_round = self._hear
        peers.broken.add_done_callback(lambda _: self._notify())

    def launch(self, start: Callable[[], T]) -> T:
        """Launch a step with `start`, as this rank's part in the next round."""
        with self._changed:
            self._await(self._may_reserve)
            self._reserved += 1
        return self._start(start)

    def expect_steps(self, expecting: bool) -> None:
        """Say whether a step of this rank's own is on the way. It then joins no round without it.

        Otherwise two busy ranks could take turns, each a moment too late for the other's round.
        """
        if expecting != self._expecting:
            self._expecting = expecting
            self._notify()

    def follow(self, serve: Serve) -> None:
        """Join the rounds of others, until the group breaks."""
        with contextlib.suppress(EngineError), self._peers.failing_together():
            while True:
                with self._changed:
                    self._await(self._owes_a_round)
                    self._reserved += 1
                    self.idle_rounds += 1
                self._start(serve)()

    def await_round(self, number: int) -> None:
        with self._changed:
            self._await(lambda: self.rounds >= number)

    @contextlib.contextmanager
    def between_rounds(self) -> Iterator[None]:
        """Run the block between the same two launches on every rank. Launched steps run on."""
        with self._changed:
            self._limit = reserved = self._reserved
        self._limit = last = self._peers.highest(reserved)
        self._notify()
        self.await_round(last)
        yield
        self._limit = math.inf
        self._notify()

    def leave(self) -> None:
        """Serve on for a moment, so that ranks which close together can finish their last steps."""
        self.expect_steps(False)
        with contextlib.suppress(EngineError):
            self._peers.announce_round(_LEAVING)
            with self._changed:
                self._await(
                    lambda: self._leavers == self._peers.rank.world_size - 1, _FAREWELL_SECONDS
                )

    def _start(self, start: Callable[[], T]) -> T:
        began = False
        try:
            if self._announced < self._reserved:  # Otherwise another rank has announced it.
                self._hear(self._reserved)
                self._peers.announce_round(self._reserved)
            launched = start()
            began = True
            return launched
        finally:  # If the step was refused, the round is still owed.
            with self._changed:
                self._reserved = self.rounds = self.rounds + began
                self._changed.notify_all()

    def _may_reserve(self) -> bool:
        return self._reserved == self.rounds < self._limit

    def _owes_a_round(self) -> bool:
        return self._announced > self.rounds and not self._expecting and self._may_reserve()

    def _hear(self, number: int) -> None:
        with self._changed:
            self._leavers += number == _LEAVING
            self._announced = max(self._announced, number)
            self._changed.notify_all()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _await(self, ready: Callable[[], bool], seconds: float | None = None) -> None:
        self._changed.wait_for(lambda: self._peers.broken.done() or ready(), seconds)
        if self._peers.broken.done():
            raise self._peers.error()
