"""What went wrong with a call, in terms that every wire format can put in its own shape."""

from dataclasses import dataclass

from rorqual.core.errors import (
    ContextOverflowError,
    OverloadedError,
    RequestError,
    RorqualError,
    UnsupportedError,
)

RETRY_AFTER_SECONDS = 1
_MAX_MESSAGE = 500  # Messages may quote the request, which may be huge.


class HttpError(RequestError):
    """A request refused before its content mattered."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class MissingError(RequestError):
    """A stored thing that the request names is not there. Another tenant's is not there either."""

    def __init__(self, field: str, code: str) -> None:
        super().__init__(f"{field}: not found; it was not stored, or it has expired", field)
        self.code = code


@dataclass(frozen=True, slots=True)
class Failure:
    status: int
    code: str
    message: str
    field: str | None = None
    retry_after: int = RETRY_AFTER_SECONDS

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        message = str(error)[:_MAX_MESSAGE].encode(errors="replace").decode()
        match error:
            case HttpError():
                return cls(error.status, error.code, message)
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
