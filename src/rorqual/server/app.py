"""The routes."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rorqual.frontend.pipeline import Pipeline
from rorqual.server.adapter import ApiAdapter
from rorqual.server.auth.checks import Auth
from rorqual.server.body_reader import BodyReader
from rorqual.server.chat_completions import ChatAdapter
from rorqual.server.common.encoding import Json, encode
from rorqual.server.completions import CompletionsAdapter
from rorqual.server.context import ContextMiddleware, RequestObserver, error_response
from rorqual.server.errors import HttpError
from rorqual.server.fair_pools import FairThreadPool
from rorqual.server.formats import CHAT, MESSAGES, RESPONSES
from rorqual.server.limits import Accounts
from rorqual.server.messages import MessagesAdapter, count_tokens
from rorqual.server.metering.prices import PriceSheet
from rorqual.server.metrics import CONTENT_TYPE, Metrics
from rorqual.server.responses import ResponsesAdapter, input_tokens
from rorqual.server.status.board import StatusBoard
from rorqual.server.status.page import page
from rorqual.server.streaming import GenerationResponse
from rorqual.server.tokenize import detokenize, tokenize

_WRITING_THREADS = 4  # For large answers.


def create_app(
    pipeline: Pipeline,
    auth: Auth,
    accounts: Accounts | None = None,
    prices: PriceSheet | None = None,
    watchers: Sequence[RequestObserver] = (),
) -> Starlette:
    metrics, board = Metrics(pipeline.service), StatusBoard(pipeline, prices)
    intake, writers = BodyReader(), FairThreadPool(_WRITING_THREADS)
    model = _describe_model(pipeline)
    paging = {"has_more": False, "first_id": model["id"], "last_id": model["id"]}

    def callers_pipeline(request: Request) -> Pipeline:
        """Wire formats are handed only this, so that none can drop or choose the tenant."""
        key = request.scope["call"].key
        return pipeline.for_tenant(key.tenant, key.retention_seconds()) if key else pipeline

    def generating(path: str, wire_format: Callable[[Pipeline, str, bytes], ApiAdapter]) -> Route:
        async def endpoint(scope: Scope, receive: Receive, send: Send) -> None:
            request = Request(scope, receive)
            parse = partial(wire_format, callers_pipeline(request), scope["call"].id)
            async with intake.take_in(request, parse) as adapter:
                await GenerationResponse(adapter, writers)(scope, receive, send)

        return Route(path, _Asgi(endpoint), methods=["POST"])

    def computing(path: str, compute: Callable[[Pipeline, bytes], Json]) -> Route:
        async def endpoint(scope: Scope, receive: Receive, send: Send) -> None:
            request = Request(scope, receive)
            own = callers_pipeline(request)
            async with intake.take_in(request, lambda data: encode(compute(own, data))) as body:
                await Response(body, media_type="application/json")(scope, receive, send)

        return Route(path, _Asgi(endpoint), methods=["POST"])

    def fixed(path: str, content: Json) -> Route:
        async def endpoint(request: Request) -> Response:
            return JSONResponse(content)

        return Route(path, endpoint)

    async def front(request: Request) -> Response:
        return page()

    async def status(request: Request) -> Response:
        body = encode(board.shown_to(request.scope["call"]))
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
            generating(CHAT, ChatAdapter),
            generating(RESPONSES, ResponsesAdapter),
            generating(MESSAGES, MessagesAdapter),
            generating("/v1/completions", CompletionsAdapter),
            computing(f"{RESPONSES}/input_tokens", input_tokens),
            computing(f"{MESSAGES}/count_tokens", count_tokens),
            computing("/tokenize", tokenize),
            computing("/detokenize", detokenize),
            fixed("/v1/models", {"object": "list", "data": [model], **paging}),
            fixed("/v1/models/{name:path}", model),
            Route("/", front),
            Route("/status", status),
            Route("/health", health),
            Route("/metrics", scrape),
            Route("/fleet", fleet),
        ],
        middleware=[
            Middleware(ContextMiddleware, auth, accounts or Accounts(), metrics, [board, *watchers])
        ],
        exception_handlers={404: _no_route, 405: _no_route},
    )


@dataclass(frozen=True)
class _Asgi:
    """An endpoint that sends its own answer. Starlette expects any function to return one."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


def _describe_model(pipeline: Pipeline) -> Json:
    """With OpenAI's fields and then Anthropic's, since they share the route."""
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
    failure = request.scope["call"].fail(HttpError(error.status_code, code, message))
    response = error_response(failure, request.scope)
    response.headers.update(error.headers or {})
    return response
