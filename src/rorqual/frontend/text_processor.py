"""The text processor is a checkpoint's tokenizer, chat template and sampling defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rorqual.core.errors import RequestError, UnsupportedError
from rorqual.core.options import ModelKind
from rorqual.frontend.conversation import Conversation
from rorqual.frontend.infill import InfillFormat
from rorqual.frontend.pooling_format import PoolingFormat, as_configured
from rorqual.frontend.settings import Defaults
from rorqual.frontend.templates.chat_format import ChatFormat
from rorqual.frontend.templates.deepseek import DeepSeekTemplate, is_deepseek_v41
from rorqual.frontend.templates.normalise import normalise
from rorqual.frontend.templates.template import find_templates
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.images.layout import ImageLayout
from rorqual.models.pooling_config import PoolingConfig
from rorqual.util.files import read_text


@dataclass(frozen=True, slots=True)
class TextProcessor:
    tokenizer: Tokenizer
    chat: ChatFormat | None
    defaults: Defaults
    tool_chat: ChatFormat | None = None  # For requests with tools, if it has a template for them.
    infill: InfillFormat | None = None
    pooling: PoolingFormat | None = None  # If the model embeds or reranks.

    @property
    def kind(self) -> ModelKind:
        return self.pooling.config.kind if self.pooling else "generate"

    @classmethod
    def load(
        cls,
        folder: Path,
        config: Mapping[str, Any],
        generation_config: Mapping[str, Any],
        chat_template: Path | None = None,
        images: ImageLayout | None = None,
    ) -> "TextProcessor":
        tokenizer = Tokenizer.load(folder)
        named = {"default": read_text(chat_template)} if chat_template else find_templates(folder)
        source, for_tools = named.get("default") or named.get("tool_use"), named.get("tool_use")
        built = cls.build(tokenizer, source, config, generation_config, images)
        if not for_tools or for_tools == source:
            return built
        chat = ChatFormat(for_tools, tokenizer, images)
        stops = chat.stop_tokens(built.defaults.stop_tokens)
        return replace(built, tool_chat=chat, defaults=replace(built.defaults, stop_tokens=stops))

    @classmethod
    def load_pooling(
        cls, folder: Path, config: PoolingConfig, second_segment: int, chat_template: Path | None
    ) -> "TextProcessor":
        """Load the processor of a model that embeds or reranks."""
        tokenizer = as_configured(Tokenizer.load(folder), config)
        named = {"default": read_text(chat_template)} if chat_template else find_templates(folder)
        pooling = PoolingFormat(config, tokenizer, second_segment, named.get("default"))
        return cls(tokenizer, None, Defaults.read({}, {}, tokenizer), pooling=pooling)

    @classmethod
    def build(
        cls,
        tokenizer: Tokenizer,
        template_source: str | None,
        config: Mapping[str, Any],
        generation_config: Mapping[str, Any],
        images: ImageLayout | None = None,
    ) -> "TextProcessor":
        template = template_source or (DeepSeekTemplate() if is_deepseek_v41(tokenizer) else None)
        chat = ChatFormat(template, tokenizer, images) if template else None
        defaults = Defaults.read(generation_config, config, tokenizer)
        if chat:
            defaults = replace(defaults, stop_tokens=chat.stop_tokens(defaults.stop_tokens))
        infill = InfillFormat.find(tokenizer, chat.template.source if chat else "")
        return cls(tokenizer, chat, defaults, infill=infill)

    def encode_text(self, text: str, limit: int, *, add_special: bool = True) -> list[int]:
        """Tokenise a raw prompt. It has no template, so it may spell control tokens."""
        self.tokenizer.refuse_enormous(text, limit)
        return self.tokenizer.encode(text, add_special=add_special)

    def encode_chat(self, conversation: Conversation, limit: int) -> list[int]:
        """Tokenise a conversation of text, without the rules that keep prefixes stable."""
        return self.chat_for(conversation).encode(normalise(conversation), limit).ids.tolist()

    def chat_for(self, conversation: Conversation) -> ChatFormat:
        return self.tool_chat if self.tool_chat and conversation.tools else self.require_chat()

    def require_infill(self, field: str = "suffix") -> InfillFormat:
        if self.infill is None:
            feature = "filling in the middle with this model, whose tokenizer has no tokens for it"
            raise UnsupportedError(field, feature)
        return self.infill

    def require_chat(self) -> ChatFormat:
        if self.chat is None:
            raise RequestError(
                "this model has no chat template: give it one with --chat-template, "
                "or send a plain prompt",
                "messages",
            )
        return self.chat
