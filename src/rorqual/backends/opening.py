"""Opens the back end that the options name."""

from importlib.util import find_spec

from rorqual.backends.cpu import CpuBackend
from rorqual.backends.expert_parallel.member import Member
from rorqual.backends.ops import Drafter, Model
from rorqual.backends.step import Backend
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions


def require_torch() -> None:
    if not find_spec("torch"):
        raise StartupError(
            "backend is torch, but PyTorch is missing: install Rorqual's extra `torch`, "
            "as with `make install` or `pip install '.[torch]'`"
        )


def open_backend(
    model: Model,
    options: EngineOptions,
    drafter: Drafter | None = None,
    member: Member | None = None,
) -> Backend:
    if options.backend == "cpu":
        return CpuBackend(model, options, drafter, member)
    require_torch()
    from rorqual.backends.torch.backend import TorchBackend

    return TorchBackend(model, options, drafter, member)
