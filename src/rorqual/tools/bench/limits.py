"""Works out the speed that this machine's memory and arithmetic would allow."""

import mmap
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from rorqual.backends.cpu import _native
from rorqual.backends.cpu.cache import slice_bytes
from rorqual.backends.cpu.packing import Packing
from rorqual.backends.cpu.startup import lower
from rorqual.backends.layout import PAGE_TOKENS
from rorqual.backends.ops import Attention, Matrix, Model
from rorqual.backends.tracer import Node, trace
from rorqual.core.options import EngineOptions
from rorqual.tools.bench.workloads import Workload
from rorqual.util import host
from rorqual.util.host import prefer_huge_pages

_SCANNED_BYTES = 1 << 30  # Far beyond any cache, as a model's weights are.
# Streams, and bytes of prefetching. Which is quickest differs from one CPU to the next.
_WAYS_OF_READING = [(1, 0), (1, 4096), (1, 16384), (2, 0), (2, 2048), (4, 0), (4, 384), (7, 0)]
_ROUNDS = 5_000_000


@dataclass(frozen=True)
class Roofline:
    """A roofline is the machine's best, with the best instructions that we have kernels for."""

    bandwidth: float  # Bytes a second.
    float32: float  # Operations a second; a multiply-add is two.
    int8: float

    @classmethod
    def measure(cls, threads: int) -> Self:
        isa = _native.available_isas()[0]
        rounds = _ROUNDS // (100 if isa == "portable" else 1)
        with ThreadPoolExecutor(threads) as pool:
            float32, int8 = (
                max(_rate(pool, _native.spin, [job] * threads) for _ in range(5))
                for job in ((isa, False, rounds), (isa, True, rounds))
            )
        return cls(measure_bandwidth(threads), float32, int8)

    def speed(self, model: Model, options: EngineOptions, workload: Workload) -> float:
        """Give tokens a second, if a step takes the longer of its reading and its arithmetic."""
        step = step_cost(model, options, workload)
        arithmetic = step.int8 / self.int8 + step.float32 / self.float32
        return step.tokens / max(step.bytes / self.bandwidth, arithmetic)


def measure_bandwidth(threads: int) -> float:
    isa = _native.available_isas()[0]
    memory = mmap.mmap(-1, min(_SCANNED_BYTES, host.available_memory() // 4), mmap.MAP_PRIVATE)
    prefer_huge_pages(memory)
    shares = np.array_split(np.frombuffer(memory, np.uint8), threads)

    def scan(thread: int, streams: int, ahead: int) -> int:
        _native.scan(isa, shares[thread], streams, ahead)
        return len(shares[thread])

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda share: share.fill(1), shares))
        jobs = ([(thread, *way) for thread in range(threads)] for way in _WAYS_OF_READING * 2)
        return max(_rate(pool, scan, each) for each in jobs)


def _rate(pool: ThreadPoolExecutor, work: Callable[..., int], jobs: list[Any]) -> float:
    began = time.perf_counter()
    return sum(pool.map(lambda job: work(*job), jobs)) / (time.perf_counter() - began)


def step_cost(model: Model, options: EngineOptions, workload: Workload) -> "StepCost":
    graph, _ = trace(model.forward)
    lowering = lower(graph, model.vocab_size, options)
    packings = {each.matrix: each for each in lowering.packings}
    cost = partial(StepCost, packings, model.vocab_size, lowering.kv)
    if workload.generated:
        step = cost(workload.streams, workload.streams, workload.prompt + workload.generated / 2)
    else:
        step = cost(workload.prompt, 1, workload.prompt / 2)
    tokens = step.tokens
    for node in graph:
        if node.name == "attend_cached":  # From here on nothing is cached, so prompts skip it all.
            step.tokens = step.sequences
        step.add(node)
    return replace(step, tokens=tokens)


@dataclass
class StepCost:
    """The bytes that a step must read, and the arithmetic that it must do."""

    packings: dict[Matrix, Packing]
    vocab_size: int
    kv: _native.KvFormat
    tokens: int
    sequences: int
    context: float  # The keys that a token sees, on average.
    bytes: float = 0
    expert_bytes: float = 0  # They are among the bytes.
    int8: float = 0
    float32: float = 0
    _selected: float = 0  # The entries that the last indexer selected.

    def add(self, node: Node) -> None:
        """Count one node. The operations that are not named here are too small to count."""
        match node.name, node.arguments:
            case "linear", (_, w, *_):
                is_head = w.outputs == self.vocab_size
                self._multiply(w, rows=w.experts * (self.sequences if is_head else self.tokens))
            case "activate" | "swiglu", (_, w, *_):
                self._multiply(w, self.tokens)
            case "weigh_streams", (_, connection):
                self._multiply(connection.map, self.tokens)
            case "mix_experts", (_, experts, *_):
                # The share of the experts that a step reads, if routing is even.
                touched = 1 - (1 - experts.top_k / experts.down.experts) ** self.tokens
                self._multiply(experts.router, self.tokens)
                for w in (experts.gate_up, experts.down):
                    self._multiply(w, self.tokens * experts.top_k, touched)
                    self.expert_bytes += touched * self.packings[w].size
            case ("attend" | "attend_cached", (_, attention, *_)) | ("attend_mla", (*_, attention)):
                self._attend(attention)
            case "delta_rule" | "selective_scan", (*_, layer):
                numbers = layer.heads * layer.key_dim * layer.value_dim
                self.float32 += (7 if node.name == "delta_rule" else 5) * self.tokens * numbers
                self.bytes += 2 * 4 * self.sequences * numbers  # It is read and written.
            case "select", (_, _, compressed, count, pool, _):
                keys = self.context / compressed.ratio
                self._selected = min(count, keys)
                if pool:  # It may spare later indexers some keys.
                    keys = min(keys, pool.blocks * pool.block_size)
                self.bytes += self.sequences * keys * compressed.index_dim * 17 / 32
            case "attend_sparse", (_, _, attention, compressed, _):
                window = min(self.context, attention.window)
                entries, heads = self._selected if compressed else 0, attention.sinks.shape[0]
                self.float32 += 4 * self.tokens * heads * attention.dim * (window + entries)
                self.bytes += self.sequences * attention.dim * (window * 33 / 32 + entries * 9 / 16)

    def _attend(self, attention: Attention) -> None:
        keys = min(self.context, attention.window or self.context)
        is_float = self.kv is _native.KvFormat.F16
        read = self.kv if is_float else _native.KvFormat.Q8  # At best, all scores take bytes.
        self.bytes += self.sequences * keys * slice_bytes(attention, read) / PAGE_TOKENS
        operations = 4 * self.tokens * attention.heads * keys * attention.head_dim
        if is_float:
            self.float32 += operations
        else:
            self.int8 += operations

    def _multiply(self, w: Matrix, rows: int, share_read: float = 1) -> None:
        packing, operations = self.packings[w], 2 * rows * w.outputs * w.inputs
        self.bytes += share_read * packing.size
        if any(packing.reads_blocks):
            self.int8 += operations
        else:
            self.float32 += operations
