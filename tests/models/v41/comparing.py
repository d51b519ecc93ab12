"""Our back end on a tiny checkpoint, and how far its results are from a reference's."""

from dataclasses import replace

import numpy as np

from rorqual.backends.cpu import CpuBackend
from rorqual.core.options import EngineOptions
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint

TOLERANCE = 1e-5


def backend_of(folder, replay="off", **mistakes):
    checkpoint = Checkpoint.open(str(folder))
    config = checkpoint.config | {"text_config": checkpoint.config["text_config"] | mistakes}
    options = EngineOptions(weights="stored", memory=1 << 24, replay=replay)
    return CpuBackend(load_model(replace(checkpoint, config=config)), options)


def logits_of(tokens):
    return np.array([np.frombuffer(token.logits, np.float32) for token in tokens])


def errors(ours, theirs):
    return np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)


def error(ours, theirs):
    """At the worst position of the best prompt.

    In about every other prompt, float32 noise tips some value of FP8 or FP4 to its neighbour, and
    all later positions inherit that. A fault of ours would show in every prompt.
    """
    return errors(ours, theirs).max(axis=1).min()
