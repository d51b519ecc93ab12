"""A model as the server sees it, whether it is always there or is loaded on demand."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

from rorqual.core.fairness import Owned
from rorqual.core.options import ModelKind
from rorqual.core.service import ServiceInfo, ServiceStats
from rorqual.frontend.pipeline import Pipeline


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelStatus:
    state: str  # "unloaded", "waiting", "loading", "loaded", "unloading" or "failed".
    info: ServiceInfo | None  # Known once it has been loaded.
    stats: ServiceStats  # Its counts go on across unloads.
    memory_bytes: int = 0  # Of the memory budget.
    loads: int = 1
    load_seconds: float = 0  # Of all its loads.
    failed_loads: int = 0
    fault: str | None = None  # Why it failed. This may name the server's files.


class ServedModel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> ModelKind | None:
        """What the model does. It is unknown while its checkpoint cannot be opened."""

    def status(self) -> ModelStatus: ...

    async def acquire(self, request: Owned, lease: ExitStack, weights: bool = True) -> Pipeline:
        """Wait until the model can serve, and keep it loaded until `lease` is closed.

        Without `weights`, the pipeline need only count tokens.
        """


@dataclass(frozen=True, slots=True)
class FixedModel:
    """A model that is loaded for as long as the server runs."""

    pipeline: Pipeline

    @property
    def name(self) -> str:
        return self.pipeline.model_name

    @property
    def kind(self) -> ModelKind:
        return self.pipeline.kind

    def status(self) -> ModelStatus:
        service = self.pipeline.service
        return ModelStatus(state="loaded", info=service.info, stats=service.stats())

    async def acquire(self, request: Owned, lease: ExitStack, weights: bool = True) -> Pipeline:
        return self.pipeline
