"""Runs an encoder, such as a vision tower, beside the engine's steps, on its own CUDA stream."""

import threading
from collections.abc import Sequence

from blake3 import blake3
from torch import Tensor

from rorqual.backends.integrity import check_downloads
from rorqual.backends.layout import PAGE_TOKENS, encoder_chunks
from rorqual.backends.ops import Network
from rorqual.backends.step import Floats
from rorqual.backends.torch.batch import Batch
from rorqual.backends.torch.buffers import download
from rorqual.backends.torch.cache import Cache
from rorqual.backends.torch.device import Device
from rorqual.backends.torch.executor import Program, Progress
from rorqual.backends.torch.runner import Runner
from rorqual.backends.torch.weights import Weights
from rorqual.backends.tracer import prune, source_files, trace


class TorchEncoderRunner:
    def __init__(
        self, network: Network, device: Device, rows: int, causal: bool, numerics: str
    ) -> None:
        graph, outputs = trace(network.forward)
        program, weights = Program(prune(graph, outputs), outputs), Weights(device)
        weights.load(program.graph)
        digest = weights.digest((program.graph, outputs))
        self.numerics_id = blake3(f"{numerics} {causal} {digest}".encode()).hexdigest(16)
        check_downloads(source_files(program.graph), self.numerics_id)
        cache = Cache.for_one_pass(program.states, -(-rows // PAGE_TOKENS), device)
        self._runner = Runner(program, device, weights, cache)
        self._device, self._stream, self._causal = device, device.new_stream(), causal
        self._lock = threading.Lock()
        device.record_event().synchronize()  # Its stream would not wait for the weights.

    def run(
        self, tokens: Sequence[int], embeddings: Floats | None = None, lengths: Sequence[int] = ()
    ) -> list[Floats]:
        chunks = encoder_chunks(tokens, embeddings, lengths, self._causal)
        results: list[Tensor] = []

        def work() -> None:
            outputs = self._runner.whole(Batch(chunks, range(len(tokens))), {}, Progress())
            results.extend(download(self._device, each.float()) for each in outputs)

        with self._lock:
            self._stream(work).synchronize()
        return [each.numpy().copy() for each in results]  # Pinned memory is scarce.
