"""The calls that a worker answers, each with a stream of replies."""

from dataclasses import dataclass, replace
from typing import Literal

from rorqual.core.events import Event
from rorqual.core.request import Request
from rorqual.core.service import ServiceInfo, ServiceStats
from rorqual.distributed.policies.work import Costs, Load
from rorqual.engine.connector.peer import KvChunk, PullRequest

Role = Literal["encode", "prefill", "decode", "all"]

_NO_LOAD = Load()


@dataclass(frozen=True, slots=True)
class Watch:
    """Asks for a `WorkerReport` now and at every heartbeat, for as long as the engine works."""


@dataclass(frozen=True, slots=True)
class Generate:
    """Submits a request. The replies are its events, or `Moved` in place of the rest of them."""

    request: Request
    load: Load = _NO_LOAD  # As the gateway counts it, for other gateways to see.
    embeddings_from: tuple[str | None, ...] = ()  # For each image, a worker that has encoded it.


@dataclass(frozen=True, slots=True)
class Fetch:
    """Tells a worker to pull a request's KV from the memory of the worker at `source`."""

    request: Request
    source: str
    follows: bool  # The source is still computing it.
    load: Load = _NO_LOAD
    in_turn: bool = False  # After other such fetches, which may bring the same prefix.


@dataclass(frozen=True, slots=True)
class Export:
    """Asks the source of a `Fetch` for the KV. The replies are chunks of it."""

    request: Request
    wanted: PullRequest
    follows: bool


@dataclass(frozen=True, slots=True)
class Encode:
    """Tells a worker to encode a request's images, and to keep their embeddings."""

    request: Request
    load: Load


@dataclass(frozen=True, slots=True)
class GetEmbedding:
    """Asks for the `Embedding` of a request's one image. There is no reply if it is unknown."""

    request: Request


@dataclass(frozen=True, slots=True)
class Retire:
    """Tells a worker to take no new work, and to hand over what still runs after `seconds`."""

    seconds: float
    waits: bool = False  # The call ends only once the worker has retired.


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerReport:
    """A worker's state, which is all that a gateway knows of it."""

    role: Role
    model: str
    host: str
    pid: int
    info: ServiceInfo
    stats: ServiceStats
    costs: Costs
    others: Load  # What all but this gateway have given it.
    capacity: int  # Tokens of KV in memory.
    cache_seconds: float  # How long an idle prefix lasts in that memory.
    stores: bool
    work: float  # Seconds of prompts and images that it has been given, from the start.
    received_tokens: int
    retiring: bool
    rank_pids: tuple[int, ...] = ()  # If it is a group of ranks that share the experts.


@dataclass(frozen=True, slots=True)
class Embedding:
    data: bytes


@dataclass(frozen=True, slots=True)
class Moved:
    """Says that the worker is retiring. It keeps the request's KV for another to fetch."""


RpcCall = Watch | Generate | Fetch | Export | Encode | GetEmbedding | Retire
RpcReply = Event | WorkerReport | KvChunk | Embedding | Moved


def prefix_of(request: Request) -> Request:
    """Strip a request down to what names its KV."""
    return Request(
        id=request.id,
        prompt=request.prompt,
        output=request.output,
        images=[replace(image, file=b"") for image in request.images],
        scope=request.scope,
        retention=request.retention,
    )
