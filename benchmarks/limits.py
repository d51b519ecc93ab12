"""The speed that this machine's memory and arithmetic would allow."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.tools import run
from benchmarks.workloads import Workload
from rorqual.backends.ops import Attention, Experts, Matrix, Model, Tensor

Q8_BYTES = 34 / 32  # A byte for each weight, and a 16-bit scale for every 32.


@dataclass(frozen=True)
class Limits:
    bandwidth: float  # Bytes a second.
    float32: float  # Operations a second; a multiply-add is two.
    int8: float

    @classmethod
    def measure(cls, threads: int) -> "Limits":
        with tempfile.TemporaryDirectory() as scratch:
            source, probe = Path(__file__).with_suffix(".cpp"), Path(scratch, "limits")
            options = ("-std=c++20", "-O3", "-march=native", "-ffp-contract=fast", "-pthread")
            run(os.environ.get("CXX", "c++"), *options, source, "-o", probe)
            return cls(**json.loads(run(probe, threads)))

    def speed(self, model: Model, workload: Workload) -> float:
        """Tokens a second: a step takes as long as the slower of its reading and its arithmetic."""
        if workload.generated:
            context = workload.prompt + workload.generated / 2
            step = StepCost(workload.streams, workload.streams, context)
        else:
            step = StepCost(workload.prompt, 1, workload.prompt / 2)
        model.forward(step)
        arithmetic = step.int8 / self.int8 + step.float32 / self.float32
        return step.tokens / max(step.bytes / self.bandwidth, arithmetic)


@dataclass
class StepCost:
    """Operations that only count what a step with 8-bit weights and 16-bit KV must do."""

    tokens: int
    sequences: int
    context: float  # The keys that a token sees, on average.
    bytes: float = 0
    int8: float = 0
    float32: float = 0

    def embed(self, table: Matrix, scale: float = 1.0) -> None:
        self.vocab_size = table.outputs

    def rms_norm(self, x: None, gain: Tensor, epsilon: float) -> None:
        """Too small to count."""

    def linear(self, x: None, w: Matrix, *, scale: float = 1.0, residual: None = None) -> None:
        is_head = w.outputs == self.vocab_size
        self._multiply(w, rows=self.sequences if is_head else self.tokens)

    def swiglu(self, x: None, gate_up: Matrix) -> None:
        self._multiply(gate_up, self.tokens)

    def attend(self, qkv: None, attention: Attention) -> None:
        self.float32 += 4 * self.tokens * self.context * attention.heads * attention.head_dim
        self.bytes += 4 * self.sequences * self.context * attention.kv_heads * attention.head_dim

    def mix_experts(self, x: None, experts: Experts, *, scale: float = 1.0, residual: None) -> None:
        count = experts.down.experts
        touched = count * (1 - (1 - experts.top_k / count) ** self.tokens)  # If routing is even.
        self._multiply(experts.router, self.tokens)
        for w in (experts.gate_up, experts.down):
            self._multiply(w, self.tokens * experts.top_k, touched)

    def _multiply(self, w: Matrix, rows: int, matrices: float = 1) -> None:
        self.int8 += 2 * rows * w.outputs * w.inputs
        self.bytes += Q8_BYTES * matrices * w.outputs * w.inputs
