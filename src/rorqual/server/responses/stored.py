"""Answers the routes of a stored response: fetching it, deleting it, and listing its input."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from rorqual.core.errors import RequestError, UnsupportedError
from rorqual.core.request import Sampling, Scope
from rorqual.server.common.content import ContentPart, as_text
from rorqual.server.common.encoding import Json
from rorqual.server.parsing import convert
from rorqual.server.registry.registry import Records
from rorqual.server.responses.echo import Echo
from rorqual.server.responses.items import Item
from rorqual.server.responses.store import ResponseStore

_TEXTS = ("text", "input_text", "output_text")


class Caller(NamedTuple):
    """Whose responses a request is about. They are the same for all models."""

    records: Records  # With the caller's own retention.
    tenant: str
    model: str  # For a response that names none.


class Query(msgspec.Struct):
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    stream: bool = False
    after: str | None = None
    before: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def retrieve(caller: Caller, response_id: str, parameters: Mapping[str, str]) -> Json:
    store, query = _open(caller, parameters)
    if query.stream:
        raise UnsupportedError("stream", "streaming a stored response")
    stored = store.response(response_id)
    store.permit.check()
    # Release 0.1.0 stored nothing but the items.
    cut_short = any(item.get("status") == "incomplete" for item in stored["output"])
    unknown = Echo().fields(Sampling(), None, None) | {
        "id": response_id,
        "object": "response",
        "created_at": 0,
        "completed_at": None,
        "model": caller.model,
        "status": "incomplete" if cut_short else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
        "error": None,
        "usage": None,
    }
    return unknown | stored


def delete(caller: Caller, response_id: str, parameters: Mapping[str, str]) -> Json:
    store, _ = _open(caller, parameters)
    store.delete(response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}


def input_items(caller: Caller, response_id: str, parameters: Mapping[str, str]) -> Json:
    store, query = _open(caller, parameters)
    items = dict(_identified(store.inputs(response_id)))
    store.permit.check()
    ids = list(items if query.order == "asc" else reversed(items))
    start = _place(ids, query.after, "after") + 1 if query.after else 0
    ids = ids[start : _place(ids, query.before, "before") if query.before else None]
    page = ids[-query.limit :] if query.before and not query.after else ids[: query.limit]
    return {
        "object": "list",
        "data": [_listed(items[id_]) | {"id": id_} for id_ in page],
        "first_id": page[0] if page else "",
        "last_id": page[-1] if page else "",
        "has_more": len(page) < len(ids),
    }


def _open(caller: Caller, parameters: Mapping[str, str]) -> tuple[ResponseStore, Query]:
    query = convert(dict(parameters), Query, strict=False)
    metadata, erasures, retention = caller.records
    scope = Scope(caller.tenant, query.cache_salt or "")
    return ResponseStore(metadata, scope, retention, erasures.admit(caller.tenant)), query


def _place(ids: list[str], id_: str, field: str) -> int:
    if id_ not in ids:
        raise RequestError(f"{field}: the response has no input item of this id", field)
    return ids.index(id_)


def _identified(items: Iterable[tuple[str, Item]]) -> Iterator[tuple[str, Item]]:
    """Give each item an id that no other has: its own if it can, and else its place."""
    taken = set[str]()
    for place, item in items:
        if not item.is_hosted:  # Of those, nothing but the type is kept.
            id_ = item.id if item.id and item.id not in taken else place
            while id_ in taken:
                id_ += "_"
            taken.add(id_)
            yield id_, item


def _listed(item: Item) -> Json:
    """Write an item in full, whichever short form it was sent in."""
    kind = item.type or "message"
    listed: Json = msgspec.to_builtins(item) | {"type": kind, "status": item.status or "completed"}
    match kind:
        case "message":
            text = "output_text" if item.role == "assistant" else "input_text"
            listed["content"] = _parts(item.content, text)
        case "reasoning":
            listed["content"] = _parts(item.content, "reasoning_text")
            listed["summary"] = _parts(item.summary, "summary_text")
        case "function_call":
            listed |= {"call_id": item.call_id or "", "arguments": as_text(item.arguments)}
        case "custom_tool_call":
            listed |= {"call_id": item.call_id or "", "input": item.input or ""}
        case "function_call_output" | "custom_tool_call_output":
            given = item.output
            output = _parts(given, "input_text") if isinstance(given, list) else as_text(given)
            listed |= {"call_id": item.call_id or "", "output": output}
        case "tool_search_call":
            listed |= {"execution": "client", "arguments": item.arguments}
        case "tool_search_output":
            listed = {"execution": "client", "tools": []} | listed
        case "additional_tools":
            listed = {"role": "developer", "tools": []} | listed
    return listed


def _parts(content: str | list[ContentPart] | None, text_type: str) -> list[Json]:
    parts = [ContentPart(text=content)] if isinstance(content, str) else content or ()
    return [_part(part, text_type) for part in parts]


def _part(part: ContentPart, text_type: str) -> Json:
    if image := part.image:
        return {"type": "input_image", "image_url": image.url, "detail": image.detail or "auto"}
    if part.type not in _TEXTS:
        return {"type": part.type, **msgspec.to_builtins(part)}
    extras: Json = {"annotations": [], "logprobs": []} if text_type == "output_text" else {}
    return {"type": text_type, "text": part.text or "", **extras}
