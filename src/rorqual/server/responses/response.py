"""A reply as a response, or as its events."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from rorqual.frontend.pipeline import Pipeline
from rorqual.frontend.reply import Delta
from rorqual.frontend.settings import Settings
from rorqual.images.fetching import Downloads
from rorqual.server.adapter import ApiAdapter
from rorqual.server.common.encoding import Json, encode, named_event
from rorqual.server.errors import Failure
from rorqual.server.parsing import parse
from rorqual.server.responses.output import Output
from rorqual.server.responses.request import ResponsesBody, ResponsesHistory
from rorqual.server.responses.store import PackedInput, ResponseStore, inline_images


class ResponsesAdapter(ApiAdapter):
    def __init__(self, pipeline: Pipeline, call_id: str, data: bytes) -> None:
        history, body = parse(data, ResponsesHistory), parse(data, ResponsesBody)
        settings = body.read()
        self._archive = _archive(pipeline, settings)
        items = history.items(self._archive)
        if body.store is not False and pipeline.processor.require_chat().images:
            items = inline_images(items, Downloads(pipeline.image_loader.hosts))
        conversation = history.conversation(self._archive, items)
        self.generation = pipeline.prepare(call_id, [conversation], settings)
        self.streamed = bool(body.stream)
        self._call_id = call_id
        previous = history.previous_response_id
        if conversation.continue_final and items:  # So that a later turn joins the reply to it.
            items[-1] = msgspec.structs.replace(items[-1], status="incomplete")
        self._input_to_store = None if body.store is False else PackedInput.of(previous, items)
        self._prewarm = body.prewarm
        self._output = Output(call_id, any(tool.is_tool_search for tool in history.tools or ()))
        self._numbers = itertools.count()
        self._response: Json = _echo(history, body) | {
            "id": f"resp_{call_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": pipeline.model_name,
            "system_fingerprint": pipeline.service.info.numerics_id,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        self._status = "completed"  # Once it ends.

    def whole(self, replies: Sequence[Delta]) -> Iterator[bytes]:
        self._take(replies)
        yield encode(self._finish())

    def opening(self) -> bytes:
        return self._write([_lifecycle("created", self._response)]) + self.heartbeat()

    def events(self, deltas: Sequence[Delta]) -> bytes:
        return self._write(self._take(deltas))

    def heartbeat(self) -> bytes:
        return self._write([_lifecycle("in_progress", self._response)])

    def closing(self, failure: Failure | None) -> bytes:
        if not failure:
            return self._write([_lifecycle(self._status, self._finish())])
        code = "invalid_prompt" if failure.status == 400 else "server_error"
        error = {"code": code, "message": failure.message}
        failed = {"status": "failed", "error": error, "output": self._output.items()}
        return self._write([_lifecycle("failed", self._response | failed)])

    def _take(self, deltas: Sequence[Delta]) -> list[Json]:
        [delta] = deltas
        events = [event for part in delta.parts for event in self._output.add(part)]
        if delta.finish == "length" and not self._prewarm:
            self._status = "incomplete"
        if delta.finish:
            events += self._output.close(self._status)
        return events

    def _finish(self) -> Json:
        """It is stored before the client hears of its end, so the next turn cannot miss it."""
        if self._input_to_store:
            self._archive.save(self._call_id, self._input_to_store, self._output.history())
        usage, whole = self.generation.usage(), self._status == "completed"
        return self._response | {
            "status": self._status,
            "completed_at": int(time.time()) if whole else None,
            "incomplete_details": None if whole else {"reason": "max_output_tokens"},
            "output": self._output.items(),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,  # Clients price these higher, and writing is free.
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            },
        }

    def _write(self, events: Iterable[Json]) -> bytes:
        return b"".join([named_event(e | {"sequence_number": next(self._numbers)}) for e in events])


def input_tokens(pipeline: Pipeline, data: bytes) -> Json:
    history, settings = parse(data, ResponsesHistory), parse(data, ResponsesBody).read()
    archive = _archive(pipeline, settings)
    ids = pipeline.tokenize(history.conversation(archive, history.items(archive)), settings)
    return {"object": "response.input_tokens", "input_tokens": len(ids)}


def _archive(pipeline: Pipeline, settings: Settings) -> ResponseStore:
    return ResponseStore(pipeline.metadata, *pipeline.custody(settings))


def _lifecycle(kind: str, response: Json) -> Json:
    return {"type": f"response.{kind}", "response": response}


def _echo(history: ResponsesHistory, body: ResponsesBody) -> Json:
    """What a response repeats of its request. It is encoded once, off the event loop."""
    echo = {
        "instructions": history.instructions,
        "previous_response_id": history.previous_response_id,
        "parallel_tool_calls": history.parallel_tool_calls is not False,
        "tools": body.tools or [],
        "tool_choice": body.tool_choice or "auto",
        "reasoning": body.reasoning,
        "text": body.text or {"format": {"type": "text"}},
        "temperature": body.temperature,
        "top_p": body.top_p,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata or {},
        "store": body.store is not False,
        "truncation": "disabled",
    }
    return {name: msgspec.Raw(encode(value)) for name, value in echo.items()}
