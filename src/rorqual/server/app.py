"""The routes, and the one function that every generating request goes through."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial

from starlette.applications import Starlette
from starlette.convertors import StringConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from rorqual.frontend.pipeline import Pipeline
from rorqual.server import completions, infill
from rorqual.server.adapter import ApiAdapter, RequestParser
from rorqual.server.auth.checks import Auth
from rorqual.server.body_reader import BodyReader
from rorqual.server.chat_completions import request as chat_completions
from rorqual.server.common.encoding import Json, encode
from rorqual.server.context import ContextMiddleware, RequestObserver, error_response
from rorqual.server.cors import CorsMiddleware
from rorqual.server.disconnects import cancel_on_disconnect
from rorqual.server.errors import HttpError
from rorqual.server.fair_pools import FairThreadPool
from rorqual.server.formats import CHAT, MESSAGES, RESPONSES
from rorqual.server.limits import Accounts
from rorqual.server.messages import request as messages
from rorqual.server.metering.prices import PriceSheet
from rorqual.server.metrics import CONTENT_TYPE, Metrics
from rorqual.server.other_servers import our_route
from rorqual.server.pooling import EMBEDDINGS, RERANK, PoolingParser, parse_embeddings, parse_rerank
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

_OnStored = Callable[[Pipeline, str, Mapping[str, str]], Json]  # Takes an id, and the URL's query.


@dataclass(frozen=True)
class Handlers:
    """These serve the APIs' routes, whose work on a request runs off the event loop."""

    pipeline: Pipeline
    bodies: BodyReader
    writers: FairThreadPool

    async def generate(self, parse: RequestParser, request: Request, send: Send) -> None:
        """Serve one request to any generating API: parse, render, submit and stream."""
        context, pipeline = request.scope["context"], self._tenants_pipeline(request)

        def prepare(body: bytes) -> ApiAdapter:
            pipeline.require("generate")
            # 1. Parse the body into prompts and settings.
            parsed = parse(pipeline, context.id, body)
            # 2. Render the prompts to token ids, with an engine request for each reply.
            generation = pipeline.prepare(context.id, parsed.prompts, parsed.settings)
            return parsed.make_adapter(generation)

        async with self.bodies.read(request, prepare) as adapter:
            response = GenerationResponse(adapter, context, send, self.writers)
            async with AsyncExitStack() as running, cancel_on_disconnect(request.receive):
                # 3. Submit them. A refusal is raised here, before any status has been sent.
                context.generation = await running.enter_async_context(adapter.generation)
                # 4. Stream the replies. Leaving this block cancels those that still run.
                last = await response.stream()
            await response.finish(last)

    async def pool(self, parse: PoolingParser, request: Request, send: Send) -> None:
        """Serve a request for embeddings or scores."""
        context, pipeline = request.scope["context"], self._tenants_pipeline(request)
        async with self.bodies.read(request, partial(parse, pipeline, context.id)) as call:
            async with cancel_on_disconnect(request.receive):
                context.generation = call.pooling
                write = partial(call.write, await call.pooling.results())
                answer = await self.writers.run(context.tenant, write)
            response = Response(answer, media_type="application/json")
            await response(request.scope, request.receive, send)

    async def compute(
        self, work: Callable[[Pipeline, bytes], Json], request: Request, send: Send
    ) -> None:
        """Serve a request that needs only the tokenizer and the template."""
        pipeline = self._tenants_pipeline(request)
        async with self.bodies.read(request, lambda body: encode(work(pipeline, body))) as answer:
            response = Response(answer, media_type="application/json")
            await response(request.scope, request.receive, send)

    async def stored(self, works: Mapping[str, _OnStored], request: Request, send: Send) -> None:
        """Serve a request about a stored response, with the work for its method."""
        work = works.get(request.method) or works["GET"]  # Or it is HEAD.
        response_id, query = request.path_params["id"], request.query_params
        await self.compute(lambda pipeline, _: work(pipeline, response_id, query), request, send)

    def _tenants_pipeline(self, request: Request) -> Pipeline:
        # The APIs are handed only this, so that none can drop or choose the tenant.
        if key := request.scope["context"].key:
            return self.pipeline.for_tenant(key.tenant, key.retention_seconds())
        return self.pipeline


