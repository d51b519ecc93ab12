"""Writes a reply's parts as output items, and as the events that tell of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import msgspec

from rorqual.prompt.parts import CallArguments, CallEnd, CallStart, Part, Reasoning, Text, ToolCall
from rorqual.server.common.encoding import Json
from rorqual.server.common.past_reasoning import as_encrypted_content
from rorqual.server.common.tools import TOOL_SEARCH


class Output:
    def __init__(self, request_id: str, searches_tools: bool, encodes_reasoning: bool) -> None:
        self._request_id = request_id
        self._searches_tools = searches_tools
        self._reasoning = _EncodedReasoning if encodes_reasoning else _Reasoning
        self._items: list[_OutputItem] = []
        self._open: _OutputItem | None = None

    def items(self) -> list[Json]:
        return [output.item() for output in self._items]

    def history(self) -> list[Json]:
        """Give the items that a later turn builds on: all but a call that was cut off."""
        kept = (d for d in self._items if d.status == "completed" or not isinstance(d, _Call))
        return [output.stored() for output in kept]

    def add(self, part: Part, logprobs: Sequence[msgspec.Raw] = ()) -> Iterator[Json]:
        """Add a part. A text may come with the log-probabilities of its tokens."""
        match part:
            case Reasoning() | Text():
                kind = self._reasoning if isinstance(part, Reasoning) else _Message
                if not isinstance(self._open, kind):
                    yield from self._begin(kind(self._request_id, len(self._items)))
                if isinstance(self._open, _Message):
                    self._open.score(logprobs)
                yield from self._items[-1].extend(part.text)
            case CallStart():
                yield from self._begin(self._call_item(part.call))
            case CallArguments():
                yield from self._items[-1].extend(part.text)
            case CallEnd():
                yield from self.close("completed")

    def close(self, status: str) -> Iterator[Json]:
        if output := self._open:
            self._open, output.status = None, status
            # Clients such as Codex take the calls that they run from this event.
            if status == "completed" or not isinstance(output, _Call):
                yield from output.end()
                yield output.item_event("done")

    def _begin(self, output: "_OutputItem") -> Iterator[Json]:
        yield from self.close("incomplete" if isinstance(self._open, _Call) else "completed")
        self._items.append(output)
        self._open = output
        yield output.item_event("added")
        yield from output.begin()

    def _call_item(self, call: ToolCall) -> "_Call":
        kind = _CustomCall if call.custom else _Call
        if self._searches_tools and call.full_name == TOOL_SEARCH:
            kind = _ToolSearch
        return kind(self._request_id, len(self._items), call)


class _OutputItem(ABC):
    """This is an output item, as far as it has been written."""

    id_prefix: ClassVar[str]

    def __init__(self, request_id: str, index: int) -> None:
        self.status = "in_progress"
        self._id = f"{self.id_prefix}_{request_id}_{index}"  # The store finds an item by this.
        self._index = index
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def item(self) -> Json:
        return {"id": self._id, "status": self.status} | self.fields()

    def stored(self) -> Json:
        """Give the item as a later turn needs it."""
        return self.item()

    def item_event(self, kind: str) -> Json:
        kind = f"response.output_item.{kind}"
        return {"type": kind, "output_index": self._index, "item": self.item()}

    def event(self, kind: str, **fields: object) -> Json:
        place = {"item_id": self._id, "output_index": self._index}
        return {"type": f"response.{kind}", **place, **fields}

    def extend(self, text: str) -> Iterator[Json]:
        self._pieces.append(text)
        return self.delta(text)

    def begin(self) -> Iterator[Json]:
        return iter(())

    @abstractmethod
    def fields(self) -> Json: ...

    @abstractmethod
    def delta(self, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def end(self) -> Iterator[Json]: ...


class _Prose(_OutputItem):
    """This is an item with one content part."""

    part_type: ClassVar[str]
    item_fields: ClassVar[Json]

    def fields(self) -> Json:
        return self.item_fields | {"content": [self._part()] if self._pieces else []}

    def begin(self) -> Iterator[Json]:
        yield self.event("content_part.added", content_index=0, part=self._part())

    def delta(self, text: str) -> Iterator[Json]:
        yield self.event(f"{self.part_type}.delta", content_index=0, delta=text)

    def end(self) -> Iterator[Json]:
        yield self._done()
        yield self.event("content_part.done", content_index=0, part=self._part())

    def _done(self) -> Json:
        return self.event(f"{self.part_type}.done", content_index=0, text=self.text)

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self.text}


class _Reasoning(_Prose):
    id_prefix = "rs"
    part_type = "reasoning_text"
    item_fields: ClassVar[Json] = {"type": "reasoning", "summary": []}


class _EncodedReasoning(_Reasoning):
    """This has its text in `encrypted_content` too, which is all that some clients send back."""

    def item(self) -> Json:
        encoded = {"encrypted_content": as_encrypted_content(self.text)} if self._pieces else {}
        return super().item() | encoded

    def stored(self) -> Json:
        return super().item()


class _Message(_Prose):
    id_prefix = "msg"
    part_type = "output_text"
    item_fields: ClassVar[Json] = {"type": "message", "role": "assistant"}

    def __init__(self, request_id: str, index: int) -> None:
        super().__init__(request_id, index)
        self._logprobs: list[msgspec.Raw] = []
        self._latest: Sequence[msgspec.Raw] = ()

    def score(self, logprobs: Sequence[msgspec.Raw]) -> None:
        """Take the log-probabilities of the text that comes next."""
        self._logprobs += logprobs
        self._latest = logprobs

    def stored(self) -> Json:
        item = self.item()
        return item | {"content": [part | {"logprobs": []} for part in item["content"]]}

    def delta(self, text: str) -> Iterator[Json]:
        return (event | {"logprobs": self._latest} for event in super().delta(text))

    def _done(self) -> Json:
        return super()._done() | {"logprobs": self._logprobs.copy()}

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": self._logprobs.copy()}


class _Call(_OutputItem):
    id_prefix = "fc"
    item_type = "function_call"
    field = "arguments"

    def __init__(self, request_id: str, index: int, call: ToolCall) -> None:
        super().__init__(request_id, index)
        self._call = call

    def fields(self) -> Json:
        call = self._call
        fields = {"type": self.item_type, "call_id": call.id, "name": call.name}
        if call.namespace:
            fields["namespace"] = call.namespace
        return fields | {self.field: self.text}

    def delta(self, text: str) -> Iterator[Json]:
        yield self.event(f"{self.item_type}_{self.field}.delta", delta=text)

    def end(self) -> Iterator[Json]:
        kind = f"{self.item_type}_{self.field}.done"
        yield self.event(kind, name=self._call.name, **{self.field: self.text})


class _CustomCall(_Call):
    id_prefix = "ctc"
    item_type = "custom_tool_call"
    field = "input"


class _ToolSearch(_Call):
    """This is a call to a tool search. Its arguments are an object, so they come at the end."""

    id_prefix = "tsc"

    def fields(self) -> Json:
        return {
            "type": "tool_search_call",
            "call_id": self._call.id,
            "execution": "client",
            "arguments": msgspec.Raw(self.text if self.status == "completed" else "{}"),
        }

    def delta(self, text: str) -> Iterator[Json]:
        return iter(())

    def end(self) -> Iterator[Json]:
        return iter(())
