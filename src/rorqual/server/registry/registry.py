"""Finds the model that a request names, among those that its key may use."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from rorqual.core.errors import WrongKindError
from rorqual.core.metadata import MetadataStore
from rorqual.core.options import ModelKind
from rorqual.core.service import ServiceStats, TierStats, add_up
from rorqual.frontend.pipeline import Pipeline
from rorqual.server.auth.key import Key
from rorqual.server.errors import HttpError
from rorqual.server.registry.model import FixedModel, ServedModel
from rorqual.store.erasure import Erasures


class Records(NamedTuple):
    """The tenants' records that belong to no model, such as stored responses."""

    metadata: MetadataStore
    erasures: Erasures
    retention: float  # For keys with none of their own.


@dataclass(frozen=True)
class ModelRegistry:
    models: Sequence[ServedModel]
    records: Records
    default: str | None = None  # It serves the requests that name none of the models.
    summary: str = ""  # How they run, in one line for the log.
    shared_tiers: Callable[[], Iterable[TierStats]] = tuple  # Which no model counts as its own.

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        """Serve one model, under any name."""
        records = Records(pipeline.metadata, pipeline.erasures, pipeline.retention)
        return cls(
            [FixedModel(pipeline)], records, pipeline.model_name, pipeline.service.info.summary
        )

    @property
    def has_several(self) -> bool:
        return len(self.models) > 1

    def offered_to(self, key: Key | None) -> list[ServedModel]:
        return [each for each in self.models if not key or key.may_use(each.name)]

    def find(self, name: str | None, key: Key | None, kind: ModelKind | None = None) -> ServedModel:
        """Give the model for a route that takes this kind, or refuse with those that would do."""
        offered = self.offered_to(key)
        fitting = [each for each in offered if not kind or each.kind in (kind, None)]
        by_name = {each.name: each for each in self.models}
        named = by_name.get(name or "") if self.has_several else self.models[0]
        if (model := named or by_name.get(self.default or "")) and model in fitting:
            return model
        # One whose checkpoint cannot be opened would not do, though its own requests learn why.
        names = [each.name for each in fitting if each.kind]
        if not (name or named) and len(names) == 1:
            return by_name[names[0]]
        instead = f"use {', '.join(names)}" if names else "none that is served would do"
        if named and named not in offered:
            message = f"the model {named.name} is not for this key; {instead}"
            raise HttpError(403, "model_not_allowed", message, "model")
        if named and named.kind and kind:
            raise WrongKindError(named.name, named.kind, kind, names)
        if not name:
            raise HttpError(400, "invalid_request", f"model is required; {instead}", "model")
        message = f"there is no model {name!r:.80}; {instead}"
        raise HttpError(404, "model_not_found", message, "model")

    def stats(self) -> ServiceStats:
        """Give the figures of all models together. There is an outage only if none can serve."""
        statuses = [model.status() for model in self.models]
        if not self.has_several:
            return statuses[0].stats
        shared = ServiceStats(tiers=(TierStats(name="memory"), *self.shared_tiers()))
        total = add_up([shared, *(each.stats for each in statuses)])
        can_serve = any(not (each.stats.outage or each.state == "failed") for each in statuses)
        return replace(total, outage=None if can_serve else "no model can serve")
