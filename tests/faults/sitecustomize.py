"""Faults for real processes, which load this as they start. See `tests/faulty.py`."""

import os
import sys
import threading
from pathlib import Path


def inject(folder):
    from rorqual.api import server
    from rorqual.backends.cpu import CpuBackend
    from rorqual.prompt.codec import Codec

    def launch(backend, step, usual=CpuBackend.launch):
        if (folder / f"lost-{os.getpid()}").exists():
            raise RuntimeError("an illegal memory access was encountered")
        return usual(backend, step)

    def encode_text(codec, text, *arguments, usual=Codec.encode_text, **options):
        if text == "stuck":
            (folder / "stuck").touch()
            threading.Event().wait()
        return usual(codec, text, *arguments, **options)

    CpuBackend.launch, Codec.encode_text = launch, encode_text
    server._EXIT_SECONDS = float(os.environ.get("TEST_EXIT_SECONDS", server._EXIT_SECONDS))


if any(word.startswith("rorqual") or word.endswith("default_worker.py") for word in sys.orig_argv):
    inject(Path(os.environ["TEST_FAULTS"]))
