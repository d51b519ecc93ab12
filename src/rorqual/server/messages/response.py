"""Writes a reply as an Anthropic message, or as its events."""

from collections.abc import Iterator, Sequence

import msgspec

from rorqual.frontend.generation import Generation
from rorqual.frontend.reply import Delta
from rorqual.prompt.parts import CallArguments, CallEnd, CallStart, Part, Reasoning, Text, ToolCall
from rorqual.server.adapter import ApiAdapter
from rorqual.server.common.encoding import Json, encode, named_event
from rorqual.server.errors import Failure, anthropic_error

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "cm9ycXVhbA=="  # Clients keep only thinking that has one. It is never checked.
_NO_STOP = dict.fromkeys(["stop_reason", "stop_sequence", "stop_details", "container"])
# What a message's usage has beyond that of a `message_delta`.
_TERMS = {
    "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0},
    "service_tier": "standard",
    "inference_geo": None,
}


class MessagesAdapter(ApiAdapter):
    def __init__(self, model: str, request_id: str, streamed: bool, generation: Generation) -> None:
        self.generation, self.streamed = generation, streamed
        self._envelope = {
            "id": f"msg_{request_id}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "diagnostics": None,
        }
        self._blocks = _Blocks()
        self._started = False
        self._stop: Json = _NO_STOP

    def whole(self, replies: Sequence[Delta]) -> Iterator[bytes]:
        [reply] = replies
        self._stop = _NO_STOP | self._ending(reply)
        yield encode(self._message(list(filter(None, map(_block, reply.parts)))))

    def events(self, deltas: Sequence[Delta]) -> bytes:
        [delta] = deltas
        events = list(self._start())
        for part in delta.parts:
            events += self._blocks.add(part)
        if delta.finish:
            self._stop = _NO_STOP | self._ending(delta)
            events += self._blocks.close()
        return b"".join(map(named_event, events))

    def heartbeat(self) -> bytes:
        return b"".join(map(named_event, [*self._start(), {"type": "ping"}]))

    def closing(self, failure: Failure | None) -> bytes:
        if failure:
            return named_event(anthropic_error(failure))
        last = {"type": "message_delta", "delta": self._stop, "usage": self._usage()}
        return named_event(last) + named_event({"type": "message_stop"})

    def _start(self) -> Iterator[Json]:
        """Yield `message_start` once. To report the hit, it waits for a token or heartbeat."""
        if not self._started:
            self._started = True
            message = self._message([])
            message["usage"] |= {"output_tokens": 0, "output_tokens_details": None}
            yield {"type": "message_start", "message": message}

    def _message(self, content: list[Json]) -> Json:
        return self._envelope | {"content": content, **self._stop, "usage": self._usage() | _TERMS}

    def _ending(self, last: Delta) -> Json:
        assert last.finish
        if last.finish == "stop" and last.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        [reply], context = self.generation.replies, self.generation.service.info.max_context
        is_full = len(reply.request.prompt) + reply.output_tokens >= context
        if last.finish == "length" and is_full and reply.output_tokens != reply.request.max_tokens:
            return {"stop_reason": "model_context_window_exceeded"}
        return {"stop_reason": _STOP_REASONS[last.finish]}

    def _usage(self) -> Json:
        usage, [reply] = self.generation.usage(), self.generation.replies
        return {
            "input_tokens": len(reply.request.prompt) - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,  # Clients price these higher, and writing is free.
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
            "server_tool_use": None,
        }


class _Blocks:
    """This writes a reply's parts as the events of content blocks.

    A call that is cut off gets no `content_block_stop`, on which clients would run it.
    """

    def __init__(self) -> None:
        self._index = -1
        self._writing: type[Reasoning | Text] | None = None

    def add(self, part: Part) -> Iterator[Json]:
        match part:
            case Reasoning():
                yield from self._continue(Reasoning, _thinking("", ""))
                yield self._delta("thinking_delta", thinking=part.text)
            case Text():
                yield from self._continue(Text, _text(""))
                yield self._delta("text_delta", text=part.text)
            case CallStart():
                yield from self._open(_tool_use(part.call))
            case CallArguments():
                yield self._delta("input_json_delta", partial_json=part.text)
            case CallEnd():
                yield self._event("stop")

    def close(self) -> Iterator[Json]:
        if self._writing is Reasoning:
            yield self._delta("signature_delta", signature=_SIGNATURE)
        if self._writing:
            yield self._event("stop")
        self._writing = None

    def _continue(self, kind: type[Reasoning | Text], empty: Json) -> Iterator[Json]:
        if self._writing is not kind:
            yield from self._open(empty)
            self._writing = kind

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self.close()
        self._index += 1
        yield self._event("start", content_block=block)

    def _delta(self, kind: str, **fields: str) -> Json:
        return self._event("delta", delta={"type": kind, **fields})

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": self._index, **fields}


def _block(part: Part) -> Json | None:
    match part:
        case Reasoning():
            return _thinking(part.text, _SIGNATURE)
        case Text():
            return _text(part.text)
        case CallEnd():
            return _tool_use(part.call)
    return None


def _thinking(text: str, signature: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": signature}


def _text(text: str) -> Json:
    return {"type": "text", "text": text, "citations": None}


def _tool_use(call: ToolCall) -> Json:
    arguments = msgspec.Raw(call.arguments or "{}")  # As written, to the last digit.
    block = {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    return block | {"caller": {"type": "direct"}}
