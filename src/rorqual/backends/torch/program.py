"""A model's operations, noted once. Each then knows its rows, and when its result can go."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from rorqual.backends.layout import State
from rorqual.backends.ops import Ops
from rorqual.backends.replay import rows_served
from rorqual.backends.sparse import Entries, Pool, SparseAttention

_LASTING = ("attend", "attend_latent", "attend_sparse", "cache", "cache_entries", "cache_window")


class Value:
    """A result yet to be computed."""


@dataclass(frozen=True, eq=False)
class Call:
    name: str  # Of a method of `Pass`.
    arguments: tuple[object, ...]
    out: Value

    @cached_property
    def values(self) -> list[Value]:
        return [each for each in self.arguments if isinstance(each, Value)]

    @cached_property
    def states(self) -> list[State]:
        return [each for each in self.arguments if isinstance(each, State)]


class Recording:
    """Implements `Ops` by noting each call with all its arguments in order."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.ops = cast(Ops[Value], self)

    def __getattr__(self, name: str) -> Callable[..., Value]:
        signature = inspect.signature(getattr(Ops, name))

        def note(*arguments: object, **named: object) -> Value:
            bound = signature.bind(self, *arguments, **named)
            bound.apply_defaults()
            return self._note(name, *list(bound.arguments.values())[1:])

        return note

    def select(
        self,
        queries: Value,
        weights: Value,
        entries: Entries,
        count: int,
        pool: Pool | None = None,
        within: Value | None = None,
    ) -> tuple[Value, Value | None]:
        found = self._note("select", queries, weights, entries, count, pool, within)
        if not pool or within:
            return found, None
        return self._note("columns", found, 0, count), self._note("columns", found, count, None)

    def attend_sparse(
        self,
        queries: Value,
        kv: Value,
        attention: SparseAttention,
        chosen: tuple[Entries, Value] | None = None,
    ) -> Value:
        return self._note("attend_sparse", queries, kv, attention, *chosen or (None, None))

    def _note(self, name: str, *arguments: object) -> Value:
        self.calls.append(Call(name, arguments, Value()))
        return self.calls[-1].out


class Program:
    """Its outputs have a row for each read."""

    def __init__(self, calls: Sequence[Call], outputs: Sequence[Value], replays: bool) -> None:
        self.calls, self.outputs = calls, outputs
        self.rows = rows_served(calls, _LASTING, replays)
        last_use = {value: call for call in calls for value in (*call.values, call.out)}
        self.spent: dict[Call, list[Value]] = {call: [] for call in calls}
        for value, call in last_use.items():
            self.spent[call] += [value] * (value not in outputs)
        self.states = states_of(calls)


def states_of(calls: Sequence[Call]) -> list[State]:
    return list(dict.fromkeys(state for call in calls for state in call.states))
