"""What a worker is started with, what it reports as it starts, and what launchers are told."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self, get_args

from rorqual.backends.expert_parallel.rank import Rank
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions, LogLevel, StoreOptions
from rorqual.distributed.messages import Role
from rorqual.distributed.secret import Secret


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerSpec:
    """All that a worker is started with. Its paths must mean the same on every node."""

    # As MODULE:FUNCTION. Given this spec, it returns an `Engine` and the model's identity.
    # For a pipeline's later stages, a `Relay` takes the engine's place.
    engine_factory: str
    model: str
    chat_template: Path | None = None
    engine: EngineOptions  # Its threads and memory are the whole worker's: its ranks share them.
    store: StoreOptions
    log_level: LogLevel = "info"
    role: Role = "all"
    drain_seconds: float = 0
    secret_file: str = ""
    secret_check: str = ""  # Tells whether that file is the gateway's.
    rank: Rank | None = None  # If the process is one rank of a group.
    cpus: tuple[int, ...] = ()  # Its CPU affinity, if it has one.

    @property
    def is_group(self) -> bool:
        return self.engine.world_size > 1 and not self.rank

    @property
    def takes_gpu(self) -> bool:
        return self.engine.takes_gpu

    def share(self, ranks: int) -> EngineOptions:
        """Give the options of each of so many ranks."""
        threads, memory = self.engine.threads, self.engine.memory
        threads, memory = threads and max(threads // ranks, 1), memory and -(-memory // ranks)
        return replace(self.engine, threads=threads, memory=memory)

    def in_group_of(self, ranks: int) -> Self:
        """Give the spec for a group that may have shrunk. A pipeline never does."""
        if self.engine.pipeline_parallel > 1:
            return self
        return replace(self, engine=replace(self.engine, expert_parallel=ranks))

    def open_secret(self, host: str) -> Secret:
        if (secret := Secret(Path(self.secret_file))).check != self.secret_check:
            raise StartupError(f"the fleet secret {secret.path} on {host} is not the gateway's")
        return secret


class WorkerStatus(NamedTuple):
    """A worker's latest word to its launcher. It is empty while the worker has no process."""

    pid: int | None = None
    address: str | None = None  # While it serves.
    fault: str | None = None  # Why it never will.
    blameless: bool = False  # The fault is only that another rank has broken its group.


class WorkerName(NamedTuple):
    """A worker's name, which is all that managers know of each other's workers."""

    role: Role
    generation: int  # Each change of the specs begins a new one.
    number: int
    digest: str  # Of the generation's specs.

    @property
    def era(self) -> tuple[int, str]:
        """The order of generations. Gateways that start together may take the same number."""
        return self.generation, self.digest

    def __str__(self) -> str:
        return f"{self.role}-{self.generation}.{self.number}-{self.digest}"

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """Give None for the name of a Ray actor that is no worker."""
        match name.replace(".", "-").split("-"):
            case [role, generation, number, digest] if role in get_args(Role):
                if generation.isdecimal() and number.isdecimal():
                    return cls(role, int(generation), int(number), digest)  # type: ignore[arg-type]
        return None


@dataclass(frozen=True, slots=True, kw_only=True)
class Orders:
    """What a manager asks of its launcher in one round, by the workers' names."""

    start: dict[str, WorkerSpec] = field(default_factory=dict)
    stop: list[str] = field(default_factory=list)
    restart: list[str] = field(default_factory=list)
    known: list[str] = field(default_factory=list)  # They answer, so nobody need ask after them.
