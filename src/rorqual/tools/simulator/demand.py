"""Estimates the work that a trace asks of each pool, whatever the balancer does."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rorqual.core.errors import StartupError
from rorqual.tools.plan.profile import working_share
from rorqual.tools.plan.store import hits
from rorqual.tools.simulator.world import Setup
from rorqual.tools.traces.timeline import Timeline

Floats = NDArray[np.float64]

_ROUNDS = 20
_STRETCHES = 50
_SHORTEST_STRETCH = 100  # Requests. Shorter ones would smooth away the bursts that make queues.


def demand(timeline: Timeline, setup: Setup) -> Floats:
    """Give seconds, as [request, prefill or decode, computing or loading], in full steps.

    Every hit is brought in the quicker way, as if no worker had any in its memory.
    """
    profile = setup.profile
    prompt, output = np.array([each[1:3] for each in timeline.arrivals], float).T
    hit = np.array(hits(timeline, setup.store(timeline.block_tokens)), float)

    def computing(tokens: Floats) -> Floats:
        return tokens * (profile.row + profile.pair * tokens / 2) / working_share(profile.step)

    def loading(tokens: Floats) -> Floats:
        return tokens * profile.token_bytes / profile.link

    hit *= loading(hit) < computing(hit)
    context = prompt + output / 2
    streams = np.clip(profile.memory / profile.token_bytes / context, 1, profile.streams)
    token = profile.step / streams + profile.row + profile.read
    token += (profile.pair + profile.key) * context
    prefill = computing(prompt) - computing(hit), loading(hit)
    decode = (output - 1) * token, loading(prompt) * (setup.prefill > 0)
    return np.array([prefill, decode]).transpose(2, 0, 1)


def _least_seconds(work: Floats, setup: Setup) -> float:
    """Give the time that this work takes a fleet that is perfectly balanced and never idle."""
    total = work.sum(axis=0)
    if not setup.prefill:
        return float(total.sum(axis=0).max() / setup.decode)
    return float((total.max(axis=1) / (setup.prefill, setup.decode)).max())


def load_of(timeline: Timeline, setup: Setup) -> float | None:
    """Give the share of the trace's time for which each stretch's scarcest resource is busy."""
    if not timeline.seconds:
        return None
    seconds = np.array([each.seconds for each in timeline.arrivals])
    return _stretches(seconds, demand(timeline, setup), setup)[1].item(-1) / timeline.seconds


def at_load(timeline: Timeline, setup: Setup, load: float) -> Timeline:
    """Speed up or slow each stretch of the trace, to keep the scarcest resource at `load`.

    No turn of a conversation comes before an idle fleet would have answered the last. So a
    stretch with too few conversations stays below the load.
    """
    if not timeline.seconds:
        raise StartupError("--load needs a trace whose requests do not all come at one moment")
    arrivals, work = timeline.arrivals, demand(timeline, setup)
    seconds = _paced(np.array([each.seconds for each in arrivals]), work, setup, load)
    if timeline.conversational:
        profile, output = setup.profile, np.array([each.output_tokens for each in arrivals])
        alone = work.sum(axis=(1, 2)) + output * profile.step
        for _ in range(_ROUNDS):  # Turns that are put off leave room, which others then fill.
            seconds = _paced(_in_turn(timeline, seconds, alone), work, setup, load)
        seconds = _in_turn(timeline, seconds, alone)
    order = seconds.argsort(kind="stable")
    retimed = [arrivals[i]._replace(seconds=seconds.item(i)) for i in order]
    return replace(timeline, arrivals=retimed)


def _paced(seconds: Floats, work: Floats, setup: Setup, load: float) -> Floats:
    edges, needed = _stretches(seconds, work, setup)
    return np.asarray(np.interp(seconds, edges, needed / load))


def _stretches(seconds: Floats, work: Floats, setup: Setup) -> tuple[Floats, Floats]:
    """Give the stretches' edges, and the least time in which the fleet could reach each."""
    order = seconds.argsort(kind="stable")
    ordered, work = seconds[order], work[order]
    count = min(max(len(order) // _SHORTEST_STRETCH, 1), _STRETCHES)
    edges = np.unique(ordered[np.linspace(0, len(order) - 1, count + 1).astype(int)])
    cuts = [*np.searchsorted(ordered, edges[:-1]), len(order)]
    return edges, np.cumsum([0, *(_least_seconds(work[a:b], setup) for a, b in pairwise(cuts))])


def _in_turn(timeline: Timeline, seconds: Floats, alone: Floats) -> Floats:
    answered: dict[int, float] = {}
    timestamps = []
    for each, at, takes in zip(timeline.arrivals, seconds.tolist(), alone.tolist(), strict=True):
        timestamps.append(moment := max(at, answered.get(each.space, 0)))
        answered[each.space] = moment + takes
    return np.array(timestamps)
