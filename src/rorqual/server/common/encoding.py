"""Encodes JSON and server-sent events."""

from typing import Any

import msgspec

Json = dict[str, Any]

encode = msgspec.json.Encoder().encode


def data_event(data: Json) -> bytes:
    return b"data: %b\n\n" % encode(data)


def named_event(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), encode(data))
