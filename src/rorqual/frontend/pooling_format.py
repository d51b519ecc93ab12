"""Turns the input of a pooling model, a text or a query with a document, into token ids."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from blake3 import blake3

from rorqual.core.errors import ContextOverflowError, RequestError, StartupError
from rorqual.frontend.templates.control import ControlTokens, random_word
from rorqual.frontend.templates.template import ChatTemplate
from rorqual.frontend.tokenizer import Tokenizer
from rorqual.models.pooling_config import PoolingConfig
from rorqual.util.tokenizers_compat import describe

# The prompt that Qwen3-Reranker was trained with, which its first releases' files lack.
_QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages | length > 2 else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


class Limit(NamedTuple):
    """The most tokens of an input, and whether a longer one is cut or refused."""

    tokens: int
    truncate: bool = False


Encode = Callable[[str], list[int]]


class _Piece(NamedTuple):
    """A run of an input's tokens: special ones, or else the text of that index."""

    special: Sequence[int] = ()
    text: int | None = None
    segment: int = 0


class _Processing(msgspec.Struct):
    post_processor: dict[str, Any] | None = None


class PoolingFormat:
    """A pooling model's settings and tokenizer. Inputs get the ids that they do in its library."""

    def __init__(
        self,
        config: PoolingConfig,
        tokenizer: Tokenizer,
        second_segment: int = 0,
        template: str | None = None,
    ) -> None:
        """`second_segment` is added to the ids in that. `template` is the model's for chats."""
        self.config, self._tokenizer, self._second_segment = config, tokenizer, second_segment
        processor = msgspec.json.decode(tokenizer.to_json(), type=_Processing).post_processor
        self._single, self._pair = _layouts(processor)
        self._template = _pair_template(config, template, tokenizer)
        self._keeps_end = config.keeps_end and not self._template

    @cached_property
    def digest(self) -> bytes:
        """Name all that decides a text's ids."""
        source, variables = self._template and self._template.source, self.config.template_variables
        named = self._tokenizer.named
        settings = repr((self._second_segment, self._keeps_end, source, variables, named))
        return blake3((settings + self._tokenizer.to_json()).encode()).digest()

    def prompt(self, name: str | None) -> str:
        """Give the checkpoint's prompt of this name, or its default one."""
        prompts = self.config.prompts
        if name is None:
            return self.config.default_prompt
        if name not in prompts:
            known = f"has {', '.join(prompts)}" if prompts else "has none"
            message = f"prompt_name is {name!r:.40}, but of named prompts this model {known}"
            raise RequestError(message, "prompt_name")
        return prompts[name]

    def texts(self, prompt: str, limit: Limit) -> Encode:
        """Give a function that encodes a text after the prompt, which must leave it room."""
        least = sum(len(each.special) for each in self._single) + len(self._encode(prompt, limit))
        if prompt and least >= limit.tokens:  # Or every text would be cut to the same vector.
            raise ContextOverflowError(least + 1, limit.tokens)
        return lambda text: self._join(self._single, [self._encode(prompt + text, limit)], limit)

    def pairs(self, prompt: str, query: str, limit: Limit) -> Encode:
        """Give a function that encodes a document after the prompt and the query."""
        if self._template:
            return self._templated(self._template, prompt, query, limit)
        first = self._encode(prompt + query, limit)
        self._join(self._pair, [first, []], limit)  # So that no document is blamed for the query.
        return lambda text: self._join(self._pair, [first, self._encode(text, limit)], limit)

    def _encode(self, text: str, limit: Limit) -> list[int]:
        return self._tokenizer.encode(self._bounded(text, limit))

    def _bounded(self, text: str, limit: Limit) -> str:
        if limit.truncate and self._keeps_end:
            return text  # Where its last tokens begin depends on all before them.
        if limit.truncate:
            return self._tokenizer.beginning(text, limit.tokens)
        self._tokenizer.refuse_enormous(text, limit.tokens)
        return text

    def _join(self, layout: Sequence[_Piece], texts: list[list[int]], limit: Limit) -> list[int]:
        specials, lengths = sum(len(each.special) for each in layout), [len(t) for t in texts]
        if (length := specials + sum(lengths)) > limit.tokens:
            if not limit.truncate or specials + len(texts) > limit.tokens:
                raise ContextOverflowError(length, limit.tokens)
            lengths = _longest_first(lengths, limit.tokens - specials)
        ids: list[int] = []
        for special, text, segment in layout:
            run = special if text is None else self._cut(texts[text], lengths[text])
            ids += [id_ + self._second_segment for id_ in run] if segment else run
        return ids

    def _cut(self, ids: list[int], length: int) -> list[int]:
        return ids[len(ids) - length :] if self._keeps_end else ids[:length]

    def _templated(self, template: ChatTemplate, prompt: str, query: str, limit: Limit) -> Encode:
        """Only the document is ever cut, and no caller's text makes a control token."""
        controls, stand_in = self._controls, random_word()
        prompt, query = (controls.mark(self._bounded(each, limit)) for each in (prompt, query))
        before, _, after = _render(template, self.config, prompt, query, stand_in).rpartition(
            stand_in
        )
        ending = controls.encode(after)
        if (least := len(controls.encode(before)) + len(ending)) >= limit.tokens:
            raise ContextOverflowError(least + 1, limit.tokens)  # No document would be read.

        def encode(document: str) -> list[int]:
            ids = controls.encode(before + controls.mark(self._bounded(document, limit)) + after)
            if len(ids) <= limit.tokens:
                return ids
            if not limit.truncate:
                raise ContextOverflowError(len(ids), limit.tokens)
            return ids[: limit.tokens - len(ending)] + ending

        return encode

    @cached_property
    def _controls(self) -> ControlTokens:
        assert self._template
        return ControlTokens(self._tokenizer, self._template.source)


