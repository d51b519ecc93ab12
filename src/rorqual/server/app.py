"""The routes, and the one function that every generating request goes through."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

import msgspec
from starlette.applications import Starlette
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from rorqual.core.options import ModelKind
from rorqual.frontend.pipeline import Pipeline
from rorqual.server import completions, infill, parsing
from rorqual.server.adapter import ApiAdapter, RequestParser
from rorqual.server.auth.checks import Auth
from rorqual.server.body_reader import Body, BodyReader
from rorqual.server.chat_completions import request as chat_completions
from rorqual.server.common.encoding import Json, encode
from rorqual.server.context import ContextMiddleware, RequestObserver, error_response
from rorqual.server.cors import CorsMiddleware
from rorqual.server.disconnects import cancel_on_disconnect
from rorqual.server.errors import HttpError, LoadError
from rorqual.server.fair_pools import FairThreadPool
from rorqual.server.formats import CHAT, MESSAGES, RESPONSES
from rorqual.server.limits import Accounts
from rorqual.server.messages import request as messages
from rorqual.server.metering.prices import PriceSheet
from rorqual.server.metrics import CONTENT_TYPE, Metrics
from rorqual.server.other_servers import our_route
from rorqual.server.pooling import (
    EMBEDDINGS,
    RERANK,
    PoolingCall,
    PoolingParser,
    parse_embeddings,
    parse_rerank,
)
from rorqual.server.registry.model import ServedModel
from rorqual.server.registry.registry import ModelRegistry
from rorqual.server.responses import request as responses
from rorqual.server.responses import stored
from rorqual.server.status.board import StatusBoard
from rorqual.server.status.page import page
from rorqual.server.streaming import GenerationResponse
from rorqual.server.tokenize import detokenize, tokenize

_WRITING_THREADS = 4  # For large answers.


class _ResponseId(StringConvertor):
    regex = "resp_[^/]*"  # So that a POST to another path under /v1/responses finds no route.


register_url_convertor("response", _ResponseId())

T = TypeVar("T")

_Computing = Callable[[Pipeline, bytes], Json]
_OnStored = Callable[[stored.Caller, str, Mapping[str, str]], Json]  # Takes an id, and a query.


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

        def prepare(pipeline: Pipeline, body: bytes) -> ApiAdapter:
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

        def prepare(pipeline: Pipeline, body: bytes) -> PoolingCall:
            return parse(pipeline, context.id, body)

        async with self._prepared(request, kind, prepare) as (call, lease):
            async with cancel_on_disconnect(request.receive):
                context.generation = call.pooling
                write = partial(call.write, await call.pooling.results())
                lease.close()
                answer = await self.writers.run(context.tenant, write)
            await _send_json(answer, request, send)

    async def compute(
        self, kind: ModelKind | None, work: _Computing, request: Request, send: Send
    ) -> None:
        """Serve a request that needs only the tokenizer and the template."""

        def answer(pipeline: Pipeline, body: bytes) -> bytes:
            return encode(work(pipeline, body))

        async with self._prepared(request, kind, answer, weights=False) as (data, lease):
            lease.close()
            await _send_json(data, request, send)

    async def stored(self, works: Mapping[str, _OnStored], request: Request, send: Send) -> None:
        """Serve a request about a stored response, with the work for its method."""
        work = works.get(request.method) or works["GET"]  # Or it is HEAD.
        context, records = request.scope["context"], self.models.records
        if context.key and (retention := context.key.retention_seconds()) is not None:
            records = records._replace(retention=retention)
        caller = stored.Caller(records, context.tenant, self.models.default or "")

        def answer(_: bytes) -> bytes:
            return encode(work(caller, request.path_params["id"], request.query_params))

        async with self.bodies.read(request, lambda body: body.run(answer)) as data:
            await _send_json(data, request, send)

    @asynccontextmanager
    async def _prepared(
        self,
        request: Request,
        kind: ModelKind | None,
        work: Callable[[Pipeline, bytes], T],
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


def create_app(
    models: ModelRegistry,
    auth: Auth,
    accounts: Accounts | None = None,
    prices: PriceSheet | None = None,
    observers: Sequence[RequestObserver] = (),
) -> Starlette:
    metrics, board = Metrics(models), StatusBoard(models, prices)
    handlers = Handlers(models, BodyReader(), FairThreadPool(_WRITING_THREADS))
    accounts, observers = accounts or Accounts(), [board, *observers]
    describe = partial(_describe_model, datetime.now(UTC))

    def generating(path: str, parse: RequestParser) -> Route:
        return Route(path, _Asgi(partial(handlers.generate, parse)), methods=["POST"])

    def pooling(path: str, kind: ModelKind, parse: PoolingParser) -> Route:
        return Route(path, _Asgi(partial(handlers.pool, kind, parse)), methods=["POST"])

    def computing(path: str, work: _Computing, kind: ModelKind | None = None) -> Route:
        return Route(path, _Asgi(partial(handlers.compute, kind, work)), methods=["POST"])

    def of_stored(path: str, **works: _OnStored) -> Route:
        return Route(path, _Asgi(partial(handlers.stored, works)), methods=list(works))

    async def list_models(request: Request) -> Response:
        data = [describe(each) for each in models.offered_to(request.scope["context"].key)]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        paging = {"has_more": False, "first_id": first, "last_id": last}
        return JSONResponse({"object": "list", "data": data, **paging})

    async def one_model(request: Request) -> Response:
        model = models.find(request.path_params["name"], request.scope["context"].key)
        return JSONResponse(describe(model))

    async def status_page(request: Request) -> Response:
        return page()

    async def status(request: Request) -> Response:
        body = encode(board.shown_to(request.scope["context"]))
        return Response(body, headers={"cache-control": "no-store"}, media_type="application/json")

    async def health(request: Request) -> Response:
        outage = models.stats().outage
        return JSONResponse({"status": outage or "ok"}, 503 if outage else 200)

    async def scrape(request: Request) -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE)

    async def fleet(request: Request) -> Response:
        pools = {each.name: each.status().stats for each in models.models}
        workers = [asdict(w) | {"model": name} for name in pools for w in pools[name].workers]
        wanted = sum((Counter(each.wanted_workers) for each in pools.values()), Counter[str]())
        return JSONResponse({"workers": workers, "wanted": wanted})

    return Starlette(
        routes=[
            generating(CHAT, chat_completions.parse_request),
            generating(RESPONSES, responses.parse_request),
            generating(MESSAGES, messages.parse_request),
            generating("/v1/completions", completions.parse_request),
            generating("/infill", infill.parse_request),
            pooling(EMBEDDINGS, "embed", parse_embeddings),
            pooling(RERANK, "rerank", parse_rerank),
            computing(f"{RESPONSES}/input_tokens", responses.input_tokens, "generate"),
            of_stored(RESPONSES + "/{id:response}", GET=stored.retrieve, DELETE=stored.delete),
            of_stored(RESPONSES + "/{id}/input_items", GET=stored.input_items),
            computing(f"{MESSAGES}/count_tokens", messages.count_tokens, "generate"),
            computing("/tokenize", tokenize),
            computing("/detokenize", detokenize),
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", one_model),
            Route("/", status_page),
            Route("/status", status),
            Route("/health", health),
            Route("/metrics", scrape),
            Route("/fleet", fleet),
        ],
        middleware=[
            Middleware(CorsMiddleware, auth.origins),
            Middleware(ContextMiddleware, auth, accounts, metrics, observers),
        ],
        exception_handlers={404: _no_route, 405: _no_route},
    )


@dataclass(frozen=True)
class _Asgi:
    """This wraps a handler that sends its own answer, which Starlette allows no function to do."""

    handle: Callable[[Request, Send], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.handle(Request(scope, receive), send)


async def _send_json(data: bytes, request: Request, send: Send) -> None:
    await Response(data, media_type="application/json")(request.scope, request.receive, send)


def _read_name(body: bytes) -> str | None:
    return parsing.parse(body, _Named).model


def _describe_model(started: datetime, model: ServedModel) -> Json:
    """Describe the model with OpenAI's fields and Anthropic's, since they share the route."""
    status = model.status()
    context = status.info.max_context if status.info else None
    return {
        "id": model.name,
        "object": "model",
        "created": int(started.timestamp()),
        "owned_by": "rorqual",
        "max_model_len": context,
        "type": "model",
        "display_name": model.name,
        "created_at": started.isoformat(timespec="seconds"),
        "lifecycle": "active",
        "max_input_tokens": context,
        "kind": model.kind,
        "state": status.state,
    }


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    code = "not_found" if error.status_code == 404 else "method_not_allowed"
    message = f"there is no route for {request.method} {request.scope['path']}"
    served = [route.path for route in request.app.routes]
    if error.status_code == 404 and (ours := our_route(request.scope["path"], served)):
        message += f"; this server has {ours}"
    failure = request.scope["context"].fail(HttpError(error.status_code, code, message))
    response = error_response(failure, request.scope)
    response.headers.update(error.headers or {})
    return response
