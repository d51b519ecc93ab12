import enum
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from rorqual.backends import step

BLOCK: int
PANEL: int
PAGE_TOKENS: int

class Format(enum.Enum):
    """The formats that Python names. csrc/kernels/panels.h lists them all."""

    F32 = 0
    F16 = 1
    BF16 = 2
    Q8 = 5
    Q6 = 6
    Q8_BOUNDED = 36
    Q4_BOUNDED = 37

class KvFormat(enum.Enum):
    F16 = 0
    K16V8 = 1
    Q8 = 2

class Function(enum.Enum):
    IDENTITY = 0
    SIGMOID = 1
    SILU = 2
    GELU = 3

class RecurrentBytes:
    @property
    def state(self) -> int: ...
    @property
    def log(self) -> int: ...

def convolution_bytes(channels: int, taps: int, /) -> RecurrentBytes: ...
def recurrence_bytes(heads: int, key_dim: int, value_dim: int, /) -> RecurrentBytes: ...
def available_isas() -> list[str]: ...
def panel_bytes(format: Format, inputs: int, /) -> int: ...
def is_integer(format: Format, /) -> bool: ...
def format_of(type: str, /) -> Format: ...
def lacks_codebook(format: Format, /) -> bool: ...
def set_codebook(format: Format, numbers: NDArray[np.uint8], /) -> None: ...
def pack_blocks(
    type: str, rows: NDArray[np.uint8], inputs: int, out: NDArray[np.uint8]
) -> None: ...
def latent_bytes(width: int, format: KvFormat, /) -> int: ...
def slice_bytes(kv_heads: int, head_dim: int, format: KvFormat, /) -> int: ...
def last_rows_bytes(width: int, /) -> int: ...
def entries_bytes(ratio: int, dim: int, index_dim: int, /) -> int: ...
def block_index_bytes(size: int, dim: int, /) -> int: ...
def window_bytes(dim: int, /) -> int: ...
def pending_bytes(dim: int, /) -> int: ...
def quantize_panels(
    isa: str,
    format: Format,
    panels: NDArray[np.uint8],
    inputs: int,
    wanted: Format,
    out: NDArray[np.uint8],
) -> None: ...
def scan(isa: str, data: NDArray[np.uint8], streams: int, ahead: int, /) -> None: ...
def spin(isa: str, integers: bool, rounds: int, /) -> int: ...

class Rows:
    def __init__(self, capacity: int, width: int, floats: bool, blocks: bool, /) -> None: ...

class Matrix:
    def __init__(
        self,
        data: NDArray[np.uint8],
        formats: Sequence[Format],
        experts: int,
        outputs: int,
        inputs: int,
        gated: bool,
        bias: Sequence[float],
        /,
    ) -> None: ...

class Activation:
    def __init__(
        self, slope: float, cubic: float, limit: float, shift: float, squared_relu: bool, /
    ) -> None: ...

class RmsNorm:
    def __init__(self, gain: Sequence[float], epsilon: float, /) -> None: ...

class Routing:
    def __init__(
        self,
        scores: Scores,
        normalised: bool,
        bias: Sequence[float] | None,
        groups: int,
        top_groups: int,
        image_bias: Sequence[float] | None,
        scales: Sequence[float] | None,
    ) -> None: ...

class Scores(enum.Enum):
    SOFTMAX = 0
    SIGMOID = 1
    ROOT_OF_SOFTPLUS = 2

class Entries:
    def __init__(self, slice: Slice, ratio: int, dim: int, index_dim: int, /) -> None: ...

class BlockIndex:
    def __init__(self, slice: Slice, size: int, dim: int, /) -> None: ...

class Ngrams:
    def __init__(
        self,
        classes: Sequence[float],
        pad: int,
        multipliers: Sequence[int],
        moduli: Sequence[int],
        dim: int,
        type: str,
        shards: Sequence[NDArray[np.uint8]],
        scales: NDArray[np.uint8] | None,
        separator: int,
    ) -> None: ...

class Slice:
    def __init__(self, window: int, offset: int, /) -> None: ...
    @property
    def offset(self) -> int: ...

class Pages:
    def __init__(self, count: int, bytes: int, /) -> None: ...
    def prepare(self, first: int, end: int, /) -> None: ...
    @property
    def bytes(self) -> NDArray[np.uint8]: ...

class Program:
    """It has a method for each function of csrc/ops/ops.h, which lowered nodes call by name."""

    reads_only: bool
    late_only: bool
    def __init__(self, rows: int, reads: int, vocab_size: int, /) -> None: ...
    def head(self, out: Rows, x: Rows, w: Matrix, scale: float, drafts: bool, /) -> None: ...

_Result = tuple[int, float | None, tuple[tuple[int, float], ...], bytes | None]

class Tally: ...

class Step:
    def allow(self, masks: list[bytes], /) -> None: ...
    def wait(self) -> tuple[list[_Result], float]: ...
    def emitted(self) -> list[bytearray]: ...
    def profile(self) -> list[float]: ...

class Machine:
    interleaves: bool
    def __init__(self, isa: str, threads: int, /) -> None: ...

class Runner:
    def __init__(
        self,
        program: Program,
        machine: Machine,
        pages: Pages,
        window_pages: Pages,
        recurrent: Pages | None = ...,
        /,
    ) -> None: ...
    def launch(
        self, step: step.Step, tallies: dict[int, tuple[Tally, Sequence[int]]] = ...
    ) -> Step: ...
    def run_in_slices(self, step: step.Step, seconds: float, /) -> list[bytearray]: ...
    def begin_sweep(self, step: step.Step, /) -> None: ...
    def sweep(self, end: int, /) -> None: ...
    def serve_others(self) -> Step: ...
    def finish(self) -> None: ...

_Boxes = Sequence[Sequence[NDArray[np.uint8]]]

class Exchange:
    def __init__(
        self,
        index: int,
        outboxes: _Boxes,
        inboxes: _Boxes,
        carry: Callable[[int, list[int], list[int]], None] | None,
        sockets: Sequence[int],
        patience: float,
    ) -> None: ...
    @property
    def waited(self) -> float: ...

class Share:
    def __init__(self, exchange: Exchange, layer: int, experts: int, /) -> None: ...
    @property
    def chosen(self) -> list[int]: ...
    @property
    def served(self) -> int: ...
    def prepare(
        self, gate_up: Matrix, down: Matrix, holders: Sequence[Sequence[int]], /
    ) -> None: ...
    def adopt(self) -> None: ...

def box_bytes(tokens: int, top_k: int, width: int, floats: bool, blocks: bool, /) -> list[int]: ...
