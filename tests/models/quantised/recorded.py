"""The matrices that `record.py` wrote."""

import hashlib
import json
from pathlib import Path

import numpy as np
import safetensors

FILE = Path(__file__).with_name("recorded.safetensors")


def recorded_cases():
    """For each module: its quantization_config, and the shape, type and digest of its weights."""
    with safetensors.safe_open(FILE, "np") as file:
        return json.loads(file.metadata()["cases"])


def digest_of(floats):
    """Zeros of either sign count as one."""
    return hashlib.sha256((floats.astype(np.float32) + 0).tobytes()).hexdigest()[:16]
