"""A request's part of a worker's load, as both the worker and its gateway count it."""

from collections.abc import Iterable
from functools import reduce

from rorqual.core.events import Prefilled, Prefilling, Token
from rorqual.distributed.messages import RpcReply
from rorqual.distributed.policies.work import Costs, Load


class RequestLoad:
    """The load of one request, which changes as its replies come."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._grown = 0

    @property
    def load(self) -> Load:
        return self._load._replace(tokens=self._load.tokens + self._grown * self._load.streams)

    def follow(self, reply: RpcReply, prompt: int, costs: Costs) -> bool:
        """Count a reply, and tell whether the worker may now have room for another prompt."""
        if isinstance(reply, Token):
            self._grown += 1
        elif isinstance(reply, Prefilling | Prefilled):
            done = reply.done_tokens if isinstance(reply, Prefilling) else prompt
            seconds = costs.computing(done, prompt)
            self._load = self._load._replace(seconds=seconds, longest=seconds)
            return True
        return False


def total(requests: Iterable[RequestLoad], start: Load) -> Load:
    return reduce(Load.plus, (each.load for each in requests), start)
