"""Parses a Messages request into a conversation and its settings."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from rorqual.frontend.conversation import Conversation, Message, Tool, ToolChoice
from rorqual.frontend.pipeline import Pipeline
from rorqual.frontend.prefix_rules.digests import digest
from rorqual.frontend.settings import MAX_STOP_LENGTH, MAX_STOPS, Settings
from rorqual.server.adapter import ParsedRequest
from rorqual.server.common.constraints import OutputFormat
from rorqual.server.common.content import MAX_MESSAGES, required
from rorqual.server.common.encoding import Json, encode
from rorqual.server.common.past_reasoning import PastReasoning
from rorqual.server.common.reasoning import ReasoningFields
from rorqual.server.common.runs import Runs, read_messages
from rorqual.server.common.sampling import SamplingBody, check_ttl
from rorqual.server.messages.blocks import (
    CacheControl,
    ContentBlock,
    ToolSpec,
    TurnReader,
    mend_blocks,
)
from rorqual.server.messages.response import MessagesAdapter
from rorqual.server.parsing import JsonBody, element, parse

Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]


def parse_request(pipeline: Pipeline, request_id: str, data: JsonBody) -> ParsedRequest:
    conversation, settings, streamed = _read(pipeline, data)
    adapter = partial(MessagesAdapter, pipeline.model_name, request_id, streamed)
    return ParsedRequest([conversation], settings, adapter)


def count_tokens(pipeline: Pipeline, data: JsonBody) -> Json:
    conversation, settings, _ = _read(pipeline, data)
    return {"input_tokens": len(pipeline.tokenize(conversation, settings))}


def _read(pipeline: Pipeline, data: JsonBody) -> tuple[Conversation, Settings, bool]:
    if extra := parse(data, _Extra).extra_params:
        data = JsonBody(encode(data.fields | extra))
    history, body = parse(data, MessagesHistory), parse(data, MessagesBody)
    _check_cache_marks(history.system, history.tools, [history])
    settings = body.settings(pipeline, body.max_tokens)
    settings = replace(settings, stop=body.stop_sequences or body.stop)
    return history.conversation(Runs.of(pipeline, settings)), settings, bool(body.stream)


def _check_cache_marks(*contents: object) -> None:
    """Check the cache marks, which set no limit: every prefix is kept for the key's time."""
    marks = [each.cache_control for c in contents if isinstance(c, list) for each in c]
    for ttl in {mark.ttl for mark in marks if mark and mark.ttl}:
        check_ttl("cache_control.ttl", ttl)


class _Extra(msgspec.Struct):
    extra_params: dict[str, msgspec.Raw] | None = None  # llama.cpp's place for its own fields.


class MessageParam(PastReasoning):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock] | None = None


class ToolChoiceSpec(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def read(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type == "tool":
            return ToolChoice("required", [required(self.name, "tool_choice.name")], parallel)
        return ToolChoice("required" if self.type == "any" else self.type, None, parallel)


class OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesHistory(ReasoningFields, kw_only=True):
    """These fields make the conversation."""

    # Each is a `MessageParam`, left as JSON since most have been read before.
    messages: Annotated[list[msgspec.Raw], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[ContentBlock] | None = None
    tools: list[ToolSpec] | None = None
    tool_choice: ToolChoiceSpec | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # Its earlier place.
    cache_control: CacheControl | None = None

    def conversation(self, runs: Runs | None = None) -> Conversation:
        tools = self._tools()
        reader = TurnReader(tools)
        messages = list(reader.read("system", self.system, "system")) if self.system else []
        # A block may load a tool by its name.
        loadable = [name for name, tool in reader.tools.items() if tool.deferred]
        context = "messages", digest(b"", repr(loadable))
        messages += read_messages(self.messages, partial(self._read, reader), runs, context)
        config = self.output_config or OutputConfig()
        last = messages[-1]
        conversation = Conversation(
            messages,
            continue_final=last.role == "assistant" and not last.tool_calls,
            tools=tools,
            tool_choice=(self.tool_choice or ToolChoiceSpec()).read(),
            format=self.format(
                config.format or self.output_format,
                "output_config.format" if config.format else "output_format",
            ),
        )
        return self.with_reasoning(conversation, config.effort)

    def _read(self, reader: TurnReader, index: int) -> list[Message]:
        turn = element(self.messages, index, MessageParam, "messages")
        _check_cache_marks(turn.content)
        if index < len(self.messages) - 1:
            mend_blocks(turn.content, turn.role)
        else:
            required(turn.content, f"messages[{index}].content")
        messages = list(reader.read(turn.role, turn.content, f"messages[{index}]"))
        if turn.role == "assistant" and not messages[-1].reasoning:
            messages[-1].reasoning = turn.past_reasoning()
        return messages

    def _tools(self) -> list[Tool]:
        specs = self.tools or ()
        tools = [spec.read(f"tools[{n}]") for n, spec in enumerate(specs) if not spec.is_hosted]
        # No one would ever load the tools that wait for a hosted search.
        if any((spec.type or "").startswith("tool_search_tool") for spec in specs):
            return [replace(tool, deferred=False) for tool in tools]
        return tools


class MessagesBody(SamplingBody, kw_only=True):
    stop_sequences: Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
