"""The back end of a text encoder: each chunk of a step is a whole input, and gives one vector."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NoReturn, Protocol, runtime_checkable

from blake3 import blake3

from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.ops import Model, Network
from rorqual.backends.step import (
    Anchor,
    EncoderLoader,
    EncoderRunner,
    Floats,
    Limits,
    Part,
    PartInfo,
    Step,
    StepOutput,
)
from rorqual.core.events import Token
from rorqual.core.options import WeightFormat

_STEP_INPUTS = 128


def encoder_formats(wanted: WeightFormat | None) -> tuple[WeightFormat, ...]:
    """Give an encoder's format, and then any other that its shortest inputs take."""
    # In 4 bits an encoder is hardly quicker, since it is not bound by memory, and is far worse.
    return ("q8", "stored") if wanted is None else ("q8" if wanted == "q4" else wanted,)


class LoadedTextEncoder(Protocol):
    numerics: str  # It names all that can change a vector's bits.

    def encode(self, inputs: Sequence[Sequence[int]]) -> Floats:
        """Give a row for each input, which depends on no other."""


@runtime_checkable
class TextEncoder(Model, Protocol):
    """A model whose tokens all see each other, so that no part of an input can be reused."""

    def load(
        self, loader: EncoderLoader, rows: int, formats: Sequence[WeightFormat]
    ) -> LoadedTextEncoder: ...


class EncoderDevice(EncoderLoader, Protocol):
    """The threads or the device of a back end that has no KV cache."""

    step_tokens: int
    summary: str

    def close(self) -> None: ...


class EncoderBackend:
    """Runs a text encoder for the engine. An input's vector takes the place of its logits.

    Its pages hold nothing. Each stands for one input, which never fills it, so none is ever moved.
    """

    def __init__(
        self, model: TextEncoder, device: EncoderDevice, weights: WeightFormat | None
    ) -> None:
        tokens = max(device.step_tokens, model.max_context + _STEP_INPUTS)
        rows = tokens + _STEP_INPUTS * (PAGE_TOKENS - 1)
        self._encoder = model.load(device, rows, formats := encoder_formats(weights))
        self._device, self._thread = device, ThreadPoolExecutor(1, "rorqual-encoder")
        self.numerics_id = blake3(self._encoder.numerics.encode()).hexdigest(16)
        self.summary = f"{' and '.join(formats)} weights, {device.summary}"
        self.block_bytes: Mapping[Part, int] = {"kv": 1}
        self.parts: Mapping[Part, PartInfo] = {"kv": PartInfo(self.numerics_id, 1)}
        self.limits = Limits(
            pages=2 * _STEP_INPUTS + 2,
            page_tokens=model.max_context + 2,
            step_tokens=tokens,
            step_logits=_STEP_INPUTS,
            bidirectional=True,
        )

    def launch(self, step: Step) -> "_Launched":
        return _Launched(self._thread.submit(self._run, step))

    def load_encoder(
        self,
        network: Network,
        rows: int,
        *,
        causal: bool = False,
        weights: WeightFormat | None = None,
    ) -> EncoderRunner:
        return self._device.load_encoder(network, rows, causal=causal, weights=weights)

    def draft(self, anchors: Sequence[Anchor]) -> NoReturn:
        raise AssertionError("an encoder has no drafter")

    def export_pages(self, pages: list[int], part: Part = "kv") -> NoReturn:
        raise AssertionError("an encoder has no full pages")

    def import_pages(
        self, pages: list[int], sections: Sequence[memoryview], part: Part = "kv"
    ) -> NoReturn:
        raise AssertionError("an encoder has no full pages")

    def lack_drafts(self, pages: list[int]) -> None:
        pass

    def prepare_pages(self, first: int, end: int) -> None:
        pass

    def close(self) -> None:
        self._thread.shutdown()
        vars(self).pop("_encoder", None)
        self._device.close()

    def _run(self, step: Step) -> StepOutput:
        began = time.perf_counter()
        assert len(step.logits_requests) == len(step.chunks), "each chunk must be a whole input"
        vectors = self._encoder.encode([chunk.tokens for chunk in step.chunks])
        tokens = [Token(0, logits=each.tobytes()) for each in vectors]
        return StepOutput(tokens, time.perf_counter() - began)


@dataclass(frozen=True, slots=True)
class _Launched:
    output: Future[StepOutput]

    def allow(self, masks: list[bytes]) -> None:
        pass

    def wait(self) -> StepOutput:
        return self.output.result()
