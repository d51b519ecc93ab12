"""The Chat Completions format."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rorqual.api.failures import UnsupportedError
from rorqual.api.openai import Alternatives, Body, Count, Json, OpenAiExchange, finite, token_name
from rorqual.api.parsing import parse
from rorqual.errors import RequestError
from rorqual.prompt.conversation import Conversation, Message, Role, ToolCall
from rorqual.prompt.pipeline import Pipeline
from rorqual.prompt.reply import Delta

MAX_MESSAGES = 2**15


class Part(msgspec.Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class Function(msgspec.Struct):
    name: str
    arguments: str | Json | None = None


class Call(msgspec.Struct):
    function: Function
    id: str | None = None


class ChatMessage(msgspec.Struct):
    role: Role
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None


Messages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]


class History(msgspec.Struct, kw_only=True):
    """The fields that decide the prompt. /tokenize and the Python API take them too."""

    messages: Messages
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    tools: list[Any] | None = None
    tool_choice: str | Json | None = None
    functions: list[Any] | None = None
    function_call: str | Json | None = None

    def conversation(self) -> Conversation:
        for offered, chosen in (("tools", "tool_choice"), ("functions", "function_call")):
            if (choice := getattr(self, chosen)) not in (None, "none", "auto"):
                raise UnsupportedError(chosen, "forced tool calls")
            if getattr(self, offered) and choice != "none":
                raise UnsupportedError(offered, "tool calls")
        if self.continue_final_message:
            raise UnsupportedError("continue_final_message", "continuing a message")
        return Conversation(
            [_message(each, f"messages[{index}]") for index, each in enumerate(self.messages)],
            self.chat_template_kwargs or {},
            open_reply=self.add_generation_prompt is not False,
        )


class ChatBody(Body, kw_only=True):
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    modalities: list[str] | None = None


class ChatCompletion(OpenAiExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, pipeline: Pipeline, call_id: str, data: bytes) -> None:
        conversation = parse(data, History).conversation()
        body = parse(data, ChatBody)
        if set(body.modalities or ()) - {"text"}:
            raise UnsupportedError("modalities", "output other than text")
        if body.top_logprobs and body.logprobs is False:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        limit = body.max_completion_tokens
        settings = body.settings(
            max_tokens=body.max_tokens if limit is None else limit,
            logprobs=body.top_logprobs or (0 if body.logprobs else None),
        )
        super().__init__(pipeline, call_id, body, [conversation], settings)
        self._with_logprobs = settings.logprobs is not None

    def choice(self, delta: Delta) -> Json:
        # The role waits for the first text, so that the first chunk marks the first token.
        message: Json = {"role": "assistant"} if delta.first else {}
        if delta.text or delta.first:
            message["content"] = delta.text
        return {
            "index": delta.index,
            "delta" if self.streamed else "message": message,
            "logprobs": self._logprobs(delta) if self._with_logprobs else None,
            "finish_reason": delta.finish,
        }

    def _logprobs(self, delta: Delta) -> Json:
        stop_tokens = self.generation.replies[delta.index].request.stop_tokens
        content = [
            self._entry(token.id, token.logprob)
            | {"top_logprobs": [self._entry(*alternative) for alternative in token.top]}
            for token in delta.tokens
            if token.id not in stop_tokens  # It is no part of the content.
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, logprob: float | None) -> Json:
        piece = self.tokenizer.pieces[token_id]
        return {"token": token_name(piece), "logprob": finite(logprob), "bytes": list(piece)}


def _message(message: ChatMessage, path: str) -> Message:
    content = message.content
    if isinstance(content, list):
        parts = (_text(part, f"{path}.content[{index}]") for index, part in enumerate(content))
        content = "\n".join(parts)
    elif content is None and message.role not in ("assistant", "tool"):
        raise RequestError(f"{path}.content is required", f"{path}.content")
    return Message(
        message.role,
        content or "",
        name=message.name,
        reasoning=message.reasoning_content or message.reasoning,
        tool_calls=[_tool_call(call) for call in message.tool_calls or ()],
        tool_call_id=message.tool_call_id,
    )


def _text(part: Part, path: str) -> str:
    if part.type == "refusal":
        return part.refusal or ""
    if part.type not in ("text", "input_text", "output_text"):
        raise UnsupportedError(path, f"content of type {part.type[:40]!r}")
    if part.text is None:
        raise RequestError(f"{path}.text is required", f"{path}.text")
    return part.text


def _tool_call(call: Call) -> ToolCall:
    arguments = call.function.arguments
    if isinstance(arguments, dict):
        arguments = msgspec.json.encode(arguments).decode()
    return ToolCall(call.id or "", call.function.name, arguments or "")
