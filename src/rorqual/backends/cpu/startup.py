"""What the CPU back end decides at its start: instruction set, formats, memory and reading."""

import logging
import platform
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rorqual.backends.blocks import BLOCK_TYPES
from rorqual.backends.cpu import _native
from rorqual.backends.cpu.lowering import Lowering
from rorqual.backends.encoder_backend import TextEncoder
from rorqual.backends.expert_parallel.placement import shapes_of
from rorqual.backends.integrity import remembered
from rorqual.backends.ops import Experts, Matrix, Model, Tensor
from rorqual.backends.pipeline.cuts import check_stages, segments_of
from rorqual.backends.step import (
    Chunk,
    Launched,
    LogitsRequest,
    Step,
)
from rorqual.backends.tracer import (
    Graph,
    Value,
    find,
    trace,
)
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions, WeightFormat
from rorqual.core.request import Sampling
from rorqual.util import host
from rorqual.util.units import format_size

log = logging.getLogger(__name__)

WORKING_MEMORY = 256 << 20  # Python, activations and logits.
_TRIAL_SECONDS = 0.2


@contextmanager
def refusing_bad_shapes() -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except (ValueError, RuntimeError, MemoryError) as error:
        raise StartupError(f"the CPU back end cannot run this model: {error}") from error


def choose_isa(wanted: str | None) -> str:
    available = _native.available_isas()
    if wanted and wanted not in available:
        raise StartupError(f"this CPU cannot run isa {wanted}; it has {', '.join(available)}")
    if available == ["portable"]:
        log.warning(
            "this CPU has neither AVX2 nor Arm's dot products: the portable kernels are slow"
        )
    return wanted or available[0]


def choose_reading(
    machine: _native.Machine, launch: Callable[[Step], Launched], setting: object = None
) -> None:
    """Keep the quicker way of reading the weights. For a `setting`, this host tries them once."""
    trial = partial(_time_readings, machine, launch)
    question = ("reading", platform.node(), setting)
    machine.interleaves = (remembered(question, trial) if setting else trial()) == b"interleaved"


def _time_readings(machine: _native.Machine, launch: Callable[[Step], Launched]) -> bytes:
    """Time one token with each way, and name the quicker."""
    step = Step([Chunk([0], 0, [0], [0])], [LogitsRequest(0, Sampling(temperature=0))])
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for trial in range(12):
        machine.interleaves = trial % 2 == 1
        seconds[machine.interleaves].append(launch(step).wait().seconds)
        if trial >= 2 and sum(map(sum, seconds.values())) > _TRIAL_SECONDS:
            break
    return b"interleaved" if min(seconds[True]) < min(seconds[False]) else b"in order"


def lower(graph: Graph, vocab_size: int, options: EngineOptions) -> Lowering:
    """Lower a model's graph with the formats that the options name. It loads no weights."""
    weights = choose_weights(graph, options.weights)
    kv = options.kv_format(_multiplies_integers(graph, weights))
    lowering = Lowering(weights, _native.KvFormat[kv.upper()], vocab_size)
    lowering.lower(graph)
    return lowering


def check_world_size(model: Model, ranks: int) -> None:
    """Refuse a group that the model cannot take, on any back end. It loads no weights."""
    graph, _ = trace(model.forward)
    shapes_of([(each.down.experts, each.routing.groups) for each in find(Experts, graph)], ranks)


def check_stage_count(model: Model, options: EngineOptions) -> None:
    """Refuse a pipeline that the model cannot take, on any back end. It loads no weights."""
    if isinstance(model, TextEncoder):
        raise StartupError("pipeline-parallel is for decoders; this model is an encoder")
    graph, outputs = trace(model.forward)
    segments = segments_of(graph, outputs, [], replay=options.replay != "off")
    check_stages(segments, options.pipeline_parallel)


def widths_of(graph: Graph, vocab_size: int) -> dict[Value, int]:
    """Give the width of each of a graph's values, for any back end. It loads no weights."""
    return lower(graph, vocab_size, EngineOptions(weights="stored")).widths


def choose_weights(graph: Graph, wanted: WeightFormat | None) -> WeightFormat:
    """Choose the weights' format. It needs only the tensors' types."""
    tensors = [part for matrix in find(Matrix, graph) for part in matrix.parts]
    wanted = wanted or ("stored" if any(each.final for each in tensors) else "q8")
    quantised = [name for name in _types_of(tensors) if name in BLOCK_TYPES]
    if quantised and wanted != "stored":
        raise StartupError(
            f"weights is {wanted}, but this checkpoint is already quantised ({quantised[0]}); "
            "leave the option out, or use an unquantised checkpoint"
        )
    return wanted


def _multiplies_integers(graph: Graph, weights: WeightFormat) -> bool:
    types = {part.dtype for matrix in find(Matrix, graph) for part in matrix.parts}
    formats = map(_native.format_of, types.intersection(BLOCK_TYPES))
    return weights != "stored" or any(map(_native.is_integer, formats))


def name_weights(lowering: Lowering) -> str:
    """Name the weights' format for the summary."""
    if lowering.weights != "stored":
        return lowering.weights
    tensors = [part for each in lowering.packings for part in each.matrix.parts]
    return f"stored {'/'.join(_types_of(tensors))}"


def _types_of(tensors: list[Tensor]) -> list[str]:
    """List the types, from the most common."""
    return [name for name, _ in Counter(each.dtype for each in tensors).most_common()]


def share_memory(weight_bytes: int, wanted: int | None) -> tuple[int, bool]:
    """Give the bytes of the KV cache, and whether the weights fit beside it."""
    available = host.available_memory()
    room = available - WORKING_MEMORY
    usual, fit = usual_kv_bytes(weight_bytes, room)
    spare = room - weight_bytes if fit else room
    if spare < (wanted or 0):
        raise StartupError(
            f"too little memory: {format_size(available)} is available, but the weights take "
            f"{format_size(weight_bytes)}, the server {format_size(WORKING_MEMORY)}"
            + (f" and the KV cache {format_size(wanted)}" if wanted else "")
        )
    if not fit:
        log.warning(
            "the weights take %s, but %s of memory is available: steps will wait for the disk",
            *map(format_size, (weight_bytes, available)),
        )
    return wanted or usual, fit


def usual_kv_bytes(weight_bytes: int, room: int) -> tuple[int, bool]:
    """Give the KV cache of a model that has this room to itself, and whether its weights fit."""
    if weight_bytes < room - room // 64:  # Or there would be next to nothing for the cache.
        return (room - weight_bytes) // 2, True
    return room // 8, False  # The rest holds the weights that were used last.
