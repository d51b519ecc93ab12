"""The torch back end under an agent's load, with random weights in the shapes of Qwen3-8B.

`rorqual bench --verify` gives the plain workloads. `--host` needs no GPU: it times the host's share
of a step, on a device that computes nothing.
"""

import argparse
import asyncio
import random
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import torch

from benchmarks.report import Row, markdown
from rorqual.backends.torch import plain
from rorqual.backends.torch.backend import TorchBackend
from rorqual.backends.torch.device import Device
from rorqual.core.events import Token
from rorqual.core.options import EngineOptions
from rorqual.core.request import Request, Sampling, Scope
from rorqual.engine import Engine
from rorqual.engine.loop import StepLoop
from rorqual.engine.sequence import Sequence
from rorqual.models import load_generator
from rorqual.store.store import Store
from rorqual.tools.bench import timing
from rorqual.tools.bench.limits import Roofline
from rorqual.tools.bench.verify import models
from rorqual.tools.bench.verify.speed import measure_limits
from rorqual.tools.bench.workloads import Workload

MODEL = "Qwen3-8B"
WORKLOADS = {
    "Prefill of 16K": Workload(16384),
    "Decode after 32K": Workload(32768, generated=64),
    "64 streams after 512": Workload(512, generated=256, streams=64),
}
STREAMS, CONTEXT = 64, 32768
PENALISED = Sampling(repetition_penalty=1.1, frequency_penalty=0.1)


class Idle(Device):
    """A device whose graphs and kernels do nothing. What PyTorch computes is on a tiny model."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), plain)
        self.kernels = self  # type: ignore[assignment]

    def __getattr__(self, name: str) -> object:
        return getattr(plain, name)

    def plan_limits(self, shape, rows):
        return plain.plan_limits(shape, rows)._replace(tokens=16, items=64, slots=1 << 14)

    def penalise(self, logits, uses, rates):
        return logits

    def sample_tokens(self, logits, params, masks):
        return torch.ones(len(logits), dtype=torch.int32)

    def capturing(self):
        return lambda work: lambda: None


def host_seconds(folder: Path) -> float:
    """Give the median time of the loop's step, from planning to the tokens' events."""
    config = models.config_of(MODEL, shallow=True, tiny=True)
    model = load_generator(models.RandomCheckpoint.create(MODEL, config, folder))
    options = EngineOptions(backend="torch", memory=2 << 30, threads=1)
    backend = TorchBackend(model, options, device=Idle())
    loop = StepLoop(backend, Store(), lambda: None, speculation=None)
    for number in range(STREAMS):
        prompt = random.choices(range(model.vocab_size), k=CONTEXT)
        request = Request(id=str(number), prompt=prompt, sampling=PENALISED)
        loop.scheduler.add(Sequence(request, model.max_context))
    seconds = []
    while len(seconds) < 320:
        began = time.thread_time()
        events = loop.step()
        if sum(isinstance(event, Token) for _, event in events) == STREAMS:
            seconds.append(time.thread_time() - began)
    return median(seconds)


def turn_seconds(engine: Engine, context: int, new: int) -> float:
    """Give the time to the first token of a turn whose context is a hit."""
    words = range(engine.info.vocab_size)
    prompt = random.choices(words, k=context)

    async def turn() -> float:
        prompt.extend(random.choices(words, k=new))
        request = Request(id="turn", prompt=prompt.copy(), max_tokens=1, scope=Scope(salt="turn"))
        began = time.perf_counter()
        arrivals = [
            time.perf_counter() async for e in engine.generate(request) if isinstance(e, Token)
        ]
        return arrivals[0] - began

    return median([asyncio.run(turn()) for _ in range(8)][1:])


def on_device(folder: Path, runs: int) -> list[Row]:
    config = models.config_of(MODEL, shallow=False, tiny=False)
    model = load_generator(models.RandomCheckpoint.create(MODEL, config, folder))
    options, rows = EngineOptions(backend="torch", draft="off"), []
    from rorqual.backends.torch.device import open_device

    limits: Roofline = measure_limits(open_device(None))
    with closing(Engine.open(model, options)) as engine:
        for name, workload in WORKLOADS.items():
            speed = median(timing.speed(engine, workload) for _ in range(runs))
            limit = limits.speed(model, EngineOptions(weights="stored"), workload)
            rows.append(
                {
                    "Workload": name,
                    "Result": f"{speed:,.0f} tokens/s",
                    "Of the limit": f"{speed / limit:.0%}",
                }
            )
        wait = f"{1000 * turn_seconds(engine, 16384, 100):.1f} ms"
        rows.append(
            {"Workload": "First token of 100 new after 16K", "Result": wait, "Of the limit": ""}
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", action="store_true")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.host:
            print(f"{1000 * host_seconds(Path(folder)):.2f} ms a step")
        else:
            rows = on_device(Path(folder), arguments.runs)
            print(markdown(MODEL, "Random BF16 weights, the median of some runs.", rows))


if __name__ == "__main__":
    main()
