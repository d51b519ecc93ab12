"""Parses a Responses request into a conversation and its settings."""

import time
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
from rorqual.server.common.content import MAX_MESSAGES
from rorqual.server.common.encoding import Json, encode
from rorqual.server.common.logprobs import MAX_LOGPROBS, Alternatives
from rorqual.server.common.reasoning import ReasoningFields
from rorqual.server.common.runs import Runs
from rorqual.server.common.sampling import Limit, SamplingBody
from rorqual.server.common.tools import GivenChoice, ToolSpec, read_choice, read_tools
from rorqual.server.parsing import JsonBody, parse
from rorqual.server.responses.echo import Echo
from rorqual.server.responses.input import Input, InputReader
from rorqual.server.responses.items import Item, Transcript
from rorqual.server.responses.output import Output
from rorqual.server.responses.response import ResponsesAdapter
from rorqual.server.responses.store import ResponseStore


def parse_request(pipeline: Pipeline, request_id: str, data: JsonBody) -> ParsedRequest:
    history, body = parse(data, ResponsesHistory), parse(data, ResponsesBody)
    settings, stores = body.read(pipeline), body.store is not False
    runs = Runs.of(pipeline, settings)
    store = ResponseStore(pipeline.metadata, *runs.access)
    shows_images = stores and pipeline.processor.require_chat().images
    downloads = Downloads(pipeline.image_loader.hosts) if shows_images else None
    given = history.read_input(store, runs, stores, downloads)
    conversation = history.conversation(store, given, runs)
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
    if stores:
        previous = history.previous_response_id
        packed = store.pack(request_id, previous, given.pieces, given.length, echo, own)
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
    ids = pipeline.tokenize(history.conversation(store, history.read_input(store)), settings)
    return {"object": "response.input_tokens", "input_tokens": len(ids)}


class TextOptions(msgspec.Struct):
    format: OutputFormat | None = None


class ResponsesHistory(ReasoningFields, kw_only=True):
    """These fields make the conversation."""

    # Each element is an `Item`, left as JSON since most have been read before.
    input: str | Annotated[list[msgspec.Raw], Meta(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[ToolSpec] | None = None
    tool_choice: GivenChoice = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    continue_final_message: bool | None = None
    conversation_: Any = msgspec.field(default=None, name="conversation")
    prompt: Any = None

    def read_input(
        self,
        store: ResponseStore,
        runs: Runs | None = None,
        stores: bool = False,
        downloads: Downloads | None = None,
    ) -> Input:
        given = () if self.input is None else self.input
        items = [Item(role="user", content=given)] if isinstance(given, str) else given
        return InputReader(items, store, stores, downloads).read(self.continue_final_message, runs)

    def conversation(
        self, store: ResponseStore, given: Input, runs: Runs | None = None
    ) -> Conversation:
        if self.conversation_:
            raise UnsupportedError("conversation", "stored conversations; use previous_response_id")
        if isinstance(self.prompt, dict):
            raise UnsupportedError("prompt", "stored prompts")
        system = self.instructions
        messages = [Message("system", system, path="instructions")] if system else []
        transcript = Transcript()
        transcript.extend(store.history(self.previous_response_id, runs))
        transcript.extend(given.transcript)
        messages += transcript.messages()
        if not messages:
            raise RequestError("input is required", "input")
        conversation = Conversation(
            messages,
            continue_final=given.continues,
            tools=read_tools(self.tools, "tools"),
            tool_choice=read_choice(self.tool_choice, self.parallel_tool_calls, "tool_choice"),
            format=self.format(self.text.format if self.text else None, "text.format"),
        )
        store.permit.check()  # What was read from the store may have been purged since.
        return self.with_reasoning(conversation)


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