def as_configured(tokenizer: Tokenizer, config: PoolingConfig) -> Tokenizer:
    """Normalise as the checkpoint's other files say. Special tokens in a text keep their case."""
    own = wanted = describe(found) if (found := tokenizer.spec.normalizer) else {}
    if own.get("type") == "BertNormalizer":
        wanted = own | config.bert_normalizer
    if config.lowercase:
        steps = [{"type": "Lowercase"}, *filter(None, [wanted])]
        wanted = {"type": "Sequence", "normalizers": steps}
    return tokenizer if wanted == own else tokenizer.with_normalizer(wanted)


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """Cut one or two lengths to fit, as the tokenizers library does."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def _layouts(processor: dict[str, Any] | None) -> tuple[list[_Piece], list[_Piece]]:
    """Read what a tokenizer's post-processor puts around one text, and around a pair."""
    first, second = _Piece(text=0), _Piece(text=1, segment=1)
    plain = [first], [first, second]
    match processor:
        case {"type": "Sequence", "processors": steps}:
            return next((found for found in map(_layouts, steps) if found != plain), plain)
        case {"type": "BertProcessing", "cls": [_, cls], "sep": [_, sep]}:
            single = [_Piece([cls]), first, _Piece([sep])]
            return single, [*single, second, _Piece([sep], segment=1)]
        case {"type": "RobertaProcessing", "cls": [_, cls], "sep": [_, sep]}:
            single = [_Piece([cls]), first, _Piece([sep])]
            return single, [*single, _Piece([sep]), _Piece(text=1), _Piece([sep])]
        case {"type": "TemplateProcessing", "single": one, "pair": two, "special_tokens": named}:

            def read(entry: dict[str, Any]) -> _Piece:
                if text := entry.get("Sequence"):
                    return _Piece(text="AB".index(text["id"]), segment=text["type_id"])
                token = entry["SpecialToken"]
                return _Piece(named[token["id"]]["ids"], segment=token["type_id"])

            return list(map(read, one)), list(map(read, two))
    return plain


def _pair_template(
    config: PoolingConfig, source: str | None, tokenizer: Tokenizer
) -> ChatTemplate | None:
    """Give a reranker's template for a query and a document. Without one, they are a plain pair."""
    if config.kind == "embed":
        return None
    if source and re.search(r"[\"']document[\"']", source):
        template, words = ChatTemplate(source, tokenizer.named), (random_word(), random_word())
        with suppress(RequestError):
            if all(word in _render(template, config, "", *words) for word in words):
                return template
    if config.model_type == "qwen3":
        return ChatTemplate(_QWEN3_TEMPLATE, tokenizer.named)
    if config.answers:
        raise StartupError(
            "this reranker needs a chat template that shows messages with the roles query and "
            "document: give it one with --chat-template"
        )
    return None


def _render(
    template: ChatTemplate, config: PoolingConfig, prompt: str, query: str, document: str
) -> str:
    turns = [("system", prompt)] * bool(prompt) + [("query", query), ("document", document)]
    messages = [{"role": role, "content": content} for role, content in turns]
    return template.render(config.template_variables | {"messages": messages})
