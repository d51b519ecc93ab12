"""The PyTorch back end's device, for a model that is only an encoder."""

import torch

from rorqual.backends.ops import Network
from rorqual.backends.torch import memory
from rorqual.backends.torch.backend import KERNEL_VERSION
from rorqual.backends.torch.device import open_device
from rorqual.backends.torch.encoder import TorchEncoderRunner
from rorqual.core.options import EngineOptions, WeightFormat
from rorqual.util import host

_HOST_TOKENS, _DEVICE_TOKENS = 1024, 8192  # Of a step.


class TorchEncoderDevice:
    def __init__(self, options: EngineOptions) -> None:
        self._device = device = open_device(options.device, 0)
        if device.is_host:
            torch.set_num_threads(options.threads or host.usable_cores())
        self.step_tokens = _HOST_TOKENS if device.is_host else _DEVICE_TOKENS
        self.summary = device.summary

    def load_encoder(
        self,
        network: Network,
        rows: int,
        *,
        causal: bool = False,
        weights: WeightFormat | None = None,
    ) -> TorchEncoderRunner:
        numerics = f"torch {KERNEL_VERSION} {self._device.identity}"
        with memory.starting(self._device):
            return TorchEncoderRunner(network, self._device, rows, causal, numerics)

    def close(self) -> None:
        self._device.release()
