"""Faults for real processes, which load this as they start. See `tests/faulty.py`."""

import os
import sys
import threading
from pathlib import Path


def inject(folder):
    from rorqual.backends.cpu import CpuBackend
    from rorqual.frontend.text_processor import TextProcessor
    from rorqual.server.http import server

    def launch(backend, step, usual=CpuBackend.launch):
        if (folder / f"lost-{os.getpid()}").exists():
            raise RuntimeError("an illegal memory access was encountered")
        return usual(backend, step)

    def encode_text(processor, text, *arguments, usual=TextProcessor.encode_text, **options):
        if text == "stuck":
            (folder / "stuck").touch()
            threading.Event().wait()
        return usual(processor, text, *arguments, **options)

    CpuBackend.launch, TextProcessor.encode_text = launch, encode_text
    server._EXIT_SECONDS = float(os.environ.get("TEST_EXIT_SECONDS", server._EXIT_SECONDS))


if any(word.startswith("rorqual") or word.endswith("default_worker.py") for word in sys.orig_argv):
    inject(Path(os.environ["TEST_FAULTS"]))
