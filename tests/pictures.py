"""Image files for tests, a loopback server for them, and models that read them."""

import base64
import functools
import io
import math
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image

from rorqual.frontend.text_processor import TextProcessor
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.models.smolvlm import SmolVlm

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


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


@functools.cache
def real_processor():
    import transformers  # Seconds to import, which tests without a model should not pay.

    return transformers.AutoProcessor.from_pretrained(SMOLVLM)


def write_tiny_vlm(folder):
    """Random weights and SmolVLM's tokenizer. An image is up to 3 by 3 tiles of 16 rows."""
    import torch
    import transformers

    real = real_processor()
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    text = {"model_type": "llama", "vocab_size": 49280, "num_key_value_heads": 1, "pad_token_id": 2}
    config = transformers.Idefics3Config(
        text_config=shape | text | {"num_attention_heads": 2, "max_position_embeddings": 1024},
        vision_config=shape | {"num_attention_heads": 2, "image_size": 32, "patch_size": 4},
        image_token_id=real.image_token_id,
        pad_token_id=2,
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        is_vector, inputs = weight.ndim == 1, math.prod(weight.shape[1:])
        weight.data = 0.3 * noise + ("norm" in name) if is_vector else 1.5 * noise / inputs**0.5
    model.save_pretrained(folder)
    sizing = type(real.image_processor)(
        size={"longest_edge": 90},
        max_image_size={"longest_edge": 32},
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.3, 0.2, 0.25],
    )
    type(real)(sizing, real.tokenizer, 16, real.chat_template).save_pretrained(folder)
    return folder


@functools.cache
def vision_processor(template=None):
    """SmolVLM's, perhaps with another template."""
    checkpoint = Checkpoint.open(SMOLVLM)
    settings = checkpoint.config, checkpoint.generation_config
    layout = SmolVlm.image_layout(checkpoint)
    if template:
        return TextProcessor.build(vision_processor().tokenizer, template, *settings, layout)
    return TextProcessor.load(checkpoint.folder, *settings, None, layout)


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
