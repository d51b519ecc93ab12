"""Writes log-probabilities as OpenAI's APIs have them."""

from typing import Annotated

import msgspec
from msgspec import Meta

from rorqual.core.events import Token
from rorqual.core.request import MAX_TOP_LOGPROBS
from rorqual.frontend.pieces import Pieces
from rorqual.server.common.encoding import Json, encode
from rorqual.util.cancellation import checkpoint

# Each takes some 130 bytes until it is sent. A token's own counts, and so does each alternative.
MAX_LOGPROBS = 2**21

Alternatives = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]


def token_entry(token: Token, pieces: Pieces) -> msgspec.Raw:
    """Write a token with its alternatives, for Chat Completions or Responses."""

    def entry(token_id: int, logprob: float | None) -> Json:
        piece = pieces[token_id]
        return {"token": token_name(piece), "logprob": finite(logprob), "bytes": list(piece)}

    top = [entry(*alternative) for alternative in token.top]
    return written(entry(token.id, token.logprob) | {"top_logprobs": top})


def written(value: object) -> msgspec.Raw:
    """Encode one token's entry now. As objects, millions would take gigabytes, and the GIL."""
    checkpoint()
    return msgspec.Raw(encode(value))


def finite(logprob: float | None) -> float:
    """Write a token that cannot occur as -9999, as OpenAI does, since JSON has no infinity."""
    return logprob if logprob is not None and logprob > -9999.0 else -9999.0


def token_name(piece: bytes) -> str:
    """Name a token. Part of a character is written as at OpenAI, so that it stays distinct."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
