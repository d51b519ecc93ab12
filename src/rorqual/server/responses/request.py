"""Parses a Responses request into a conversation and its settings."""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rorqual.core.errors import RequestError, UnsupportedError
from rorqual.frontend.conversation import Conversation, Message
from rorqual.frontend.pipeline import Pipeline
from rorqual.frontend.settings import Settings
from rorqual.images.fetching import Downloads
from rorqual.server.adapter import ParsedRequest
from rorqual.server.common.constraints import OutputFormat
from rorqual.server.common.content import MAX_MESSAGES, required
from rorqual.server.common.encoding import Json, encode
from rorqual.server.common.logprobs import MAX_LOGPROBS, Alternatives
from rorqual.server.common.reasoning import ReasoningFields
from rorqual.server.common.runs import Runs, read_each
from rorqual.server.common.sampling import Limit, SamplingBody
from rorqual.server.common.tools import GivenChoice, ToolSpec, read_choice, read_tools
from rorqual.server.parsing import JsonBody, parse
from rorqual.server.responses.echo import Echo
from rorqual.server.responses.items import Item, join_turns
from rorqual.server.responses.output import Output
from rorqual.server.responses.response import ResponsesAdapter
from rorqual.server.responses.store import ResponseStore, inline_images


def parse_request(pipeline: Pipeline, request_id: str, data: JsonBody) -> ParsedRequest:
    history, body = parse(data, ResponsesHistory), parse(data, ResponsesBody)
    settings = body.read(pipeline)
    runs = Runs.of(pipeline, settings)
    store = ResponseStore(pipeline.metadata, *runs.access)
    items = history.items(store)
    if body.store is not False and pipeline.processor.require_chat().images:
        items = inline_images(items, Downloads(pipeline.image_loader.hosts))
    conversation = history.conversation(store, items, runs)
    sampling = pipeline.processor.defaults.sampling_with(settings.sampling)
    echo = parse(data, Echo).fields(sampling, settings.max_tokens, settings.logprobs)
    own = {
        "id": f"resp_{request_id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": pipeline.model_name,
        "system_fingerprint": pipeline.service.info.numerics_id,
        "previous_response_id": history.previous_response_id,
    }
    # Encoded once, and off the event loop.
    echo = {name: msgspec.Raw(encode(value)) for name, value in echo.items()}
    save = None
    if body.store is not False:
        if conversation.continue_final and items:  # So that a later turn joins the reply to it.
            items[-1] = msgspec.structs.replace(items[-1], status="incomplete")
        packed = store.pack(request_id, history.previous_response_id, items, echo, own)
        save = partial(store.save, request_id, packed)
    searches_tools = any(tool.is_tool_search for tool in history.tools or ())
    encodes_reasoning = "reasoning.encrypted_content" in (body.include or ())
    output = Output(request_id, searches_tools, encodes_reasoning)
    streamed, pieces = bool(body.stream), pipeline.processor.tokenizer.pieces
    adapter = partial(ResponsesAdapter, streamed, body.prewarm, echo | own, output, save, pieces)
    return ParsedRequest([conversation], settings, adapter)


def input_tokens(pipeline: Pipeline, data: JsonBody) -> Json:
    history, settings = parse(data, ResponsesHistory), parse(data, ResponsesBody).read(pipeline)
    store = ResponseStore(pipeline.metadata, *pipeline.cache_access(settings))
    ids = pipeline.tokenize(history.conversation(store, history.items(store)), settings)
    return {"object": "response.input_tokens", "input_tokens": len(ids)}


def _read_stored(_: int, item: Item) -> Iterable[Message]:
    return filter(None, [item.read("previous_response_id")])


def _read_input(index: int, item: Item) -> Iterable[Message]:
    return filter(None, [item.read(f"input[{index}]")])


class TextOptions(msgspec.Struct):
    format: OutputFormat | None = None


class ResponsesHistory(ReasoningFields, kw_only=True):
    """These fields make the conversation."""

    input: str | Annotated[list[Item], Meta(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[ToolSpec] | None = None
    tool_choice: GivenChoice = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    continue_final_message: bool | None = None
    conversation_: Any = msgspec.field(default=None, name="conversation")
    prompt: Any = None

    def items(self, store: ResponseStore) -> list[Item]:
        """Give the request's own items, with references looked up."""
        if isinstance(self.input, str):
            return [Item(role="user", content=self.input)]
        for item in (self.input or [])[:-1]:
            item.mend()
        return [
            store.item(required(item.id, f"input[{n}].id"), f"input[{n}].id")
            if item.is_reference
            else item
            for n, item in enumerate(self.input or ())
        ]

    def conversation(
        self, store: ResponseStore, items: Sequence[Item], runs: Runs | None = None
    ) -> Conversation:
        if self.conversation_:
            raise UnsupportedError("conversation", "stored conversations; use previous_response_id")
        if isinstance(self.prompt, dict):
            raise UnsupportedError("prompt", "stored prompts")
        system = self.instructions
        messages = [Message("system", system, path="instructions")] if system else []
        earlier = store.history(self.previous_response_id)
        read = read_each(earlier, _read_stored, runs, "stored items")
        read += read_each(items, _read_input, runs, "input")
        messages += join_turns(zip([*earlier, *items], read, strict=True))
        if not messages:
            raise RequestError("input is required", "input")
        conversation = Conversation(
            messages,
            continue_final=self._continues(items),
            tools=read_tools(self.tools, "tools"),
            tool_choice=read_choice(self.tool_choice, self.parallel_tool_calls, "tool_choice"),
            format=self.format(self.text.format if self.text else None, "text.format"),
        )
        store.permit.check()  # What was read from the store may have been purged since.
        return self.with_reasoning(conversation)

    def _continues(self, items: Sequence[Item]) -> bool:
        if self.continue_final_message is not None or not items:
            return bool(self.continue_final_message)
        return items[-1].is_unfinished_text


class ResponsesBody(SamplingBody, kw_only=True):
    max_output_tokens: Limit | None = None
    store: bool | None = None
    background: bool | None = None
    include: list[str] | None = None
    top_logprobs: Alternatives | None = None

    def read(self, pipeline: Pipeline) -> Settings:
        if self.background:
            raise UnsupportedError("background", "responses in the background")
        included = "message.output_text.logprobs" in (self.include or ())
        return self.settings(
            pipeline,
            self.max_tokens if self.max_output_tokens is None else self.max_output_tokens,
            logprobs=self.top_logprobs or self.n_probs or (0 if included else None),
            max_unread_logprobs=MAX_LOGPROBS,
        )
