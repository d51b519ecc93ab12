"""Image files for tests, and a loopback server for them."""

import base64
import io
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


def drawn(width=96, height=64, seed=0):
    """Smooth colours that no turn or flip leaves as they were."""
    corners = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BICUBIC)


def saved(pixels, kind="PNG", **options):
    pixels.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def as_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def image_part(source, **extras):
    """As Chat Completions has it, of pixels, a file's bytes or a URL."""
    source = saved(source) if isinstance(source, Image.Image) else source
    url = as_url(source) if isinstance(source, bytes) else source
    return {"type": "image_url", "image_url": {"url": url, **extras}}


def parts(*pieces):
    """Text, pixels and finished parts as a message's content."""
    return [
        {"type": "text", "text": piece}
        if isinstance(piece, str)
        else piece
        if isinstance(piece, dict)
        else image_part(piece)
        for piece in pieces
    ]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, dict(self.headers)))
        with suppress(OSError):
            match self.server.pages.get(self.path):
                case bytes(file):
                    self.head(200, {"Content-Length": len(file)})
                    self.wfile.write(file)
                case str(location):
                    self.head(302, {"Location": location})
                case None:
                    self.send_error(404, "a secret")
                case answer:
                    answer(self)

    def head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextmanager
def picture_host(tls=None):
    """Its `pages` map a path to a file, to a URL to redirect to, or to a function that answers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.pages, server.seen = {}, []
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http{'s' * bool(tls)}://{server.host}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
