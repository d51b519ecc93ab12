"""Many streams at once, each with a text of its own. The benchmark runs this too."""

import asyncio
import json

import httptools

from tests.server.sdks import APIS, Chat, Responses, events_of, user


def text_of(stream, words):
    return "".join(f"{stream}:{word}é " for word in range(words)) + "end"


def crowd_script(service, streams, words):
    """No reply goes past its first token until every stream has had that."""
    everyone = asyncio.Barrier(streams)

    def script(request):
        first, *rest = service.processor.tokenizer.encode(text_of(request.sampling.seed, words))
        return [first, everyone.wait(), *rest]

    return script


async def hear_crowd(address, streams):
    """The bodies of that many streams, on the three APIs in turn."""
    return await asyncio.gather(*(_hear(address, stream) for stream in range(streams)))


def check_crowd(bodies, words):
    """Raise unless every stream is whole. Gives the numbers of events and of tokens."""
    all_events = tokens = 0
    for stream, body in enumerate(bodies):
        kind, events = APIS[stream % len(APIS)], events_of(body.decode())
        last = events[-1]
        if kind is Chat:
            texts = [event["choices"][0]["delta"].get("content", "") for event in events]
            assert last["choices"][0]["finish_reason"] == "stop"
            tokens += last["usage"]["completion_tokens"]
        elif kind is Responses:
            texts = [event.get("delta", "") for event in events]
            assert [event["sequence_number"] for event in events] == list(range(len(events)))
            assert last["type"] == "response.completed"
            tokens += last["response"]["usage"]["output_tokens"]
        else:
            texts = [event.get("delta", {}).get("text", "") for event in events]
            kinds = [event["type"] for event in events if event["type"] != "ping"]
            assert kinds[:2] == ["message_start", "content_block_start"]
            assert kinds[-3:] == ["content_block_stop", "message_delta", "message_stop"]
            tokens += events[-2]["usage"]["output_tokens"]
        assert "".join(texts) == text_of(stream, words)
        all_events += len(events)
    return all_events, tokens


async def _hear(address, stream):
    kind = APIS[stream % len(APIS)]
    field = "input" if kind is Responses else "messages"
    body = json.dumps({field: [user(f"Stream {stream}")], "stream": True, "seed": stream})
    head = f"POST {kind.path} HTTP/1.1\r\nhost: localhost\r\nx-api-key: test\r\nconnection: close"
    reader, writer = await asyncio.open_connection(*address)
    writer.write(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
    received = _Body()
    httptools.HttpResponseParser(received).feed_data(await reader.read())
    writer.close()
    return bytes(received)


class _Body(bytearray):
    on_body = bytearray.extend
