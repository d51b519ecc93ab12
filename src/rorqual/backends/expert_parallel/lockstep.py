"""Ranks step together: each one's nth step is its part in the group's nth round.

A rank that starts a round rings the others. One without tokens of its own then launches a step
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
        self._claimed = 0  # One more than `rounds` during a launch.
        self._called = 0  # The last round that any rank is known to have begun.
        self._limit = math.inf  # The last that may be claimed.
        self._expecting = False
        self._leavers = 0
        peers.on_bell = self._hear
        peers.broken.add_done_callback(lambda _: self._notify())

    def launch(self, start: Callable[[], T]) -> T:
        """`start` launches a step, as this rank's part in the next round."""
        with self._changed:
            self._await(self._may_claim)
            self._claimed += 1
        return self._start(start)

    def expect_steps(self, expecting: bool) -> None:
        """While a step of its own is on the way, a rank does not join a round without it.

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
                    self._claimed += 1
                    self.idle_rounds += 1
                self._start(serve)()

    def await_round(self, number: int) -> None:
        with self._changed:
            self._await(lambda: self.rounds >= number)

    @contextlib.contextmanager
    def between_rounds(self) -> Iterator[None]:
        """The body runs between the same two launches on every rank. Launched steps run on."""
        with self._changed:
            self._limit = claimed = self._claimed
        self._limit = last = self._peers.highest(claimed)
        self._notify()
        self.await_round(last)
        yield
        self._limit = math.inf
        self._notify()

    def leave(self) -> None:
        """Serve on for a moment, so that ranks which close together can finish their last steps."""
        self.expect_steps(False)
        with contextlib.suppress(EngineError):
            self._peers.ring(_LEAVING)
            with self._changed:
                self._await(
                    lambda: self._leavers == self._peers.rank.world_size - 1, _FAREWELL_SECONDS
                )

    def _start(self, start: Callable[[], T]) -> T:
        began = False
        try:
            if self._called < self._claimed:  # Otherwise another rank has rung them all.
                self._hear(self._claimed)
                self._peers.ring(self._claimed)
            launched = start()
            began = True
            return launched
        finally:  # If the step was refused, the round is still owed.
            with self._changed:
                self._claimed = self.rounds = self.rounds + began
                self._changed.notify_all()

    def _may_claim(self) -> bool:
        return self._claimed == self.rounds < self._limit

    def _owes_a_round(self) -> bool:
        return self._called > self.rounds and not self._expecting and self._may_claim()

    def _hear(self, number: int) -> None:
        with self._changed:
            self._leavers += number == _LEAVING
            self._called = max(self._called, number)
            self._changed.notify_all()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _await(self, ready: Callable[[], bool], seconds: float | None = None) -> None:
        self._changed.wait_for(lambda: self._peers.broken.done() or ready(), seconds)
        if self._peers.broken.done():
            raise self._peers.error()
