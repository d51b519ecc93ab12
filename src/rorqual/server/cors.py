"""This middleware lets pages of the allowed origins call the APIs, and read what they answer."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from rorqual.server.auth.origins import Origins

# These tell of the machine and of other callers, which an app has no need to know.
_OPERATORS_ROUTES = ("/", "/status", "/metrics", "/fleet")


class CorsMiddleware:
    """It stands before the check of keys: a preflight has no key, and a page must read a 401.

    Any other origin passes it untouched, so that its preflight is refused and logged further in.
    """

    def __init__(self, app: ASGIApp, origins: Origins) -> None:
        self._app, self._origins = app, origins
        self._with_cors = CORSMiddleware(
            app,
            allow_origin_regex=".*",  # It sees only those that are allowed.
            allow_methods=("GET", "HEAD", "POST", "DELETE"),
            allow_headers=("*",),  # SDKs add many of their own.
            allow_private_network=True,
            expose_headers=("*",),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin", "")
        is_allowed = origin in self._origins and scope["path"] not in _OPERATORS_ROUTES
        await (self._with_cors if is_allowed else self._app)(scope, receive, send)
