"""What gateways and workers say to each other. Each call is answered by a stream of replies."""

from dataclasses import dataclass, replace
from typing import Literal

from rorqual.core.events import Event
from rorqual.core.request import Request
from rorqual.core.service import ServiceInfo, ServiceStats
from rorqual.distributed.policies.work import Costs, Load
from rorqual.engine.connector.peer import KvChunk, PullRequest

Role = Literal["encode", "prefill", "decode", "all"]


@dataclass(frozen=True, slots=True)
class Watch:
    """Answered by a `Report` now and then, for ever."""


@dataclass(frozen=True, slots=True)
class Generate:
    """Answered by events, or by `Moved` in place of the rest of them."""

    request: Request
    load: Load  # As the gateway counts it, for other gateways to see.
    rows_from: tuple[str | None, ...] = ()  # For each image, a worker that has encoded it.


@dataclass(frozen=True, slots=True)
class Fetch:
    """Bring the request's KV from another worker's memory."""

    request: Request
    source: str
    follows: bool  # The source is still computing it.
    load: Load = Load()  # noqa: RUF009 (it is a tuple)


@dataclass(frozen=True, slots=True)
class Export:
    """The other side of `Fetch`, answered by parcels."""

    request: Request
    wanted: PullRequest
    follows: bool


@dataclass(frozen=True, slots=True)
class Encode:
    """Encode the request's images, and keep their rows."""

    request: Request
    load: Load


@dataclass(frozen=True, slots=True)
class AskRows:
    """Answered by the `Rows` of the request's one image, if they are known."""

    request: Request


@dataclass(frozen=True, slots=True)
class Retire:
    """Take no new work, hand over what still runs after so many seconds, and close."""

    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    role: Role
    model: str
    host: str
    pid: int
    info: ServiceInfo
    stats: ServiceStats
    costs: Costs
    others: Load  # What all but this gateway have given it.
    capacity: int  # Tokens of KV in memory.
    remembers: float  # Seconds for which an idle prefix lasts in that memory.
    stores: bool
    work: float  # Seconds of prompts and images that it has been given, from the start.
    received_tokens: int
    retiring: bool
    rank_pids: tuple[int, ...] = ()  # If it is a group of ranks that share the experts.


@dataclass(frozen=True, slots=True)
class Rows:
    data: bytes


@dataclass(frozen=True, slots=True)
class Moved:
    """The worker is retiring. It keeps the request's KV for another to fetch."""


Call = Watch | Generate | Fetch | Export | Encode | AskRows | Retire
Reply = Event | Report | KvChunk | Rows | Moved


def prefix_of(request: Request) -> Request:
    """No more of a request than names its KV."""
    return Request(
        id=request.id,
        prompt=request.prompt,
        output=request.output,
        images=[replace(image, file=b"") for image in request.images],
        scope=request.scope,
        retention=request.retention,
    )
