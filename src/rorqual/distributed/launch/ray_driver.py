"""Ray's driver: the process that carries out a `RayLauncher`'s orders, until that hangs up."""

import contextlib
import logging
import socket
import sys
from typing import Any

import ray
from ray.exceptions import RayError

from rorqual.core.errors import StartupError
from rorqual.distributed.launch.ray_actors import RorqualWorker
from rorqual.distributed.launch.ray_launcher import ANSWERS, ORDERS, Statuses
from rorqual.distributed.rpc.local import read_message, write_message
from rorqual.distributed.rpc.wire import Fault
from rorqual.distributed.spec import Orders, WorkerName, WorkerSpec, WorkerStatus

_MUTE_ROUNDS = 30

_Worker = ray.remote(lifetime="detached", max_restarts=-1)(RorqualWorker)


class RayDriver:
    """Keeps the workers as named, detached actors, which Ray places and restarts."""

    def __init__(self) -> None:
        self._statuses: dict[str, WorkerStatus] = {}
        self._asked: dict[str, Any] = {}  # A question waits for as long as its worker has no node.
        self._unanswered: dict[str, int] = {}  # For so many rounds.

    def apply(self, orders: Orders) -> dict[str, WorkerStatus]:
        for name in (*orders.stop, *orders.restart):
            self._statuses.pop(name, None)
            self._asked.pop(name, None)
            with contextlib.suppress(ValueError):  # It has gone already.
                ray.kill(ray.get_actor(name), no_restart=name in orders.stop)
        for name, spec in orders.start.items():
            if needs := _needs_of_a_rank(spec):
                # A group's own process only passes calls on, and places its ranks itself.
                own = (
                    {"num_cpus": 0} if spec.is_group else needs | {"scheduling_strategy": "SPREAD"}
                )
                actor = _Worker.options(name=name, get_if_exists=True, **own).remote(spec, needs)
                self._asked[name] = actor.status.remote()
        names = {name for name in ray.util.list_named_actors() if WorkerName.parse(name)}
        # Ray forgets a worker that it could not construct, but the manager must learn why.
        names.update(self._asked, (name for name, each in self._statuses.items() if each.fault))
        self._statuses = {name: self._statuses.get(name, WorkerStatus()) for name in names}
        self._ask(names.difference(orders.known))
        return self._statuses

    def _ask(self, names: set[str]) -> None:
        self._asked = {name: asked for name, asked in self._asked.items() if name in names}
        for name in names.difference(self._asked):
            with contextlib.suppress(ValueError, AttributeError):  # It has gone, or is foreign.
                self._asked[name] = ray.get_actor(name).status.remote()
        questions = list(self._asked.values())
        answered = set(ray.wait(questions, num_returns=len(questions), timeout=0.1)[0])
        self._unanswered = {name: self._unanswered.get(name, 0) + 1 for name in self._asked}
        for name, rounds in self._unanswered.items():
            if rounds > _MUTE_ROUNDS and not self._statuses[name].address:
                self._statuses[name] = WorkerStatus()
        for name in [name for name, asked in self._asked.items() if asked in answered]:
            del self._unanswered[name]
            try:
                self._statuses[name] = WorkerStatus(*ray.get(self._asked.pop(name)))
            except RayError as error:  # Unless its constructor failed, it is being restarted.
                failed = getattr(error, "actor_init_failed", False)
                fault = str(error).splitlines()[-1] if failed else None
                self._statuses[name] = WorkerStatus(fault=fault)


def _needs_of_a_rank(spec: WorkerSpec) -> dict[str, Any] | None:
    """Size one process. That is for good, so give None until there is a node to size it by."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if not (nodes := [each for each in nodes if each.get("CPU")]):
        return None
    has_roles = any(name.startswith("rorqual-") for each in nodes for name in each)
    role = f"rorqual-{spec.role}"
    nodes = [each for each in nodes if role in each] or nodes
    on_gpu = spec.takes_gpu and any("GPU" in each for each in nodes)
    # Unless told its threads, a process uses all the cores of its node.
    usual = 1 if on_gpu else min(each["CPU"] for each in nodes)
    return {
        "num_cpus": spec.share(spec.engine.world_size).threads or usual,
        "num_gpus": int(on_gpu),
        "resources": {role: 1} if has_roles else {},
    }


def main(gateway: socket.socket, address: str, namespace: str) -> None:
    try:
        ray.init(address, namespace=namespace, logging_level=logging.ERROR)
    except Exception as error:  # It raises many kinds.
        reason = str(error).strip().partition("\n")[0]
        fault = Fault.of(StartupError(f"cannot join Ray at {address}: {reason}"))
        read_message(gateway)
        write_message(gateway, ANSWERS.encode(fault))
        return
    driver = RayDriver()
    while message := read_message(gateway):
        write_message(gateway, ANSWERS.encode(Statuses(driver.apply(ORDERS.decode(message)))))


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        main(socket.socket(fileno=0), *sys.argv[1:])
