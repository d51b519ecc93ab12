"""Parses a Chat Completions request into a conversation and its settings."""

from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from rorqual.core.errors import RequestError, UnsupportedError
from rorqual.frontend.conversation import Conversation, Message, Role
from rorqual.frontend.pipeline import Pipeline
from rorqual.frontend.settings import Settings
from rorqual.frontend.templates.convention import UNKNOWN_TOOL
from rorqual.prompt.parts import ToolCall
from rorqual.server.adapter import ParsedRequest
from rorqual.server.chat_completions.response import ChatAdapter
from rorqual.server.common.choices import ChoicesBody
from rorqual.server.common.constraints import OutputFormat
from rorqual.server.common.content import (
    MAX_MESSAGES,
    ContentPart,
    as_text,
    mend_parts,
    read_content,
    reasoning_in,
    required,
)
from rorqual.server.common.encoding import Json
from rorqual.server.common.logprobs import Alternatives
from rorqual.server.common.past_reasoning import PastReasoning
from rorqual.server.common.reasoning import ReasoningFields
from rorqual.server.common.runs import Runs, read_messages
from rorqual.server.common.sampling import Limit
from rorqual.server.common.tools import GivenChoice, ToolSpec, read_choice, read_tools
from rorqual.server.parsing import JsonBody, element, parse

_COUNT = Meta(min_length=1, max_length=MAX_MESSAGES)


def parse_request(pipeline: Pipeline, request_id: str, data: JsonBody) -> ParsedRequest:
    history, body = parse(data, _LazyHistory), parse(data, ChatBody)
    settings, older = body.read(pipeline), history.has_functions
    adapter = partial(ChatAdapter, pipeline, request_id, body, settings, has_functions=older)
    return ParsedRequest([history.conversation(Runs.of(pipeline, settings))], settings, adapter)


class Invocation(msgspec.Struct):
    name: str | None = None
    arguments: Any = None
    input: str | None = None  # To a custom tool.


class ToolCallSpec(msgspec.Struct):
    id: str | None = None
    function: Invocation | None = None
    custom: Invocation | None = None

    def read(self, path: str) -> ToolCall:
        path += ".custom" if self.custom else ".function"
        called = required(self.custom or self.function, path)
        text = as_text(called.input if self.custom else called.arguments)
        name = required(called.name, f"{path}.name")
        return ToolCall(self.id or "", name, text, custom=bool(self.custom))


class ChatMessage(PastReasoning):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | Json | None = None
    name: str | None = None
    tool_calls: list[ToolCallSpec] | None = None
    function_call: Invocation | None = None
    tool_call_id: str | None = None
    prefix: bool | None = None  # DeepSeek's way to have a message continued.

    def mend(self) -> None:
        """Fill in what an old message lacks, since it comes again with every turn."""
        self.content = "" if self.content is None else self.content
        mend_parts(self.content)
        for call in self.tool_calls or ():
            call.function = called = call.custom or call.function or Invocation()
            called.name = called.name or UNKNOWN_TOOL
        if self.function_call and not self.function_call.name:
            self.function_call.name = UNKNOWN_TOOL

    def read(self, path: str) -> Message:
        role: Role = "tool" if self.role == "function" else self.role
        if isinstance(self.content, dict) and role != "tool":  # A result may be any JSON.
            raise RequestError(f"{path}.content must be text or a list of parts", f"{path}.content")
        calls = self.tool_calls or (
            [ToolCallSpec(function=self.function_call)] if self.function_call else ()
        )
        text, attachments = read_content(self.content, role, f"{path}.content")
        return Message(
            role,
            text,
            # A result's name only repeats its call's, and the other formats have none.
            name=None if role == "tool" else self.name,
            reasoning=self.past_reasoning() or reasoning_in(self.content, role),
            tool_calls=[call.read(f"{path}.tool_calls[{n}]") for n, call in enumerate(calls)],
            tool_call_id=self.tool_call_id,
            path=path,
            attachments=attachments,
        )


class ChatHistory(ReasoningFields, kw_only=True):
    """These fields make the conversation. /tokenize and the Python API take them too."""

    messages: Annotated[list[ChatMessage], _COUNT]
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    tools: list[ToolSpec] | None = None
    tool_choice: GivenChoice = None
    parallel_tool_calls: bool | None = None
    functions: list[ToolSpec] | None = None
    function_call: GivenChoice = None
    response_format: OutputFormat | None = None

    @property
    def has_functions(self) -> bool:
        """Whether it offers tools in the older way, which allows one call to a reply."""
        return bool(self.functions and not self.tools)

    def conversation(self, runs: Runs | None = None) -> Conversation:
        if self.has_functions:
            tools = read_tools(self.functions, "functions")
            choice = read_choice(self.function_call, False, "function_call")
        else:
            tools = read_tools(self.tools, "tools")
            choice = read_choice(self.tool_choice, self.parallel_tool_calls, "tool_choice")
        last = element(self.messages, len(self.messages) - 1, ChatMessage, "messages")
        continues = bool(self.continue_final_message or last.prefix)
        conversation = Conversation(
            read_messages(self.messages, self._read, runs, "chat"),
            open_reply=continues or self.add_generation_prompt is not False,
            continue_final=continues,
            tools=tools,
            tool_choice=choice,
            format=self.format(self.response_format, "response_format"),
        )
        return self.with_reasoning(conversation)

    def _read(self, index: int) -> list[Message]:
        message = element(self.messages, index, ChatMessage, "messages")
        if index < len(self.messages) - 1:
            message.mend()
        return [message.read(f"messages[{index}]")]


class _LazyHistory(ChatHistory, kw_only=True):
    """This leaves each message as JSON, since most have been read before."""

    messages: Annotated[list[msgspec.Raw], _COUNT]  # type: ignore[assignment]


class ChatBody(ChoicesBody, kw_only=True):
    max_completion_tokens: Limit | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    modalities: list[str] | None = None
    echo: bool | None = None

    def read(self, pipeline: Pipeline) -> Settings:
        if set(self.modalities or ()) - {"text"}:
            raise UnsupportedError("modalities", "output other than text")
        if self.echo:
            raise UnsupportedError("echo", "repeating a message in a chat's reply")
        if self.top_logprobs and self.logprobs is False:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        limit = self.max_completion_tokens
        return self.choices_settings(
            pipeline,
            self.max_tokens if limit is None else limit,
            logprobs=self.top_logprobs or (0 if self.logprobs else None),
        )
