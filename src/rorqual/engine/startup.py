"""Loads all that an engine runs: the back end, with any drafter and vision encoder."""

from blake3 import blake3

from rorqual.backends.expert_parallel.member import Member
from rorqual.backends.opening import open_backend
from rorqual.backends.ops import BlockDrafter, Drafter, Model, MultiTokenPredicting, SelfDrafting
from rorqual.backends.pipeline.stage import Stage
from rorqual.backends.step import Backend
from rorqual.core.errors import (
    StartupError,
)
from rorqual.core.options import EngineOptions, phrase_file
from rorqual.core.service import ServiceInfo
from rorqual.engine.encoder import Encoder
from rorqual.models.vision import Multimodal
from rorqual.store.store import Store
from rorqual.util.host import return_free_memory


def load(
    model: Model,
    options: EngineOptions,
    store: Store,
    drafter: Drafter | None,
    member: Member | Stage | None,
) -> tuple[Backend, Encoder | None, ServiceInfo]:
    if options.world_size > 1 and not member:
        name = "expert" if options.expert_parallel > 1 else "pipeline"
        raise StartupError(f"{name}-parallel is for serving; this command runs in one process")
    if (options.max_context or 0) > model.max_context:
        raise StartupError(
            f"max_context is {options.max_context}, but the model has {model.max_context}"
        )
    drafter = choose_drafter(model, options, drafter)
    backend = open_backend(model, options, drafter, member)
    numerics_id, encoder = backend.numerics_id, None
    if isinstance(model, Multimodal):
        encoder = Encoder.open(model.tower, backend, options.weights, store.metadata)
        numerics_id = blake3(f"{numerics_id} {encoder.numerics_id}".encode()).hexdigest(16)
    room = backend.limits.context_with(encoder.span if encoder else 0)
    context = options.max_context or min(model.max_context, room, options.context_cap or room)
    if context > room:
        raise StartupError(
            f"too little memory: max_context is {context}, but the KV cache holds {room} tokens"
        )
    kind = "DSpark" if isinstance(drafter, BlockDrafter) else "MTP"
    drafts = "no" if options.draft == "off" else f"{kind} and lookup" if drafter else "lookup"
    drafts = "phrase and lookup" if phrase_file(options.draft) else drafts
    info = ServiceInfo(
        numerics_id=numerics_id,
        vocab_size=model.vocab_size,
        max_context=context,
        replayed=backend.limits.replayed,
        summary=f"{backend.summary}, context of {context} tokens, {drafts} drafts, {store.summary}",
    )
    return_free_memory()  # Parsing a tokenizer leaves tens of megabytes behind.
    return backend, encoder, info


def choose_drafter(model: Model, options: EngineOptions, given: Drafter | None) -> Drafter | None:
    """Give the drafter that was named, or by default the checkpoint's own."""
    if isinstance(model, SelfDrafting):
        if given:
            raise StartupError("this family of models takes only the drafter in its own checkpoint")
        return model.drafter if options.draft is None else None
    if isinstance(model, MultiTokenPredicting) and options.draft is None:
        return given or model.mtp_head()
    return given
