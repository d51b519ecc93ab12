"""Errors whose messages are written for users. Any other exception is a bug."""

from collections.abc import Sequence

_KINDS = {
    "generate": "a model that generates text",
    "embed": "an embedding model",
    "rerank": "a reranker",
}


class RorqualError(Exception):
    """The message is one line that names the cause."""


class StartupError(RorqualError):
    """The model cannot be served as asked: a bad option, checkpoint or machine."""


class RequestError(RorqualError):
    """The request is at fault, and sending it again will not help."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextOverflowError(RequestError):
    """The prompt leaves no room in the context."""

    def __init__(self, tokens: int, limit: int, field: str | None = None, advice: str = "") -> None:
        what = field or "prompt"
        super().__init__(f"{what} is too long: {tokens} tokens > {limit} maximum{advice}", field)
        self.tokens = tokens
        self.limit = limit


class UnsupportedError(RequestError):
    """A known feature that we cannot honour. To ignore it would give a wrong reply."""

    def __init__(self, field: str, feature: str) -> None:
        super().__init__(f"{field}: this server does not support {feature}", field)


class WrongKindError(RequestError):
    """The model cannot do what was asked of it, as when an embedding model is to chat."""

    def __init__(self, name: str, kind: str, wanted: str, suitable: Sequence[str] = ()) -> None:
        """The kinds are `ModelKind`s. `suitable` names the models that would do."""
        others = f"use {', '.join(suitable)}" if suitable else "none is being served"
        message = f"{name} is {_KINDS[kind]}, but this needs {_KINDS[wanted]}: {others}"
        super().__init__(message, "model")


class ErasedError(RequestError):
    """The request's tenant was purged while it ran."""

    def __init__(self) -> None:
        super().__init__("the request was ended, because its tenant's data was purged")


class OverloadedError(RorqualError):
    """The service cannot take the request now; it may later."""

    def __init__(self, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # Seconds, where the service can tell.


class EngineError(RorqualError):
    """The engine failed while it served the request."""
