"""Serves the status page as one response, which holds no figure and may load nothing else."""

from base64 import b64encode
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from importlib.resources import files

from starlette.responses import HTMLResponse


def page(status: int = 200, headers: Mapping[str, str] | None = None) -> HTMLResponse:
    html, policy = _assembled()
    return HTMLResponse(html, status, {"content-security-policy": policy, **(headers or {})})


@cache
def _assembled() -> tuple[str, str]:
    html, style, *scripts = (
        files("rorqual.server.status").joinpath(name).read_text("utf-8")
        for name in ("page.html", "page.css", "elements.js", "chat.js", "figures.js")
    )
    script = "\n".join(scripts)
    html = html.replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
    # With trusted types, the browser refuses to parse any string of the script's as markup.
    return html, (
        f"default-src 'none'; style-src {_source(style)}; script-src {_source(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )


def _source(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
