"""Writes replies as a chat completion, or as its chunks."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rorqual.frontend.reply import Delta
from rorqual.prompt.parts import CallArguments, CallStart, ToolCall
from rorqual.server.common.choices import ChoicesAdapter
from rorqual.server.common.encoding import Json
from rorqual.server.common.logprobs import token_entry


@dataclass(eq=False, repr=False)
class ChatAdapter(ChoicesAdapter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    has_functions: bool  # The request offered its tools in the older way.
    _open_calls: dict[int, ToolCall] = field(default_factory=dict)  # By reply.

    def choice(self, delta: Delta) -> Json:
        # The role waits for the first text, so that the first chunk marks the first token.
        message: Json = {"role": "assistant"} if delta.first else {}
        # A whole answer leaves out a call that was cut off, lest the client run it.
        calls = list(self._call_deltas(delta) if self.streamed else map(_call, delta.calls))
        if (text := delta.text) or delta.first:
            message["content"] = text or (None if calls else "")
        if reasoning := delta.reasoning:
            message["reasoning_content"] = reasoning
        if calls and self.has_functions:
            message["function_call"] = calls[0].get("function")
        elif calls:
            message["tool_calls"] = calls
        if not self.streamed:
            message |= {"refusal": None, "annotations": []}
        called_function = self.has_functions and delta.finish == "tool_calls"
        return {
            "index": delta.index,
            "delta" if self.streamed else "message": message,
            "logprobs": None if self.settings.logprobs is None else self._logprobs(delta),
            "finish_reason": "function_call" if called_function else delta.finish,
        }

    def _call_deltas(self, delta: Delta) -> Iterator[Json]:
        """Give one entry for each call, since clients misread an index that a chunk repeats."""
        started = {part.index: part.call for part in delta.parts if isinstance(part, CallStart)}
        texts = {part.index: part.text for part in delta.parts if isinstance(part, CallArguments)}
        for index in sorted(started.keys() | texts.keys()):
            entry: Json = {}
            if index in started:
                entry = _call(started[index])
                self._open_calls[delta.index] = started[index]
            kind, key = _spelling(self._open_calls[delta.index])
            entry.setdefault(kind, {})[key] = texts.get(index, "")
            yield {"index": index} | entry

    def _logprobs(self, delta: Delta) -> Json:
        content = [token_entry(token, self.tokenizer.pieces) for _, token in delta.text_tokens]
        return {"content": content, "refusal": None}


def _call(call: ToolCall) -> Json:
    kind, key = _spelling(call)
    return {"id": call.id, "type": kind, kind: {"name": call.full_name, key: call.arguments}}


def _spelling(call: ToolCall) -> tuple[str, str]:
    return ("custom", "input") if call.custom else ("function", "arguments")
