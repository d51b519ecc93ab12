"""From a model's name to a running pipeline. The commands and `LLM` both start here."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from blake3 import blake3

from rorqual.backends.expert_parallel.rank import Rank
from rorqual.backends.opening import check_weights, open_later_stage
from rorqual.backends.ops import Model
from rorqual.backends.pipeline.relay import Relay
from rorqual.core.errors import StartupError
from rorqual.core.options import (
    PREFIX_RULES,
    EngineOptions,
    FleetLayout,
    LogLevel,
    ModelKind,
    ModelSpec,
    PrefixRule,
    StoreOptions,
)
from rorqual.core.service import Service
from rorqual.distributed.fleet import Fleet, Portion
from rorqual.distributed.group.service import GroupService
from rorqual.distributed.spec import WorkerSpec
from rorqual.engine import Engine
from rorqual.engine.grammar import GrammarVocabulary
from rorqual.engine.startup import choose_drafter
from rorqual.frontend.images import ImageLoader
from rorqual.frontend.pipeline import Pipeline
from rorqual.frontend.text_processor import TextProcessor
from rorqual.images.fetching import Hosts
from rorqual.models import FAMILIES, bert, family_of, load_model
from rorqual.models.dspark import load_drafter
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.pooling_config import ENCODER_TYPES, read_pooling
from rorqual.store.store import Store
from rorqual.util.units import parse_duration, parse_size

Place = str | os.PathLike[str]
Size = int | str


@dataclass(frozen=True)
class ModelFrontend:
    """This is a model without its weights: all that stands in front of a service."""

    checkpoint: Checkpoint
    chat_template: Path | None
    processor: TextProcessor
    rules: frozenset[PrefixRule]
    image_loader: ImageLoader
    reasoning_budget: int | None = None

    @classmethod
    def open(
        cls,
        model: str,
        chat_template: Path | None = None,
        without_rules: Sequence[str] | None = None,
        image_hosts: Sequence[str] | None = None,
        reasoning_budget: int | None = None,
    ) -> Self:
        rules, budget = read_rules(without_rules), _read_budget(reasoning_budget)
        hosts = Hosts([image_hosts] if isinstance(image_hosts, str) else image_hosts or ())
        checkpoint = Checkpoint.open(model)
        family_of(checkpoint)
        processor = _load_processor(checkpoint, chat_template)
        return cls(checkpoint, chat_template, processor, rules, ImageLoader(hosts), budget)

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        settings = spec.chat_template, spec.without_rules, spec.image_hosts, spec.reasoning_budget
        return cls.open(spec.model, *settings)

    @classmethod
    def with_defaults(cls, checkpoint: Checkpoint) -> Self:
        processor = _load_processor(checkpoint, None)
        return cls(checkpoint, None, processor, PREFIX_RULES, ImageLoader(Hosts(())))

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def kind(self) -> ModelKind:
        return self.processor.kind

    @property
    def vocabulary(self) -> GrammarVocabulary:
        end_token = min(self.processor.defaults.stop_tokens, default=None)
        tokenizer = self.processor.tokenizer
        return GrammarVocabulary(tokenizer.to_json, end_token, tokenizer.pieces)

    def identity(self) -> str:
        """Give a digest that is equal wherever token ids mean the same, to a model of one shape."""
        config = json.dumps(self.checkpoint.config, sort_keys=True, default=str)
        return blake3((config + self.processor.tokenizer.to_json()).encode()).hexdigest(16)

    def network(self, options: EngineOptions) -> Model:
        """Describe the model, and download its weights unless the options do not suit them."""
        checkpoint = replace(self.checkpoint, check=partial(check_weights, options))
        return load_model(checkpoint, options.lora)

    def open_engine(self, options: EngineOptions, store: Store, rank: Rank | None = None) -> Engine:
        """Load the weights. The engine owns the store, which is closed if it fails to open."""
        options = self._suited(options)
        opener = partial(Engine.open_rank, rank) if rank else Engine.open
        try:
            network = self.network(options)
            drafter = load_drafter(options.draft)
            engine = opener(network, options, store, self.vocabulary, drafter)
        except BaseException:
            store.close()
            raise
        store.erasures.subscribe(engine.erase)
        return engine

    def open_stage(self, options: EngineOptions, rank: Rank) -> Relay:
        """Load the layers of a pipeline's later stage, which has neither engine nor store."""
        network = self.network(options := self._suited(options))
        drafter = choose_drafter(network, options, load_drafter(options.draft))
        return open_later_stage(rank, network, options, drafter)

    @contextmanager
    def running(
        self, options: EngineOptions, store: Store, storing: StoreOptions, log_level: LogLevel
    ) -> Iterator[Service]:
        """Run the model on this machine, as an engine or a group of ranks. It closes the store."""
        if options.world_size == 1:
            engine = self.open_engine(options, store)
            try:
                yield engine
            finally:
                engine.close()
                store.erasures.unsubscribe(engine.erase)  # Only now has it written its last.
            return
        with closing(store):  # The ranks open their own; this one is for metadata.
            load_drafter(options.draft)  # Or each rank would start before a bad one was refused.
            with closing(GroupService(self.worker_spec(options, storing, log_level))) as group:
                yield group

    @asynccontextmanager
    async def in_fleet(
        self, fleet: Fleet, layout: FleetLayout, spec: WorkerSpec, portion: Portion | None = None
    ) -> AsyncIterator[Pipeline]:
        """Run the model on workers like `spec`, behind a gateway."""
        if spec.engine.replay == "both":
            raise StartupError("a fleet refuses replay both: a request that moves would change")
        chat = self.processor.chat
        if "encode" in layout.workers and not (chat and chat.image_layout):
            raise StartupError(f"encode workers are for images, and {self.name} reads only text")
        identity = await asyncio.to_thread(self.identity)
        async with fleet.pools(layout, spec, identity, self.vocabulary, portion) as gateway:
            yield self.pipeline(gateway, fleet.store, spec.store.retention)

    def worker_spec(
        self, options: EngineOptions, storing: StoreOptions, log_level: LogLevel = "info"
    ) -> WorkerSpec:
        return WorkerSpec(
            engine_factory=f"{__name__}:{open_worker_engine.__name__}",
            model=self.checkpoint.exact_name,
            chat_template=self.chat_template and Path(self.chat_template),
            engine=options,
            store=storing,
            log_level=log_level,
        )

    def pipeline(self, service: Service, store: Store, retention: float) -> Pipeline:
        pipeline = Pipeline(
            self.name,
            self.processor,
            service,
            retention,
            metadata=store.metadata,
            rules=self.rules,
            reasoning_budget=self.reasoning_budget,
            image_loader=self.image_loader,
            erasures=store.erasures,
        )
        store.erasures.subscribe(pipeline.erase)
        return pipeline

    def _suited(self, options: EngineOptions) -> EngineOptions:
        return options if self.kind == "generate" else replace(options, draft="off")


