"""Serves the requests of the APIs. One function shows the way of every one that generates."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from rorqual.core.options import ModelKind
from rorqual.frontend.pipeline import Pipeline
from rorqual.server import parsing
from rorqual.server.adapter import ApiAdapter, RequestParser
from rorqual.server.body_reader import Body, BodyReader
from rorqual.server.common.encoding import Json, encode
from rorqual.server.disconnects import cancel_on_disconnect
from rorqual.server.errors import LoadError
from rorqual.server.fair_pools import FairThreadPool
from rorqual.server.parsing import JsonBody
from rorqual.server.pooling import PoolingCall, PoolingParser
from rorqual.server.registry.registry import ModelRegistry
from rorqual.server.responses import stored
from rorqual.server.streaming import GenerationResponse

T = TypeVar("T")

Computing = Callable[[Pipeline, JsonBody], Json]
OnStored = Callable[[stored.Caller, str, Mapping[str, str]], Json]  # Takes an id, and a query.


class _Named(msgspec.Struct):
    model: str | None = None


@dataclass(frozen=True)
class Handlers:
    """These serve the APIs' routes, whose work on a request runs off the event loop."""

    models: ModelRegistry
    bodies: BodyReader
    writers: FairThreadPool

    async def generate(self, parse: RequestParser, request: Request, send: Send) -> None:
        """Serve one request to any generating API: parse, render, submit and stream."""
        context = request.scope["context"]

        def prepare(pipeline: Pipeline, body: JsonBody) -> ApiAdapter:
            # 1. Parse the body into prompts and settings.
            parsed = parse(pipeline, context.id, body)
            # 2. Render the prompts to token ids, with an engine request for each reply.
            generation = pipeline.prepare(context.id, parsed.prompts, parsed.settings)
            return parsed.make_adapter(generation)

        async with self._prepared(request, "generate", prepare) as (adapter, lease):
            adapter.generation.on_computed = lease.close  # A slow reader holds no model.
            response = GenerationResponse(adapter, context, send, self.writers)
            async with AsyncExitStack() as running, cancel_on_disconnect(request.receive):
                # 3. Submit them. A refusal is raised here, before any status has been sent.
                context.generation = await running.enter_async_context(adapter.generation)
                # 4. Stream the replies. Leaving this block cancels those that still run.
                last = await response.stream()
            await response.finish(last)

    async def pool(
        self, kind: ModelKind, parse: PoolingParser, request: Request, send: Send
    ) -> None:
        """Serve a request for embeddings or scores."""
        context = request.scope["context"]

        def prepare(pipeline: Pipeline, body: JsonBody) -> PoolingCall:
            return parse(pipeline, context.id, body)

        async with self._prepared(request, kind, prepare) as (call, lease):
            async with cancel_on_disconnect(request.receive):
                context.generation = call.pooling
                write = partial(call.write, await call.pooling.results())
                lease.close()
                answer = await self.writers.run(context.tenant, write)
            await _send_json(answer, request, send)

    async def compute(
        self, kind: ModelKind | None, work: Computing, request: Request, send: Send
    ) -> None:
        """Serve a request that needs only the tokenizer and the template."""

        def answer(pipeline: Pipeline, body: JsonBody) -> bytes:
            return encode(work(pipeline, body))

        async with self._prepared(request, kind, answer, weights=False) as (data, lease):
            lease.close()
            await _send_json(data, request, send)

    async def stored(self, works: Mapping[str, OnStored], request: Request, send: Send) -> None:
        """Serve a request about a stored response, with the work for its method."""
        work = works.get(request.method) or works["GET"]  # Or it is HEAD.
        context, records = request.scope["context"], self.models.records
        if context.key and (retention := context.key.retention_seconds()) is not None:
            records = records._replace(retention=retention)
        caller = stored.Caller(records, context.tenant, self.models.default or "")

        def answer(_: JsonBody) -> bytes:
            return encode(work(caller, request.path_params["id"], request.query_params))

        async with self.bodies.read(request, lambda body: body.run(answer)) as data:
            await _send_json(data, request, send)

    @asynccontextmanager
    async def _prepared(
        self,
        request: Request,
        kind: ModelKind | None,
        work: Callable[[Pipeline, JsonBody], T],
        weights: bool = True,
    ) -> AsyncIterator[tuple[T, ExitStack]]:
        """Read the body, wait for the model that it names, and do `work` on another thread.

        The model stays loaded until the block ends, or until the stack that this gives is closed.
        """
        context, key = request.scope["context"], request.scope["context"].key

        async def prepare(body: Body) -> T:
            name = (await body.run(_read_name)) if self.models.has_several else None
            model = self.models.find(name, key, kind)
            context.model = model.name
            if self.models.has_several:
                await body.stand_aside()
            try:
                pipeline = await model.acquire(context, lease, weights)
            except LoadError:
                if key:  # It may not see the server's paths.
                    raise LoadError(model.name) from None
                raise
            if key:  # The APIs are handed only this, so that none can drop or choose the tenant.
                pipeline = pipeline.for_tenant(key.tenant, key.retention_seconds())
            return await body.run(partial(work, pipeline))

        with ExitStack() as lease:
            async with self.bodies.read(request, prepare) as prepared:
                yield prepared, lease


async def _send_json(data: bytes, request: Request, send: Send) -> None:
    await Response(data, media_type="application/json")(request.scope, request.receive, send)


def _read_name(body: JsonBody) -> str | None:
    return parsing.parse(body, _Named).model
