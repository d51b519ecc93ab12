"""From prompts to replies. Every wire format and the Python API go through here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from rorqual.errors import ContextOverflowError
from rorqual.options import StoreOptions
from rorqual.prompt.codec import Codec
from rorqual.prompt.conversation import Conversation
from rorqual.prompt.detokenizer import Detokenizer
from rorqual.prompt.generation import Generation
from rorqual.prompt.reply import Reply
from rorqual.prompt.settings import Settings
from rorqual.prompt.stops import StopScanner
from rorqual.request import DEFAULT_TENANT, Scope
from rorqual.service import Service

Prompt = Conversation | str | Sequence[int]


@dataclass(frozen=True, slots=True)
class Pipeline:
    model_name: str
    codec: Codec
    service: Service
    retention: float = StoreOptions().retention  # A request may ask for less, never for more.
    tenant: str = DEFAULT_TENANT

    def for_tenant(self, tenant: str, retention: float | None = None) -> Self:
        retention = self.retention if retention is None else retention
        return replace(self, tenant=tenant, retention=retention)

    def prepare(self, call_id: str, prompts: Sequence[Prompt], settings: Settings) -> Generation:
        """Tokenise and check, but start nothing. This may be slow, and may run on any thread."""
        stops = settings.stop_strings()
        scope = Scope(self.tenant, settings.cache_salt or "")
        retention = min(self.retention, settings.retention)
        by_prompt = []
        for number, prompt in enumerate(prompts):
            ids = self._encode(prompt)
            requests = self.codec.defaults.requests(call_id, ids, settings, scope, retention)
            new_text = isinstance(prompt, Conversation)
            by_prompt.append(
                [
                    Reply(
                        index,
                        request,
                        Detokenizer(self.codec.tokenizer, new_text=new_text),
                        StopScanner(stops),
                    )
                    for index, request in enumerate(requests, number * settings.n)
                ]
            )
        return Generation(self.service, by_prompt)

    def tokenize(self, conversation: Conversation, cache_salt: str | None = None) -> Sequence[int]:
        """The ids that `prepare` would give, even well beyond the context. It leaves no trace."""
        return self.codec.encode_chat(conversation, max(2**18, 2 * self.service.info.max_context))

    def _encode(self, prompt: Prompt) -> Sequence[int]:
        limit = self.service.info.max_context
        if isinstance(prompt, Conversation):
            prompt = self.codec.encode_chat(prompt, limit)
        elif isinstance(prompt, str):
            prompt = self.codec.encode_text(prompt, limit)
        if len(prompt) > limit:  # The service would say so too, but after all are tokenised.
            raise ContextOverflowError(len(prompt), limit)
        return prompt
