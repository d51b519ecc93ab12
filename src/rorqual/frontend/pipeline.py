"""From prompts to replies. Every wire format and the Python API go through here."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple, Self

from rorqual.core.errors import ContextOverflowError, ErasedError
from rorqual.core.metadata import MemoryMetadata, MetadataStore
from rorqual.core.options import PREFIX_RULES, PrefixRule, StoreOptions
from rorqual.core.request import DEFAULT_TENANT, Image, Scope
from rorqual.core.service import Service
from rorqual.frontend.conversation import Conversation, Format
from rorqual.frontend.detokenizer import Detokenizer
from rorqual.frontend.erasable import ErasableService
from rorqual.frontend.generation import Generation
from rorqual.frontend.grammars.replies import text_grammar
from rorqual.frontend.images import ImageLoader
from rorqual.frontend.markup import NO_MARKUP
from rorqual.frontend.miss_analysis.detector import MissDetector
from rorqual.frontend.miss_analysis.miss import ExpectedHit
from rorqual.frontend.miss_analysis.recent import RecentRequests
from rorqual.frontend.prefix_rules.digests import digest
from rorqual.frontend.prefix_rules.histories import Histories
from rorqual.frontend.prefix_rules.metadata import ScopedMetadata
from rorqual.frontend.reply import Reply
from rorqual.frontend.reply_parser import Expectation, ReplyParser
from rorqual.frontend.settings import Settings
from rorqual.frontend.stops import StopScanner
from rorqual.frontend.text_processor import TextProcessor
from rorqual.frontend.turn import Turn
from rorqual.store.erasure import Erasures, Permit
from rorqual.util.lru import Memo

Prompt = Conversation | str | Sequence[int]


class Custody(NamedTuple):
    """Custody says for whom a call's data is kept, for how long at most, and by what right."""

    scope: Scope
    retention: float
    permit: Permit


@dataclass(frozen=True, slots=True)
class _Prepared:
    ids: Sequence[int]
    expected: Expectation
    new_text: bool = False
    grammar: str | None = None
    expected_hit: ExpectedHit = field(default_factory=ExpectedHit)
    on_end: Callable[[Reply], None] | None = None
    images: Sequence[Image] = ()


@dataclass(frozen=True, slots=True)
class Pipeline:
    model_name: str
    processor: TextProcessor
    service: Service
    retention: float = StoreOptions().retention  # A request may ask for less, never for more.
    tenant: str = DEFAULT_TENANT
    metadata: MetadataStore = field(default_factory=MemoryMetadata)
    rules: Collection[PrefixRule] = PREFIX_RULES
    clock: Callable[[], datetime] = datetime.now
    image_loader: ImageLoader = field(default_factory=ImageLoader)
    erasures: Erasures = field(default_factory=Erasures)
    _absent: Memo[bool] = field(default_factory=lambda: Memo(32 << 20))
    _histories: Histories = field(default_factory=Histories)
    _recent: RecentRequests = field(default_factory=RecentRequests)

    def for_tenant(self, tenant: str, retention: float | None = None) -> Self:
        retention = self.retention if retention is None else retention
        return replace(self, tenant=tenant, retention=retention)

    def prepare(self, call_id: str, prompts: Sequence[Prompt], settings: Settings) -> Generation:
        """Tokenise and check, but start nothing. This may be slow, and may run on any thread."""
        stops = settings.stop_strings()
        scope, retention, permit = custody = self._cache_custody(settings)
        with permit.hold():
            prepared = [
                self._prepare_chat(prompt, custody)
                if isinstance(prompt, Conversation)
                else self._prepare_raw(prompt, settings.format)
                for prompt in prompts
            ]
        by_prompt = []
        for number, each in enumerate(prepared):
            requests = self.processor.defaults.requests(
                call_id, each.ids, settings, scope, retention, each.grammar, each.images
            )
            by_prompt.append(
                [
                    Reply(
                        index,
                        request,
                        self._detokenizer(each),
                        ReplyParser(each.expected),
                        StopScanner(stops),
                        each.on_end,
                    )
                    for index, request in enumerate(requests, number * settings.n)
                ]
            )
        service = ErasableService(self.service, self.erasures, permit)
        return Generation(service, by_prompt, [each.expected_hit for each in prepared])

    def tokenize(
        self, conversation: Conversation, settings: Settings | None = None
    ) -> Sequence[int]:
        """The ids that `prepare` would give, even well beyond the context."""
        limit = max(2**18, 2 * self.service.info.max_context)
        scope, retention, permit = self._cache_custody(settings or Settings())
        with permit.hold():
            return self._turn(conversation, scope, retention, limit).ids.tolist()

    def custody(self, settings: Settings) -> Custody:
        """Admit a call. This may wait for a purge, so keep it off the event loop."""
        scope = Scope(self.tenant, settings.cache_salt or "")
        return Custody(scope, self.retention, self.erasures.admit(self.tenant))

    def erase(self, selects: Callable[[str], bool]) -> None:
        """Forget all that the front end has cached for the selected tenants."""
        for cache in (self._absent, self._histories, self._recent, self.image_loader):
            cache.erase(selects)
        if self.processor.chat:
            self.processor.chat.erase(selects)

    def _cache_custody(self, settings: Settings) -> Custody:
        """A request may shorten the time for its cached prompt, but not for a stored response."""
        return self.custody(settings)._replace(retention=min(self.retention, settings.retention))

    def _prepare_raw(self, prompt: str | Sequence[int], format_: Format | None) -> _Prepared:
        if isinstance(prompt, str):
            prompt = self.processor.encode_text(prompt, self.service.info.max_context)
        self._check_length(prompt)
        grammar = text_grammar(format_) if format_ else None
        return _Prepared(prompt, Expectation(NO_MARKUP), grammar=grammar)

    def _prepare_chat(self, chat: Conversation, custody: Custody) -> _Prepared:
        scope, retention, permit = custody
        turn = self._turn(chat, scope, retention, self.service.info.max_context)
        self._check_length(turn.ids)
        expected, grammar = turn.expect()
        watch = MissDetector(
            turn, self.processor.tokenizer, self._recent, scope, self.clock().timestamp()
        )

        def on_end(reply: Reply) -> None:
            if reply.cached_tokens is not None:
                with suppress(ErasedError), permit.hold():
                    watch.served(self.clock().timestamp(), retention, turn.remember(reply))

        new_text = not chat.continue_final
        return _Prepared(
            turn.ids.tolist(), expected, new_text, grammar, watch.expected_hit, on_end, turn.images
        )

    def _turn(self, conversation: Conversation, scope: Scope, retention: float, limit: int) -> Turn:
        chat = self.processor.require_chat()
        model = digest(digest(b"", self.service.info.numerics_id), chat.template.source)
        metadata = ScopedMetadata(self.metadata, self._absent, scope, retention, model)
        conversation = self.image_loader.show(conversation, chat.image_layout, metadata, limit)
        return Turn(conversation, chat, self.rules, metadata, self._histories, limit, self.clock())

    def _detokenizer(self, prepared: _Prepared) -> Detokenizer:
        stand_ins = prepared.expected.markup.stand_ins
        return Detokenizer(
            self.processor.tokenizer, new_text=prepared.new_text, stand_ins=stand_ins
        )

    def _check_length(self, ids: Sequence[int]) -> None:
        """The service would say so too, but only after all the prompts are tokenised."""
        if len(ids) > (limit := self.service.info.max_context):
            raise ContextOverflowError(len(ids), limit)