@contextmanager
def open_pipeline(
    model: str,
    options: EngineOptions,
    chat_template: Path | None = None,
    store_options: StoreOptions = StoreOptions(),  # noqa: B008 (it is frozen)
    without_rules: Sequence[str] | None = None,
    image_hosts: Sequence[str] | None = None,
    reasoning_budget: int | None = None,
    log_level: LogLevel = "info",
) -> Iterator[Pipeline]:
    front = ModelFrontend.open(model, chat_template, without_rules, image_hosts, reasoning_budget)
    store = Store.open(store_options)
    with front.running(options, store, store_options, log_level) as service:
        yield front.pipeline(service, store, store_options.retention)


def open_worker_engine(spec: WorkerSpec) -> tuple[Engine | Relay, str]:
    """Open the engine of a worker or a rank, in its own process. Give the model's identity too."""
    front = ModelFrontend.open(spec.model, spec.chat_template)
    identity = front.identity()
    if spec.rank and spec.rank.index and spec.engine.pipeline_parallel > 1:
        return front.open_stage(spec.engine, spec.rank), identity
    return front.open_engine(spec.engine, Store.open(spec.store), spec.rank), identity


def open_processor(model: str, chat_template: Path | None = None) -> TextProcessor:
    """Open a model's tokenizer and template, without its weights."""
    return _load_processor(Checkpoint.open(model), chat_template)


def _load_processor(checkpoint: Checkpoint, chat_template: Path | None) -> TextProcessor:
    if pooling := read_pooling(checkpoint):
        is_encoder = pooling.model_type in ENCODER_TYPES
        second_segment = bert.Config.read(checkpoint).second_segment if is_encoder else 0
        return TextProcessor.load_pooling(checkpoint.folder, pooling, second_segment, chat_template)
    family = FAMILIES.get(str(checkpoint.config.get("model_type")))
    images = family.image_layout(checkpoint) if family and hasattr(family, "image_layout") else None
    return TextProcessor.load(
        checkpoint.folder, checkpoint.config, checkpoint.generation_config, chat_template, images
    )


def read_rules(without: Sequence[str] | None) -> frozenset[PrefixRule]:
    """Give the rules for stable prefixes that are left on."""
    names = [without] if isinstance(without, str) else without or ()
    if unknown := [name for name in names if name not in PREFIX_RULES]:
        known = ", ".join(sorted(PREFIX_RULES))
        raise StartupError(f"disable-rule takes {known}, not {unknown[0]!r}")
    return PREFIX_RULES.difference(names)


def _read_budget(tokens: int | None) -> int | None:
    if tokens is not None and not (type(tokens) is int and -1 <= tokens < 2**63):
        raise StartupError(f"reasoning-budget must be a number of tokens or -1, not {tokens!r}")
    return None if tokens == -1 else tokens


def read_store_options(
    store: Place | Sequence[Place] | None = None,
    store_size: Size | Sequence[Size] | None = None,
    retention: str | None = None,
    store_writes: Size | None = None,
    store_key: Place | None = None,
) -> StoreOptions:
    """Parse the store's options, as the commands and `LLM` take them."""
    places = [store] if isinstance(store, str | os.PathLike) else store
    if places is not None and not (
        isinstance(places, Sequence) and all(isinstance(p, str | os.PathLike) for p in places)
    ):
        raise StartupError(f'store must be a folder, an s3:// URL, a list or "none", not {store!r}')
    if places and "none" in places:
        if len(places) > 1:
            raise StartupError("store is none, so it cannot name other places too")
        places = []
    sizes = [store_size] if isinstance(store_size, int | float | str) else store_size or ()
    return StoreOptions(
        locations=None if places is None else tuple(os.fspath(place) for place in places),
        sizes=tuple(_positive_size("store-size", size) for size in sizes),
        retention=(
            StoreOptions().retention
            if retention is None
            else parse_duration("retention", str(retention))
        ),
        daily_writes=None if store_writes is None else _positive_size("store-writes", store_writes),
        key_file=None if store_key is None else Path(store_key),
    )


def _positive_size(option: str, given: Size | float) -> int:
    # Many programs read 0 as "no limit". Here it would empty the store.
    if not (size := parse_size(option, str(given))):
        raise StartupError(f"{option} must be above 0; to go without a store, set store to none")
    return size
