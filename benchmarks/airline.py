"""tau-bench's airline conversations, sent as a careless agent would send them."""

import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

CORPUS = Path(__file__).parents[2] / "shared/corpora/tau_airline_conversations.jsonl"

Json = dict[str, Any]

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


class Step(NamedTuple):
    conversation: int
    body: Json  # For Chat Completions.
    reply: Json  # The message that was recorded next.


def read_conversations(path: Path = CORPUS) -> list[list[Json]]:
    return [json.loads(line)["messages"] for line in path.read_text("utf-8").splitlines()]


def derive_tools(conversations: Sequence[list[Json]]) -> list[Json]:
    """The corpus has no schemas, so each tool takes what its calls gave it."""
    properties: dict[str, Json] = {}
    for message in (message for messages in conversations for message in messages):
        for call in message.get("tool_calls") or ():
            schema = _schema(json.loads(call["function"]["arguments"]))
            properties.setdefault(call["function"]["name"], {}).update(schema["properties"])
    return [
        {
            "type": "function",
            "function": {
                "name": name,
                "description": name.replace("_", " ").capitalize() + ".",
                "parameters": {"type": "object", "properties": each},
            },
        }
        for name, each in properties.items()
    ]


def interleave(
    conversations: Sequence[list[Json]], tools: list[Json], *, careless: bool = True
) -> Iterator[Step]:
    """Every assistant's turn, from a conversation picked at random.

    A careless client shuffles its tools and their keys, and sends a new billing line every time.
    """
    order, noise = random.Random(0), random.Random(1)
    turns = [
        [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        for messages in conversations
    ]
    picks = [number for number, places in enumerate(turns) for _ in places]
    order.shuffle(picks)
    for number in picks:
        place = turns[number].pop(0)
        system, *rest = conversations[number][:place]
        offered = tools
        if careless:
            line = f"x-anthropic-billing-header: cc_version=2.1.0; cch={noise.getrandbits(20):05x};"
            system = system | {"content": f"{line}\n{system['content']}"}
            offered = [_shuffled(tool, noise) for tool in noise.sample(tools, len(tools))]
        body = {"messages": [system, *rest], "tools": offered}
        yield Step(number, body, conversations[number][place])


def _schema(value: object) -> Json:
    if isinstance(value, dict):
        return {"type": "object", "properties": {k: _schema(item) for k, item in value.items()}}
    if isinstance(value, list):
        return {"type": "array"} | ({"items": _schema(value[0])} if value else {})
    return {"type": _TYPES[type(value)]}


def _shuffled(value: Any, noise: random.Random) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _shuffled(value[key], noise) for key in noise.sample(list(value), len(value))}
