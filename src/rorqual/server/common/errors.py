"""A failure in each API's own shape."""

from rorqual.server.common.encoding import Json
from rorqual.server.errors import Failure

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def openai_error(failure: Failure) -> Json:
    kind = "invalid_request_error" if failure.status < 500 else "server_error"
    return {
        "error": {
            "message": failure.message,
            "type": "rate_limit_error" if failure.status == 429 else kind,
            "param": failure.field,
            "code": failure.code,
        }
    }


def anthropic_error(failure: Failure) -> Json:
    kind = _ANTHROPIC_TYPES.get(failure.status, "invalid_request_error")
    message = failure.message
    if failure.field and failure.field not in message:  # This shape has no other place for it.
        message = f"{failure.field[:200]}: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}
