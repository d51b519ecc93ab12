"""This middleware gives every HTTP request its id, auth, error response, log line and metrics."""

import logging
import secrets
import time
import traceback
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Protocol
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rorqual.core.errors import RorqualError
from rorqual.core.request import DEFAULT_TENANT
from rorqual.frontend.generation import Generation
from rorqual.server.auth.checks import Auth
from rorqual.server.auth.key import Key
from rorqual.server.errors import Failure, anthropic_error, openai_error
from rorqual.server.formats import CHAT, MESSAGES, RESPONSES
from rorqual.server.limits import Accounts
from rorqual.server.metrics import Metrics
from rorqual.server.status.page import page

log = logging.getLogger(__name__)

# Polled for ever, so logged only when they fail.
_PROBES = ("/health", "/status", "/metrics", "/fleet")
_OPENAI_ONLY = (CHAT, RESPONSES, "/v1/completions")
_BUFFERED_BYTES = 2**16  # Of an answer, which may stay in memory after its request has ended.
_CLIENT_LEFT = Failure(499, "client_disconnected", "the client disconnected")


@dataclass(slots=True)
class RequestContext:
    """This holds what is known of one request. Routes find it in `scope["context"]`."""

    id: str = field(default_factory=lambda: secrets.token_hex(12))
    arrived_at: float = field(default_factory=time.monotonic)
    key: Key | None = None  # As authenticated.
    model: str = ""  # The served name, once it is chosen.
    status: int | None = None  # As sent.
    failure: Failure | None = None  # May come after a status of 200.
    generation: Generation | None = None

    @property
    def tenant(self) -> str:
        return self.key.tenant if self.key else DEFAULT_TENANT

    @property
    def call(self) -> str:
        return self.id

    def fail(self, error: Exception) -> Failure:
        self.failure = _CLIENT_LEFT if isinstance(error, ClientDisconnect) else Failure.of(error)
        if not isinstance(error, RorqualError | ClientDisconnect):
            # Without its message, which may quote the request.
            frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            log.error("%s met a bug: %s\n%s", self.id, type(error).__name__, frames)
        return self.failure


class RequestObserver(Protocol):
    """An observer is told when each authenticated request begins and ends."""

    def begins(self, context: RequestContext) -> None: ...

    def ends(self, context: RequestContext) -> None: ...


@dataclass(frozen=True)
class ContextMiddleware:
    app: ASGIApp
    auth: Auth
    accounts: Accounts
    metrics: Metrics
    observers: Sequence[RequestObserver]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        observers: Sequence[RequestObserver] = ()
        context = scope["context"] = RequestContext()
        slot = AsyncExitStack()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                context.status = message["status"]
                ids = [(name, context.id.encode()) for name in (b"x-request-id", b"request-id")]
                message["headers"] = [*message["headers"], *ids]  # OpenAI's, and Anthropic's.
            elif not message.get("more_body"):
                if len(body := message["body"]) > _BUFFERED_BYTES:
                    # The last byte waits for the rest to be read, and the request lasts as long.
                    await send(_unfinished(body[:-1]))
                    message["body"] = body[-1:]
                await slot.aclose()  # The caller's next request may come at once.
            await send(message)

        try:
            context.key = self.auth.admit(scope["path"], Headers(scope=scope))
            for observer in (observers := self.observers):
                observer.begins(context)
            async with slot:
                if scope["method"] == "POST":
                    await slot.enter_async_context(self.accounts.running(context.key))
                await self.app(scope, receive, send_with_id)
        except Exception as error:
            response = error_response(context.fail(error), scope)
            traceback.clear_frames(error.__traceback__)  # They hold the body, perhaps in a cycle.
            if context.status is None:
                await response(scope, receive, send_with_id)
            elif isinstance(error, RorqualError):
                # The connection is then dropped, so that no client takes this for a success.
                await send(_unfinished(response.body))
        finally:
            self._record(context, scope)
            for observer in observers:
                observer.ends(context)

    def _record(self, context: RequestContext, scope: Scope) -> None:
        status = context.failure.status if context.failure else context.status or 500
        route = scope["route"].path if "route" in scope else "other"
        self.metrics.count_request(context.model, route, status)
        if status == 200 and route in _PROBES:
            return
        # The path is the caller's text, so it is quoted. Error messages may cite a prompt.
        words = [context.id, scope["method"], quote(scope["path"][:200]), str(status)]
        if context.failure:
            words.append(context.failure.code)
        if context.key:
            words.append(f"tenant={context.key.tenant}")
        if context.model and self.metrics.names_models:
            words.append(f"model={quote(context.model, safe='/:@')}")
        if context.generation:
            self.accounts.charge(context.key, context.model, context.generation)
            self.metrics.count_generation(context.model, context.generation, context.arrived_at)
            words += _describe(context.generation, context.arrived_at)
        words.append(f"time={time.monotonic() - context.arrived_at:.3f}s")
        log.log(logging.ERROR if status == 500 else logging.INFO, "%s", " ".join(words))


def error_response(failure: Failure, scope: Scope) -> Response:
    """Write a failure in the shape of the path's API or, on a shared path, the caller's."""
    path, headers = scope["path"], Headers(scope=scope)
    if (path, failure.status) == ("/", 401) and "text/html" in headers.get("accept", ""):
        return page(failure.status, failure.headers)  # A browser cannot send a key until it asks.
    is_anthropic = path.startswith(MESSAGES) or (
        "anthropic-version" in headers and not path.startswith(_OPENAI_ONLY)
    )
    shape = anthropic_error if is_anthropic else openai_error
    return JSONResponse(shape(failure), failure.status, failure.headers)


def _unfinished(body: bytes | memoryview) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": True}


def _describe(generation: Generation, arrived_at: float) -> list[str]:
    usage = generation.usage()
    words = [
        f"prompt={usage.prompt_tokens} cached={usage.cached_tokens} output={usage.output_tokens}"
    ]
    if miss := generation.miss():
        words.append(f"miss={miss.cause} lost={miss.lost_tokens}")
    if waits := generation.ttft_seconds(arrived_at):
        words.append(f"first_token={min(waits):.3f}s")
    return words
