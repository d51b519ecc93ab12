"""Names our route for a path of Ollama's, llama.cpp's, vLLM's, SGLang's or TGI's."""

from collections.abc import Collection

from rorqual.server.formats import CHAT

_THEIRS = {
    f"POST {CHAT}": "/api/chat",
    "POST /v1/completions": "/api/generate /completion /generate /generate_stream",
    "POST /v1/completions with a suffix": "/v1/fim/completions",
    "POST /v1/embeddings": "/api/embed /api/embeddings /embedding /embed /v2/embed /encode",
    "POST /v1/rerank": "/reranking /v2/rerank /score",
    "POST /tokenize": "/apply-template",
    "GET /v1/models": "/api/tags /api/show /api/ps /props /info /get_model_info",
    "GET /health": "/api/version /version /ping /healthz",
    "GET /status": "/slots /load /get_server_info",
    "the command `rorqual models`": "/api/pull /api/delete",
}
_OURS = {path: ours for ours, paths in _THEIRS.items() for path in paths.split()}


def our_route(path: str, served: Collection[str]) -> str | None:
    """Say what serves the purpose of a path that is not among those `served`."""
    # A base URL often has one /v1 too few or too many.
    near = (each for each in (f"/v1{path}", path.removeprefix("/v1")) if each in served)
    return _OURS.get(path) or _OURS.get(path.removeprefix("/v1")) or next(near, None)
