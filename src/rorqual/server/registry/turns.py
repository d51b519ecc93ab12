"""The policy by which models take turns in one device's memory. It has no clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

# A model that is "waiting" is ready to load, and lacks only the room.
State = Literal["unloaded", "opening", "waiting", "loading", "loaded", "unloading"]

TURN_LOADS = 4  # A turn lasts as long as so many loads, so swaps take at most a fifth of the time.
SHORTEST_TURN, LONGEST_TURN = 2.0, 60.0  # Seconds.
LONGEST_LINGER = 1.0


@dataclass(eq=False, slots=True, kw_only=True)
class Residency:
    """What the policy knows of a model."""

    state: State = "unloaded"
    size: int = 0  # Bytes, at most the budget.
    users: int = 0  # Requests that it is serving.
    wanted_since: float = math.inf  # When the oldest of the requests that wait for it came.
    loaded_at: float = math.inf
    idle_since: float = -math.inf
    load_seconds: float = 0  # Of its last load.


@dataclass(slots=True)
class Plan:
    load: list[Residency] = field(default_factory=list)
    unload: list[Residency] = field(default_factory=list)
    drain: list[Residency] = field(default_factory=list)  # Their new requests wait.
    review_at: float = math.inf  # When to plan again, if nothing else has happened.


def plan_turns(models: Sequence[Residency], budget: int, now: float) -> Plan:
    """Find room for the waiting models, oldest first. None may delay one that waited longer."""
    plan = Plan()
    staying = [each for each in models if each.state in ("loading", "loaded")]
    spare = budget - sum(each.size for each in staying)  # Once all that is planned has happened.
    free = spare - sum(each.size for each in models if each.state == "unloading")
    waiting = [each for each in models if each.state == "waiting"]
    for model in sorted(waiting, key=lambda each: each.wanted_since):
        if (victims := _choose_victims(staying, model, model.size - spare, now)) is None:
            break
        staying = [each for each in staying if each not in victims]
        spare += sum(each.size for each in victims) - model.size
        if model.size <= free:
            plan.load.append(model)
            free -= model.size
            continue
        free = min(free, spare)
        if all(_can_go(each, model, now) for each in victims):
            plan.unload += victims
            continue
        for each in victims:
            turn_end = _turn_end(each, model)
            if turn_end <= now:
                plan.drain.append(each)
            moments = (turn_end, _linger_end(each, model))
            plan.review_at = min([plan.review_at, *(at for at in moments if at > now)])
    return plan


def _choose_victims(
    staying: Sequence[Residency], newcomer: Residency, needed: int, now: float
) -> list[Residency] | None:
    """Take the idle models that were used longest ago, and then those whose turns end first."""

    def order(model: Residency) -> tuple[bool, float]:
        return (
            (False, model.idle_since) if _can_go(model, newcomer, now) else (True, model.loaded_at)
        )

    victims = []
    for each in sorted(staying, key=order):
        if needed > 0:
            victims.append(each)
            needed -= each.size
    if needed > 0:
        return None
    for each in victims[::-1]:  # A large one may have made the smaller ones before it needless.
        if needed + each.size <= 0:
            victims.remove(each)
            needed += each.size
    return victims


def _can_go(model: Residency, newcomer: Residency, now: float) -> bool:
    return model.state == "loaded" and not model.users and _linger_end(model, newcomer) <= now


def _turn_end(model: Residency, newcomer: Residency) -> float:
    seconds = TURN_LOADS * max(model.load_seconds, newcomer.load_seconds)
    return model.loaded_at + min(max(seconds, SHORTEST_TURN), LONGEST_TURN)


def _linger_end(model: Residency, newcomer: Residency) -> float:
    """A model that falls idle while another waits stays a moment, for its client's next request.

    Otherwise two clients that each send one request after another would swap at every request.
    """
    if model.idle_since <= newcomer.wanted_since:
        return -math.inf
    linger = min(model.load_seconds + newcomer.load_seconds, LONGEST_LINGER)
    return min(model.idle_since + linger, _turn_end(model, newcomer))