def create_app(
    pipeline: Pipeline,
    auth: Auth,
    accounts: Accounts | None = None,
    prices: PriceSheet | None = None,
    observers: Sequence[RequestObserver] = (),
) -> Starlette:
    metrics, board = Metrics(pipeline.service), StatusBoard(pipeline, prices)
    handlers = Handlers(pipeline, BodyReader(), FairThreadPool(_WRITING_THREADS))
    accounts, observers = accounts or Accounts(), [board, *observers]
    model = _describe_model(pipeline)
    paging = {"has_more": False, "first_id": model["id"], "last_id": model["id"]}

    def generating(path: str, parse: RequestParser) -> Route:
        return Route(path, _Asgi(partial(handlers.generate, parse)), methods=["POST"])

    def pooling(path: str, parse: PoolingParser) -> Route:
        return Route(path, _Asgi(partial(handlers.pool, parse)), methods=["POST"])

    def computing(path: str, work: Callable[[Pipeline, bytes], Json]) -> Route:
        return Route(path, _Asgi(partial(handlers.compute, work)), methods=["POST"])

    def of_stored(path: str, **works: _OnStored) -> Route:
        return Route(path, _Asgi(partial(handlers.stored, works)), methods=list(works))

    def fixed(path: str, content: Json) -> Route:
        async def endpoint(request: Request) -> Response:
            return JSONResponse(content)

        return Route(path, endpoint)

    async def status_page(request: Request) -> Response:
        return page()

    async def status(request: Request) -> Response:
        body = encode(board.shown_to(request.scope["context"]))
        return Response(body, headers={"cache-control": "no-store"}, media_type="application/json")

    async def health(request: Request) -> Response:
        outage = pipeline.service.stats().outage
        return JSONResponse({"status": outage or "ok"}, 503 if outage else 200)

    async def scrape(request: Request) -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE)

    async def fleet(request: Request) -> Response:
        stats = pipeline.service.stats()
        workers = [asdict(worker) for worker in stats.workers]
        return JSONResponse({"workers": workers, "wanted": stats.wanted_workers})

    return Starlette(
        routes=[
            generating(CHAT, chat_completions.parse_request),
            generating(RESPONSES, responses.parse_request),
            generating(MESSAGES, messages.parse_request),
            generating("/v1/completions", completions.parse_request),
            generating("/infill", infill.parse_request),
            pooling(EMBEDDINGS, parse_embeddings),
            pooling(RERANK, parse_rerank),
            computing(f"{RESPONSES}/input_tokens", responses.input_tokens),
            of_stored(RESPONSES + "/{id:response}", GET=stored.retrieve, DELETE=stored.delete),
            of_stored(RESPONSES + "/{id}/input_items", GET=stored.input_items),
            computing(f"{MESSAGES}/count_tokens", messages.count_tokens),
            computing("/tokenize", tokenize),
            computing("/detokenize", detokenize),
            fixed("/v1/models", {"object": "list", "data": [model], **paging}),
            fixed("/v1/models/{name:path}", model),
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


def _describe_model(pipeline: Pipeline) -> Json:
    """Describe the model with OpenAI's fields and Anthropic's, since they share the route."""
    now = datetime.now(UTC)
    return {
        "id": pipeline.model_name,
        "object": "model",
        "created": int(now.timestamp()),
        "owned_by": "rorqual",
        "max_model_len": pipeline.service.info.max_context,
        "type": "model",
        "display_name": pipeline.model_name,
        "created_at": now.isoformat(timespec="seconds"),
        "lifecycle": "active",
        "max_input_tokens": pipeline.service.info.max_context,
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
