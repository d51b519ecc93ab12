"""Opens the back end that the options name."""

from importlib.util import find_spec

from rorqual.backends.cpu import CpuBackend, CpuDevice
from rorqual.backends.cpu.startup import choose_weights
from rorqual.backends.encoder_backend import EncoderBackend, TextEncoder
from rorqual.backends.expert_parallel.member import Member
from rorqual.backends.expert_parallel.rank import Rank
from rorqual.backends.ops import Drafter, Model
from rorqual.backends.pipeline.backend import PipelineBackend
from rorqual.backends.pipeline.relay import Relay
from rorqual.backends.pipeline.stage import Stage
from rorqual.backends.step import Backend
from rorqual.backends.tracer import trace
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions


def require_torch() -> None:
    if not find_spec("torch"):
        raise StartupError(
            "backend is torch, but PyTorch is missing: install Rorqual's extra `torch`, "
            "as with `make install` or `pip install '.[torch]'`"
        )


def check_weights(options: EngineOptions, model: Model) -> None:
    """Refuse a format that the model's weights cannot take. It reads none of them."""
    if options.backend == "cpu" and options.weights:
        choose_weights(trace(model.forward)[0], options.weights)


def open_backend(
    model: Model,
    options: EngineOptions,
    drafter: Drafter | None = None,
    member: Member | Stage | None = None,
) -> Backend:
    if isinstance(member, Stage):
        return PipelineBackend(member, _open_layers(model, options, drafter, stage=member))
    if isinstance(model, TextEncoder):
        return _open_encoder(model, options)
    return _open_layers(model, options, drafter, member)


def open_later_stage(
    rank: Rank, model: Model, options: EngineOptions, drafter: Drafter | None
) -> Relay:
    """Open a stage that works for the first one's engine, and wait until all have opened."""
    stage = Stage(rank)
    try:
        return Relay(stage, _open_layers(model, options, drafter, stage=stage))
    except BaseException:
        stage.close()
        raise


def _open_layers(
    model: Model,
    options: EngineOptions,
    drafter: Drafter | None,
    member: Member | None = None,
    stage: Stage | None = None,
) -> Backend:
    if options.backend == "cpu":
        return CpuBackend(model, options, drafter, member, stage)
    require_torch()
    from rorqual.backends.torch.backend import TorchBackend

    return TorchBackend(model, options, drafter, member, stage=stage)


def _open_encoder(model: TextEncoder, options: EngineOptions) -> Backend:
    if options.backend == "cpu":
        return EncoderBackend(model, CpuDevice(options), options.weights)
    require_torch()
    from rorqual.backends.torch.backend import TorchDevice

    return EncoderBackend(model, TorchDevice(options), "stored")
