"""Turns an exception into a failure, and a failure into OpenAI's or Anthropic's error body."""

from dataclasses import dataclass

from rorqual.core.errors import (
    ContextOverflowError,
    OverloadedError,
    RequestError,
    RorqualError,
    UnsupportedError,
    WrongKindError,
)
from rorqual.server.common.encoding import Json

RETRY_AFTER_SECONDS = 1
_MAX_MESSAGE = 500  # Messages may quote the request, which may be huge.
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


class HttpError(RequestError):
    """The request was refused before its content mattered."""

    def __init__(self, status: int, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message, field)
        self.status = status
        self.code = code


class LoadError(HttpError):
    """The request's model failed to load. The cause may name the server's files."""

    def __init__(self, model: str, cause: str = "the server's log has the cause") -> None:
        super().__init__(500, "model_load_failed", f"the model {model} failed to load: {cause}")


class MissingError(RequestError):
    """The request names a stored thing that its tenant does not have."""

    def __init__(self, field: str, code: str) -> None:
        super().__init__(
            f"{field}: not found; it was not stored, has expired or was deleted", field
        )
        self.code = code


@dataclass(frozen=True, slots=True)
class Failure:
    """A failure is an error as the client is told of it, in any API."""

    status: int
    code: str
    message: str
    field: str | None = None
    retry_after: int = RETRY_AFTER_SECONDS

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        lists_models = isinstance(error, HttpError | WrongKindError) and error.field == "model"
        most = None if lists_models else _MAX_MESSAGE
        message = str(error)[:most].encode(errors="replace").decode()
        match error:
            case HttpError():
                return cls(error.status, error.code, message, error.field)
            case ContextOverflowError():
                return cls(400, "context_length_exceeded", message, error.field)
            case UnsupportedError():
                return cls(400, "unsupported_parameter", message, error.field)
            case MissingError():
                return cls(400, error.code, message, error.field)
            case RequestError():
                return cls(400, "invalid_request", message, error.field)
            case OverloadedError():
                wait = error.retry_after or RETRY_AFTER_SECONDS
                return cls(503, "server_is_overloaded", message, retry_after=wait)
            case RorqualError():
                return cls(500, "engine_error", message)
        return cls(500, "internal_error", "the server failed; its log has the details")

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"www-authenticate": "Bearer"}
        return {"retry-after": str(self.retry_after)} if self.status in (429, 503) else {}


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
