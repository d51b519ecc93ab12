"""Back ends on the GPU, for tiny models."""

from contextlib import closing

from rorqual.backends.torch.backend import TorchBackend
from tests.backends.torch.opening import parts_of


def on_gpu(folder, **options):
    return closing(TorchBackend(*parts_of(folder, backend="torch", **options)))
