"""Back ends on tiny models, and how far apart their replies are."""

import sys

import numpy as np

from rorqual.backends.cpu import CpuBackend
from rorqual.backends.torch import kernels
from rorqual.backends.torch.backend import TorchBackend
from rorqual.backends.torch.kernels.launching import Kernel
from rorqual.core.options import EngineOptions
from rorqual.models import Checkpoint, load_model
from rorqual.models.dspark import load_drafter
from tests.models.v41.comparing import errors, logits_of


def parts_of(folder, draft="off", **options):
    model = load_model(Checkpoint.open(str(folder)))
    drafter = model.drafter if draft is None else load_drafter(str(draft))
    defaults = {"weights": "stored", "memory": 1 << 24, "threads": 1}
    return model, EngineOptions(**defaults | options), drafter


def on_torch(folder, device=None, **options):
    return TorchBackend(*parts_of(folder, backend="torch", device="cpu", **options), device=device)


def on_cpu(folder, **options):
    return CpuBackend(*parts_of(folder, **options))


class Unprobed:
    """Spares the interpreter the steps with which a loop times its back end."""

    def __init__(self, backend):
        self.backend, self.probe = backend, None

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def launch(self, step):
        if [chunk.tokens for chunk in step.chunks] != [[0]] or step.chunks[0].start:
            return self.backend.launch(step)
        self.probe = self.probe or self.backend.launch(step)
        return self.probe


def distances(ours, theirs):
    """Of each token's logits."""
    return np.array(errors(logits_of(ours), logits_of(theirs)))


def all_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith(kernels.__name__)]
    return {each for module in modules for each in vars(module).values() if type(each) is Kernel}
