"""One way to ask through the official SDKs, on each API, whole or streamed.

A history is written as for Chat Completions. An `Answer` in it goes back as the SDK gave it.
"""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import anthropic
import openai


class Call(NamedTuple):
    id: str
    name: str
    arguments: str


@dataclass
class Answer:
    text: str
    reasoning: str
    calls: list[Call]  # Those that a client would run.
    finish: str  # In Chat Completions' words.
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    replay: list = field(repr=False)
    raw: Any = field(repr=False)

    @property
    def called(self):
        return [(call.name, json.loads(call.arguments)) for call in self.calls]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, *calls, reasoning=None):
    message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id_, name, arguments in calls
        ]
    return message | ({"reasoning_content": reasoning} if reasoning else {})


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def tool(name, description="", **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": description or f"Does {name}.", "parameters": schema}


def _direct(sdk, key):
    http = sdk.DefaultHttpxClient(trust_env=False, verify=False)  # Plain HTTP: no CAs to load.
    return {"api_key": key, "max_retries": 0, "timeout": 120, "http_client": http}


def openai_client(url, key="test"):
    return openai.OpenAI(base_url=f"{url}/v1", **_direct(openai, key))


def anthropic_client(url, key="test"):
    return anthropic.Anthropic(base_url=url, **_direct(anthropic, key))


def _openai_part(part):
    if part["type"] == "text":
        return part | {"type": "input_text"}
    image = dict(part["image_url"])
    return {"type": "input_image", "image_url": image.pop("url"), "detail": "auto"} | image


def _anthropic_block(part):
    if part["type"] != "image_url":
        return part
    head, _, data = (url := part["image_url"]["url"]).partition(";base64,")
    inline = {"type": "base64", "media_type": head.removeprefix("data:"), "data": data}
    return {"type": "image", "source": inline if data else {"type": "url", "url": url}}


class Api:
    def __init__(self, url, streamed=False, key="test"):
        self.streamed = streamed
        self.client = self.connect(url, key)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()

    def ask(self, *history, **options):
        return self.send(self.body(*history, **options))

    def body(self, *history, extra=None, **options):
        """The options are tools, choice, parallel, max_tokens, stop, thinking and schema."""
        turns = []
        for entry in history:
            turns += entry.replay if isinstance(entry, Answer) else self.turns(entry)
        fields = {k: v for k, v in self.fields(turns, **options).items() if v is not None}
        extra = fields.pop("extra_body", {}) | (extra or {})
        return {"model": "any", **fields, "extra_body": extra}

    def json(self, *history, **options):
        """The body as it goes over the wire."""
        body = self.body(*history, **options)
        return body.pop("extra_body") | body | {"stream": self.streamed}


class Chat(Api):
    path, sdk, connect = "/v1/chat/completions", openai, staticmethod(openai_client)

    @property
    def resource(self):
        return self.client.chat.completions

    def turns(self, message):
        return [message]

    def fields(
        self, turns, tools=(), choice=None, parallel=None, thinking=None, schema=None, **rest
    ):
        named = {"type": "function", "function": {"name": choice}}
        return rest | {
            "messages": turns,
            "tools": [{"type": "function", "function": each} for each in tools] or None,
            "tool_choice": choice if choice in (None, "auto", "none", "required") else named,
            "parallel_tool_calls": parallel,
            "reasoning_effort": {None: None, True: "high", False: "none"}[thinking],
            "response_format": schema
            and {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        }

    def send(self, body):
        if self.streamed:
            with self.resource.stream(**body) as stream:
                stream.until_done()
                whole = stream.current_completion_snapshot
        else:
            whole = self.resource.create(**body)
        [choice], usage = whole.choices, whole.usage
        message = choice.message
        calls = (message.tool_calls or ()) if choice.finish_reason == "tool_calls" else ()
        return Answer(
            message.content or "",
            getattr(message, "reasoning_content", ""),
            [Call(call.id, call.function.name, call.function.arguments) for call in calls],
            choice.finish_reason,
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
            usage.completion_tokens,
            [message.to_dict()],
            whole,
        )


class Responses(Api):
    path, sdk, connect = "/v1/responses", openai, staticmethod(openai_client)

    @property
    def resource(self):
        return self.client.responses

    def turns(self, message):
        role, text = message["role"], message["content"]
        if isinstance(text, list):
            text = list(map(_openai_part, text))
            if role != "tool":
                return [{"role": role, "content": text}]
        if role == "tool":
            return [
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": text}
            ]
        items = []
        if reasoning := message.get("reasoning_content"):
            content = [{"type": "reasoning_text", "text": reasoning}]
            items.append({"type": "reasoning", "summary": [], "content": content})
        if text or not message.get("tool_calls"):
            part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
            items.append({"type": "message", "role": role, "content": [part]})
        for call in message.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
        return items

    def fields(
        self, turns, tools=(), choice=None, parallel=None, max_tokens=None, stop=None,
        thinking=None, schema=None,
    ):  # fmt: skip
        named = {"type": "function", "name": choice}
        return {
            "input": turns,
            "tools": [{"type": "function", "strict": False, **each} for each in tools] or None,
            "tool_choice": choice if choice in (None, "auto", "none", "required") else named,
            "parallel_tool_calls": parallel,
            "max_output_tokens": max_tokens,
            "reasoning": None if thinking is None else {"effort": "high" if thinking else "none"},
            "text": schema
            and {"format": {"type": "json_schema", "name": "answer", "schema": schema}},
            "extra_body": {"stop": stop},
        }

    def send(self, body):
        if self.streamed:
            with self.resource.stream(**body) as stream:
                events = list(stream)
            whole = events[-1].response
            items = [event.item for event in events if event.type == "response.output_item.done"]
            deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
            assert "".join(deltas) == whole.output_text
        else:
            whole = self.resource.create(**body)
            items = [
                item
                for item in whole.output
                if item.status == "completed" or "call" not in item.type
            ]
        calls = [Call(i.call_id, i.name, i.arguments) for i in items if i.type == "function_call"]
        finish = {"completed": "tool_calls" if calls else "stop", "incomplete": "length"}
        return Answer(
            whole.output_text,
            "".join(item.content[0].text for item in items if item.type == "reasoning"),
            calls,
            finish[whole.status],
            whole.usage.input_tokens,
            whole.usage.input_tokens_details.cached_tokens,
            whole.usage.output_tokens,
            [item.to_dict() for item in items],
            whole,
        )


class Messages(Api):
    path, sdk, connect = "/v1/messages", anthropic, staticmethod(anthropic_client)

    @property
    def resource(self):
        return self.client.messages

    def turns(self, message):
        role, text = message["role"], message["content"]
        if isinstance(text, list):
            text = list(map(_anthropic_block, text))
            if role != "tool":
                return [{"role": role, "content": text}]
        if role == "tool":
            block = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text}
            return [{"role": "user", "content": [block]}]
        blocks = []
        if reasoning := message.get("reasoning_content"):
            blocks.append({"type": "thinking", "thinking": reasoning, "signature": "any"})
        blocks += [{"type": "text", "text": text}] if text else []
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        return [{"role": role, "content": blocks}]

    def fields(
        self, turns, tools=(), choice=None, parallel=None, max_tokens=4096, stop=None,
        thinking=None, schema=None,
    ):  # fmt: skip
        kind = {None: "auto", "auto": "auto", "none": "none", "required": "any"}.get(choice)
        chosen = {"type": kind} if kind else {"type": "tool", "name": choice}
        has_system = turns[0]["role"] == "system"
        config = {"effort": "high"} if thinking else {}
        config |= {"format": {"type": "json_schema", "schema": schema}} if schema else {}
        specs = [
            {("input_schema" if key == "parameters" else key): value for key, value in each.items()}
            for each in tools
        ]
        return {
            "system": turns[0]["content"] if has_system else None,
            "messages": turns[has_system:],
            "tools": specs or None,
            "tool_choice": chosen | {"disable_parallel_tool_use": parallel is False}
            if tools
            else None,
            "max_tokens": max_tokens,
            "stop_sequences": stop,
            "thinking": None
            if thinking is None
            else {"type": "adaptive" if thinking else "disabled"},
            "output_config": config or None,
        }

    def send(self, body):
        if self.streamed:
            with self.resource.stream(**body) as stream:
                ended = [event.index for event in stream if event.type == "content_block_stop"]
                whole = stream.get_final_message()
            blocks = [whole.content[index] for index in ended]
        else:
            whole = self.resource.create(**body)
            blocks = whole.content
        usage = whole.usage
        finish = {"max_tokens": "length", "tool_use": "tool_calls"}
        finish |= {"model_context_window_exceeded": "length"}
        finish |= {"end_turn": "stop", "stop_sequence": "stop"}
        return Answer(
            "".join(block.text for block in blocks if block.type == "text"),
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            [Call(b.id, b.name, json.dumps(b.input)) for b in blocks if b.type == "tool_use"],
            finish[whole.stop_reason],
            usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
            usage.cache_read_input_tokens,
            usage.output_tokens,
            [{"role": "assistant", "content": [block.to_dict() for block in blocks]}],
            whole,
        )


APIS = [Chat, Responses, Messages]


def events_of(text):
    """The data of a stream's events. Where they have names, those must be their types."""
    events = []
    for lines in filter(None, text.split("\n\n")):
        fields = dict(line.split(": ", 1) for line in lines.split("\n"))
        if fields.get("data", "[DONE]") != "[DONE]":
            events.append(json.loads(fields["data"]))
            assert fields.get("event") == events[-1].get("type")
    return events
