"""The pipeline turns prompts into a generation. Every API, and `LLM`, goes through it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NamedTuple, Self

from rorqual.core.errors import ContextOverflowError, ErasedError, WrongKindError
from rorqual.core.metadata import MemoryMetadata, MetadataStore
from rorqual.core.options import PREFIX_RULES, ModelKind, PrefixRule, StoreOptions
from rorqual.core.request import DEFAULT_TENANT, Image, ReasoningBudget, Scope
from rorqual.core.service import Service
from rorqual.frontend.chat_prompt import ChatPrompt, render_chat, reply_spec
from rorqual.frontend.conversation import Conversation, Display, Format
from rorqual.frontend.detokenizer import Detokenizer, LineScanner, StopScanner
from rorqual.frontend.erasable import ErasableService
from rorqual.frontend.generation import Generation
from rorqual.frontend.grammars.replies import text_grammar
from rorqual.frontend.images import ImageLoader
from rorqual.frontend.infill import Infill
from rorqual.frontend.markup import NO_MARKUP
from rorqual.frontend.miss_analysis.detector import MissDetector
from rorqual.frontend.miss_analysis.miss import ExpectedHit
from rorqual.frontend.pending import PendingResults
from rorqual.frontend.pooling_format import PoolingFormat
from rorqual.frontend.prefix_hints import HintCache, PrefixHints
from rorqual.frontend.prefix_rules import replay
from rorqual.frontend.prefix_rules.digests import digest
from rorqual.frontend.prefix_rules.histories import Histories
from rorqual.frontend.prefix_rules.metadata import ScopedMetadata
from rorqual.frontend.reasoning import ReasoningDisplay, reasoning_budget
from rorqual.frontend.reply import Reply
from rorqual.frontend.reply_parser import ReplyParser, ReplySpec
from rorqual.frontend.settings import Settings
from rorqual.frontend.text_processor import TextProcessor
from rorqual.store.erasure import Erasures, Permit
from rorqual.util.lru import ScopedLru

Prompt = Conversation | Infill | str | Sequence[int]
MessageCache = ScopedLru[Any]  # What the APIs have read of long histories.


class CacheAccess(NamedTuple):
    """This says whose cache a request uses, how long its data is kept, and under which permit."""

    scope: Scope
    retention: float
    permit: Permit


@dataclass(frozen=True, slots=True)
class _Rendered:
    ids: Sequence[int]
    spec: ReplySpec
    grammar: str | None
    images: Sequence[Image] = ()
    new_text: bool = False  # The reply begins a text, and does not continue one.
    on_end: Callable[[Reply], None] | None = None
    expected_hit: ExpectedHit | None = None
    prefixes: tuple[int, int | None] = (0, None)  # The lengths of the shared and the stable one.
    budget: ReasoningBudget | None = None
    display: Display = "apart"
    ends: frozenset[int] = frozenset()  # Beside the model's end tokens.


@dataclass(frozen=True, slots=True)
class Pipeline:
    """A pipeline is one model's front end, and the service that computes its tokens."""

    model_name: str
    processor: TextProcessor
    service: Service
    retention: float = StoreOptions().retention  # A request may ask for less, never for more.
    tenant: str = DEFAULT_TENANT
    metadata: MetadataStore = field(default_factory=MemoryMetadata)
    rules: Collection[PrefixRule] = PREFIX_RULES
    reasoning_budget: int | None = None  # For a conversation that has none of its own.
    clock: Callable[[], datetime] = datetime.now
    image_loader: ImageLoader = field(default_factory=ImageLoader)
    erasures: Erasures = field(default_factory=Erasures)
    miss_detector: MissDetector | None = field(default_factory=MissDetector)  # It only observes.
    pending: PendingResults = field(default_factory=PendingResults)
    read_messages: MessageCache = field(default_factory=lambda: ScopedLru(64 << 20))
    _absent: ScopedLru[bool] = field(default_factory=lambda: ScopedLru(32 << 20))
    _histories: Histories = field(default_factory=Histories)
    _hints: HintCache = field(default_factory=lambda: ScopedLru(8 << 20))

    def for_tenant(self, tenant: str, retention: float | None = None) -> Self:
        retention = self.retention if retention is None else retention
        return replace(self, tenant=tenant, retention=retention)

    def served_as(self, name: str | None, sampling: Mapping[str, float]) -> Self:
        """Give the model an operator's name, and sampling defaults in place of its checkpoint's."""
        defaults = self.processor.defaults
        defaults = replace(defaults, sampling=defaults.sampling_with(sampling))
        processor = replace(self.processor, defaults=defaults)
        return replace(self, model_name=name or self.model_name, processor=processor)

    @property
    def kind(self) -> ModelKind:
        return self.processor.kind

    def require(self, kind: ModelKind) -> None:
        """Refuse work that takes another kind of model."""
        if kind != self.kind:
            raise WrongKindError(self.model_name, self.kind, kind)

    def pooling_format(self, kind: ModelKind) -> PoolingFormat:
        self.require(kind)
        assert self.processor.pooling
        return self.processor.pooling

    def prepare(self, request_id: str, prompts: Sequence[Prompt], settings: Settings) -> Generation:
        """Render and check the prompts, but submit nothing. It may be slow, on any thread."""
        self.require("generate")
        stops, tokenizer = settings.stop_strings(), self.processor.tokenizer
        scope, retention, permit = access = self._prompt_access(settings)
        with permit.hold():
            rendered = [
                self._render_chat(prompt, access)
                if isinstance(prompt, Conversation)
                else self._render_raw(prompt, settings.format)
                for prompt in prompts
            ]
        by_prompt: list[list[Reply]] = []
        for number, each in enumerate(rendered):
            requests = self.processor.defaults.requests(
                request_id,
                each.ids,
                settings,
                scope,
                retention,
                each.grammar,
                each.budget,
                each.images,
                *each.prefixes,
                more_ends=each.ends,
            )
            by_prompt.append(replies := [])
            for index, request in enumerate(requests, number * settings.n):
                markup, limits = each.spec.markup, settings.line_limits
                scanner = LineScanner(stops, limits) if limits else StopScanner(stops)
                text = Detokenizer(tokenizer, new_text=each.new_text, stand_ins=markup.stand_ins)
                parser, display = ReplyParser(each.spec), ReasoningDisplay(each.display)
                replies.append(
                    Reply(index, request, text, parser, scanner, markup, display, each.on_end)
                )
        service = ErasableService(self.service, self.erasures, permit)
        expected_hits = [each.expected_hit for each in rendered]
        return Generation(service, by_prompt, expected_hits, settings.max_unread_logprobs)

    def tokenize(self, chat: Conversation, settings: Settings | None = None) -> Sequence[int]:
        """Give the ids that `prepare` would submit, even well beyond the context."""
        access = self._prompt_access(settings or Settings())
        with access.permit.hold():
            prompt = self._render(
                chat, self._scoped_metadata(access, chat), self.max_counted_tokens
            )
        return prompt.encoded.ids.tolist()

    @property
    def max_counted_tokens(self) -> int:
        """This is well beyond the context, since callers count tokens to learn how much to cut."""
        return max(2**18, 2 * self.service.info.max_context)

    def cache_access(self, settings: Settings) -> CacheAccess:
        """Give a request access to its tenant's cache. This may wait for a purge to end."""
        scope = Scope(self.tenant, settings.cache_salt or "")
        return CacheAccess(scope, self.retention, self.erasures.admit(self.tenant))

    def erase(self, selects: Callable[[str], bool]) -> None:
        """Forget all that the front end has cached for the selected tenants."""
        caches = self._absent, self._histories, self._hints, self.miss_detector, self.image_loader
        for cache in (*caches, self.read_messages, self.processor.chat, self.processor.tool_chat):
            if cache is not None:
                cache.erase(selects)

    def _prompt_access(self, settings: Settings) -> CacheAccess:
        # A request may shorten the retention of its prompt, but not of a stored response.
        retention = min(self.retention, settings.retention)
        return self.cache_access(settings)._replace(retention=retention)

    def _render_raw(
        self, prompt: Infill | str | Sequence[int], format_: Format | None
    ) -> _Rendered:
        limit = self.service.info.max_context
        if isinstance(prompt, Infill):
            infill = self.processor.require_infill()
            ids, files_end, line_start = infill.encode(prompt, limit)
            rendered = self._render_raw(ids, format_)
            return replace(rendered, prefixes=(files_end, line_start), ends=infill.stop_tokens)
        if isinstance(prompt, str):
            prompt = self.processor.encode_text(prompt, limit)
        self._check_length(prompt)
        return _Rendered(prompt, ReplySpec(NO_MARKUP), text_grammar(format_) if format_ else None)

    def _render_chat(self, conversation: Conversation, access: CacheAccess) -> _Rendered:
        chat, limit = self.processor.chat_for(conversation), self.service.info.max_context
        metadata = self._scoped_metadata(access, conversation)
        prompt = self._render(conversation, metadata, limit)
        self._check_length(prompt.encoded.ids)
        spec, grammar = reply_spec(prompt, chat)
        compared = self.miss_detector and self.miss_detector.compare(
            prompt, chat.tokenizer, access.scope, self.clock()
        )

        def on_end(reply: Reply) -> None:
            if reply.cached_tokens is None:  # The prompt was never computed.
                return
            with suppress(ErasedError), access.permit.hold():
                turn = replay.generated_turn(reply, prompt.conversation, prompt.digests, chat)
                if turn and "replay" in self.rules and chat.ends_turns:
                    replay.remember(turn, prompt.encoded, metadata)
                if compared:
                    compared.record(self.clock(), access.retention, turn)

        ids, new_text = prompt.encoded.ids.tolist(), not prompt.conversation.continue_final
        expected_hit = compared.expected_hit if compared else None
        hints = PrefixHints(prompt, chat, access.scope, limit, self._hints)
        prefixes = hints.shared_prefix(), hints.stable_prefix()
        budget = reasoning_budget(prompt.conversation, spec, chat.controls, self.reasoning_budget)
        return _Rendered(
            ids,
            spec,
            grammar,
            prompt.images,
            new_text,
            on_end,
            expected_hit,
            prefixes,
            budget,
            conversation.display,
        )

    def _render(self, given: Conversation, metadata: ScopedMetadata, limit: int) -> ChatPrompt:
        chat = self.processor.chat_for(given)
        loaded = self.image_loader.load(given, chat.image_layout, metadata, limit)
        return render_chat(loaded, chat, self.rules, metadata, self._histories, limit, self.clock())

    def _scoped_metadata(self, access: CacheAccess, conversation: Conversation) -> ScopedMetadata:
        template = self.processor.chat_for(conversation).template
        model = digest(digest(b"", self.service.info.numerics_id), template.source)
        return ScopedMetadata(self.metadata, self._absent, access.scope, access.retention, model)

    def _check_length(self, ids: Sequence[int]) -> None:
        # The service would say so too, but only after all the prompts are tokenised.
        if len(ids) > (limit := self.service.info.max_context):
            raise ContextOverflowError(len(ids), limit)
