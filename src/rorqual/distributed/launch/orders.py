"""What a gateway and its launcher say to each other."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self, get_args

import msgspec
from blake3 import blake3

from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.distributed.messages import Role
from rorqual.distributed.rpc.wire import Fault, Wire
from rorqual.distributed.secret import Secret

ROLES: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerSpec:
    """All that a worker is started with. Its paths must mean the same on every node."""

    role: Role
    model: str
    chat_template: str | None
    engine: EngineOptions
    store: StoreOptions
    secret_file: str
    secret_check: str  # Tells whether that file is the gateway's.
    drain_seconds: float

    def open_secret(self, host: str) -> Secret:
        if (secret := Secret(Path(self.secret_file))).check != self.secret_check:
            raise StartupError(f"the fleet secret {secret.path} on {host} is not the gateway's")
        return secret

    def encode(self) -> bytes:
        return msgspec.json.encode(self, enc_hook=str)


class Name(NamedTuple):
    """A worker's name in Ray. It is all that managers know of each other's workers."""

    role: Role
    generation: int  # Each change of the blueprints begins a new one.
    number: int
    digest: str  # Of the generation's blueprints.

    @property
    def era(self) -> tuple[int, str]:
        """Gateways that start together may take one generation, and must agree on the later."""
        return self.generation, self.digest

    def __str__(self) -> str:
        return f"{self.role}-{self.generation}.{self.number}-{self.digest}"

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """None for an actor that is no worker."""
        match name.replace(".", "-").split("-"):
            case [role, generation, number, digest] if role in ROLES:
                if generation.isdecimal() and number.isdecimal():
                    return cls(role, int(generation), int(number), digest)
        return None


def digest_of(*facts: object) -> str:
    return blake3(msgspec.json.encode(facts, enc_hook=str)).hexdigest(4)


@dataclass(frozen=True, slots=True, kw_only=True)
class Connect:
    """The first message."""

    address: str | None  # None starts a Ray on this machine.
    namespace: str
    token: str  # For that Ray.


@dataclass(frozen=True, slots=True, kw_only=True)
class Orders:
    """Every later one."""

    start: dict[str, bytes] = field(default_factory=dict)  # Encoded blueprints, by name.
    stop: list[str] = field(default_factory=list)
    restart: list[str] = field(default_factory=list)
    known: list[str] = field(default_factory=list)  # They answer, so Ray need not ask after them.


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """A worker's latest word through Ray. It is empty while it has no node, or is mute."""

    pid: int | None = None
    address: str | None = None  # Once it has loaded its model.
    fault: str | None = None  # Why it never will.


@dataclass(frozen=True, slots=True)
class Listing:
    """The answer to either."""

    seats: dict[str, WorkerStatus]


ASKED: Wire[Connect | Orders] = Wire(Connect | Orders)
ANSWERED: Wire[Listing | Fault] = Wire(Listing | Fault)
