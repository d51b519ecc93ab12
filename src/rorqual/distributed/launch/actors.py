"""Carries out a manager's orders on Ray."""

import contextlib
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from rorqual.core.errors import StartupError
from rorqual.distributed.launch.actor import RorqualWorker, read_spec
from rorqual.distributed.launch.orders import Listing, Name, Orders, WorkerSpec, WorkerStatus

_MUTE_ROUNDS = 30

_Worker = ray.remote(lifetime="detached", max_restarts=-1)(RorqualWorker)


class Actors:
    def __init__(self, local: bool) -> None:
        self._local = local
        self._seats: dict[str, WorkerStatus] = {}
        self._asked: dict[str, Any] = {}  # A question waits for as long as its worker has no node.
        self._unanswered: dict[str, int] = {}  # For so many rounds.

    def carry_out(self, orders: Orders) -> Listing:
        for name in (*orders.stop, *orders.restart):
            self._seats.pop(name, None)
            self._asked.pop(name, None)
            with contextlib.suppress(ValueError):  # It has gone already.
                ray.kill(ray.get_actor(name), no_restart=name in orders.stop)
        self._check_gpus([read_spec(data) for data in orders.start.values()])
        for name, data in orders.start.items():
            if not (needs := self._needs(spec := read_spec(data))):
                continue
            # A group's worker only passes calls on. It places ranks that each have these needs.
            own = needs if spec.engine.expert_parallel == 1 else {"num_cpus": 0}
            actor = _Worker.options(name=name, get_if_exists=True, **own).remote(data, needs)
            self._asked[name] = actor.seat.remote()
        names = {name for name in ray.util.list_named_actors() if Name.parse(name)}
        # Ray forgets a worker that it could not construct, but the manager must learn why.
        names.update(self._asked, (name for name, seat in self._seats.items() if seat.fault))
        self._seats = {name: self._seats.get(name, WorkerStatus()) for name in names}
        self._ask(names.difference(orders.known))
        return Listing(self._seats)

    def _ask(self, names: set[str]) -> None:
        self._asked = {name: asked for name, asked in self._asked.items() if name in names}
        for name in names.difference(self._asked):
            with contextlib.suppress(ValueError):
                self._asked[name] = ray.get_actor(name).seat.remote()
        questions = list(self._asked.values())
        answered = set(ray.wait(questions, num_returns=len(questions), timeout=0.1)[0])
        self._unanswered = {name: self._unanswered.get(name, 0) + 1 for name in self._asked}
        for name, rounds in self._unanswered.items():
            if rounds > _MUTE_ROUNDS and not self._seats[name].address:
                self._seats[name] = WorkerStatus()
        for name in [name for name, asked in self._asked.items() if asked in answered]:
            del self._unanswered[name]
            try:
                self._seats[name] = WorkerStatus(*ray.get(self._asked.pop(name)))
            except RayError as error:  # Unless it failed at birth, it is being restarted.
                stillborn = getattr(error, "actor_init_failed", False)
                self._seats[name] = WorkerStatus(
                    fault=str(error).splitlines()[-1] if stillborn else None
                )

    def _check_gpus(self, blueprints: Sequence[WorkerSpec]) -> None:
        """No node will join a local Ray, so its first workers must all fit."""
        if self._local and blueprints and not self._seats:
            needed = sum(b.engine.expert_parallel for b in blueprints if _takes_gpu(b))
            if 0 < (gpus := ray.cluster_resources().get("GPU", 0)) < needed:
                raise StartupError(f"the workers need {needed} GPUs, but there are {gpus:.0f}")

    def _needs(self, spec: WorkerSpec) -> dict[str, Any] | None:
        """They are fixed for good, so there are none until some node shows what nodes are like."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if not (nodes := [each for each in nodes if each.get("CPU")]):
            return None
        has_roles = any(name.startswith("rorqual-") for each in nodes for name in each)
        role = f"rorqual-{spec.role}"
        nodes = [each for each in nodes if role in each] or nodes
        # Unless told its threads, a worker uses all the cores of its node.
        cores = min(each["CPU"] for each in nodes)
        on_gpu = _takes_gpu(spec) and any("GPU" in each for each in nodes)
        return {
            "num_cpus": 0 if self._local else spec.engine.threads or (1 if on_gpu else cores),
            "num_gpus": int(on_gpu),
            "resources": {role: 1} if has_roles else {},
            "scheduling_strategy": "SPREAD",
        }


def _takes_gpu(spec: WorkerSpec) -> bool:
    return spec.engine.backend != "cpu" and spec.engine.device not in (
        "cpu",
        "interpreter",
    )
