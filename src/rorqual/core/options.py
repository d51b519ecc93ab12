"""How an engine is set up. The command line and `LLM` both end here."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from rorqual.core.errors import StartupError

BackendName = Literal["cpu", "torch"]
Isa = Literal["avx512-vnni", "avx512", "avx-vnni", "avx2", "i8mm", "neon", "portable"]
WeightFormat = Literal["q8", "q4", "stored"]
KvFormat = Literal["k16v8", "q8", "f16"]
Replay = Literal["off", "decoder", "both"]
ModelKind = Literal["generate", "embed", "rerank"]
LogLevel = Literal["debug", "info", "warning", "error"]
PrefixRule = Literal["billing", "tool-order", "schema-order", "system-in-place", "replay", "date"]

MAX_THREADS = 1024
PREFIX_RULES: frozenset[PrefixRule] = frozenset(get_args(PrefixRule))


def phrase_file(draft: str | None) -> Path | None:
    """Give the file of mined phrases that the `draft` option names, if it names one."""
    return Path(draft) if draft and draft.lower().endswith(".json") else None


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineOptions:
    """How an engine runs its model. `None` lets it choose from the model and the machine."""

    backend: BackendName = "cpu"
    device: str | None = None  # For the torch back end.
    threads: int | None = None
    isa: Isa | None = None
    weights: WeightFormat | None = None
    lora: str | None = None  # An adapter's folder or name on the hub.
    kv: KvFormat | None = None
    memory: int | None = None  # Bytes of KV held in memory.
    max_context: int | None = None
    context_cap: int | None = None  # As `max_context`, but a model that has less keeps its own.
    max_queue: int = 1024  # Requests that may wait for their first token.
    replay: Replay | None = None
    draft: str | None = None  # "off", "lookup", a file of phrases, or a drafter's folder or name.
    pipeline_parallel: int = 1  # Stages that share the layers.
    expert_parallel: int = 1  # Ranks that share the experts.
    redundant_experts: int = 0  # Further copies in each layer, at least.
    rebalance_steps: int = 1000  # 0 never moves an expert.

    def __post_init__(self) -> None:
        optional = {"weights": WeightFormat, "kv": KvFormat, "isa": Isa, "replay": Replay}
        for name, kind in {"backend": BackendName, **optional}.items():
            value = getattr(self, name)
            if value not in get_args(kind) and not (value is None and name in optional):
                raise StartupError(f"{name} must be {' or '.join(get_args(kind))}, not {value!r}")
        of_groups = {"pipeline_parallel": 1, "expert_parallel": 1}
        of_groups |= {"redundant_experts": 0, "rebalance_steps": 0}
        counts = dict.fromkeys(("threads", "memory", "max_context", "context_cap", "max_queue"), 1)
        for name, least in (counts | of_groups).items():
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < least):
                raise StartupError(f"{name} must be a whole number from {least} up, not {value!r}")
        if self.draft is not None and not (isinstance(self.draft, str) and self.draft):
            raise StartupError(
                f"draft must be off, lookup or a drafter's folder, not {self.draft!r}"
            )
        if self.lora is not None and not (isinstance(self.lora, str) and self.lora):
            raise StartupError(f"lora must be an adapter's folder or name, not {self.lora!r}")
        if (self.threads or 1) > MAX_THREADS:
            raise StartupError(f"threads must be at most {MAX_THREADS}, not {self.threads}")
        if self.pipeline_parallel > 1 and self.expert_parallel > 1:
            raise StartupError("pipeline-parallel and expert-parallel do not combine; choose one")
        self._check_backend()

    @property
    def world_size(self) -> int:
        """The number of processes, or ranks, that run the model."""
        return self.pipeline_parallel * self.expert_parallel

    @property
    def takes_gpu(self) -> bool:
        return self.backend != "cpu" and self.device not in ("cpu", "interpreter")

    def kv_format(self, integer_weights: bool = False) -> KvFormat:
        """Choose the cache's format. On the CPU, attention multiplies integers if products do."""
        return self.kv or ("k16v8" if self.backend == "cpu" and integer_weights else "f16")

    def _check_backend(self) -> None:
        if self.device is not None and not (isinstance(self.device, str) and self.device):
            raise StartupError(f"device must be a name such as cuda:0, not {self.device!r}")
        if self.backend == "cpu" and self.device not in (None, "cpu"):
            raise StartupError(f"device is {self.device}, which needs backend torch")
        if self.backend == "torch" and self.isa:
            raise StartupError("isa is for the cpu back end; leave it out with backend torch")
        if self.backend == "torch" and self.kv == "k16v8":
            raise StartupError("kv k16v8 is for the cpu back end; backend torch has f16 and q8")
        if self.backend == "torch" and self.weights not in (None, "stored"):
            raise StartupError(
                f"weights is {self.weights}, but the torch back end keeps them as stored; "
                "leave the option out, or use a checkpoint in FP8 or MXFP4"
            )


@dataclass(frozen=True, slots=True, kw_only=True)
class StoreOptions:
    """Where the store is, and its limits, which hold for each tier by itself."""

    # Folders or s3:// URLs, nearest first. `None` is the user's cache folder; empty is no store.
    locations: tuple[str, ...] | None = None
    sizes: tuple[int, ...] = ()  # Bytes: none for the default, one for all tiers, or one for each.
    retention: float = 3 * 24 * 3600  # Idle seconds, for requests that name none.
    daily_writes: int | None = None  # Bytes.
    key_file: Path | None = None  # Encrypts the records.


@dataclass(frozen=True, slots=True, kw_only=True)
class FleetLayout:
    """Which workers a fleet has, and where they run."""

    workers: Mapping[str, tuple[int, int]]  # The least and the most, by role.
    name: str
    ray_address: str | None
    index: str | None
    secret_file: Path | None
    max_wait: float  # Seconds.
    drain_seconds: float
    keep_workers: bool
    world_sizes: Mapping[str, int] = field(default_factory=dict)  # Of roles with their own.

    def __post_init__(self) -> None:
        if (self.workers or not self.ray_address) and {"decode", "all"}.isdisjoint(self.workers):
            raise StartupError("a fleet needs workers: give --prefill N --decode N, or --all N")
        if not re.fullmatch(r"[\w.-]{1,64}", self.name, re.ASCII):
            raise StartupError(f"fleet-name takes letters, digits, . - and _, not {self.name!r}")
        for role, ranks in self.world_sizes.items():
            if ranks < 1:
                raise StartupError(f"{role}-expert-parallel must be 1 or more, not {ranks}")
        if self.keep_workers and not self.ray_address:
            raise StartupError("keep-workers needs --ray-address: local workers end with the fleet")
        if self.ray_address is not None and not re.fullmatch(r"auto|[^/]+:\d+", self.ray_address):
            raise StartupError(f"ray-address must be HOST:PORT or auto, not {self.ray_address!r}")


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    """All that one model is served with."""

    name: str
    model: str  # A name on the hub, a folder or a file.
    engine: EngineOptions
    chat_template: Path | None = None
    without_rules: Sequence[str] | None = None
    image_hosts: Sequence[str] | None = None
    reasoning_budget: int | None = None
    sampling: Mapping[str, float] = field(default_factory=dict)
    layout: FleetLayout | None = None  # In a fleet.
