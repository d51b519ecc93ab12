"""The routes, and the answers of those that only describe the server."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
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

from rorqual.core.options import ModelKind
from rorqual.server import completions, infill
from rorqual.server.adapter import RequestParser
from rorqual.server.auth.checks import Auth
from rorqual.server.body_reader import BodyReader
from rorqual.server.chat_completions import request as chat_completions
from rorqual.server.common.encoding import Json, encode
from rorqual.server.context import ContextMiddleware, RequestObserver, error_response
from rorqual.server.cors import CorsMiddleware
from rorqual.server.errors import HttpError
from rorqual.server.fair_pools import FairThreadPool
from rorqual.server.formats import CHAT, MESSAGES, RESPONSES
from rorqual.server.handlers import Computing, Handlers, OnStored
from rorqual.server.limits import Accounts
from rorqual.server.messages import request as messages
from rorqual.server.metering.prices import PriceSheet
from rorqual.server.metrics import CONTENT_TYPE, Metrics
from rorqual.server.other_servers import our_route
from rorqual.server.pooling import (
    EMBEDDINGS,
    RERANK,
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
from rorqual.server.tokenize import detokenize, tokenize

_WRITING_THREADS = 4  # For large answers.


class _ResponseId(StringConvertor):
    regex = "resp_[^/]*"  # So that a POST to another path under /v1/responses finds no route.


register_url_convertor("response", _ResponseId())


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

    def computing(path: str, work: Computing, kind: ModelKind | None = None) -> Route:
        return Route(path, _Asgi(partial(handlers.compute, kind, work)), methods=["POST"])

    def of_stored(path: str, **works: OnStored) -> Route:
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
