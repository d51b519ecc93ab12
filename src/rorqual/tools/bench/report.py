"""One run of `rorqual bench`."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import median

from rorqual.backends.cpu import CpuBackend
from rorqual.backends.opening import require_torch
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions
from rorqual.engine import Engine
from rorqual.models import load_generator
from rorqual.models.dspark import load_drafter
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench import timing
from rorqual.tools.bench.limits import Roofline
from rorqual.tools.bench.workloads import WORKLOADS, Workload
from rorqual.tools.plan.profile import Capacity
from rorqual.util import host


@dataclass(frozen=True)
class WorkloadResult:
    tokens_per_second: float  # The median.
    runs: list[float]
    limit: float
    share_of_limit: float
    seconds_per_token: dict[str, float] | None = None  # By operation.


@dataclass(frozen=True)
class BenchReport:
    model: str
    summary: str
    numerics_id: str
    limits: Roofline
    workloads: dict[str, WorkloadResult]
    skipped: list[str]  # Too large for the context or the KV cache.
    room: Capacity


def check_workloads(workloads: Sequence[str] | None, runs: int) -> None:
    if runs < 1:
        raise StartupError(f"runs must be at least 1, not {runs}")
    if unknown := [each for each in workloads or () if each not in WORKLOADS]:
        raise StartupError(
            f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}"
        )


def measure(
    checkpoint: Checkpoint,
    options: EngineOptions,
    workloads: Sequence[str] | None,
    runs: int,
    with_profile: bool,
    announce: Callable[[str], object],
) -> BenchReport:
    if with_profile and options.backend != "cpu":
        raise StartupError("profile is for the cpu back end; for torch, use --verify")
    model = load_generator(checkpoint, options.lora)
    # The limits are those of the kernels, computing every token in every layer.
    options = replace(options, draft=options.draft or "off", replay=options.replay or "off")
    drafter = load_drafter(options.draft)
    limits = _limits(options)
    counted = replace(options, weights="stored") if options.backend == "torch" else options
    results, skipped = {}, []
    with closing(Engine.open(model, options, drafter=drafter)) as engine:
        room = _capacity(engine)
        if _fits(warm_up := Workload(min(256, engine.info.max_context // 2)), engine):
            timing.speed(engine, warm_up)
        for label in dict.fromkeys(workloads or WORKLOADS):
            workload = WORKLOADS[label]
            if not _fits(workload, engine):
                skipped.append(label)
                continue
            announce(f"Timing {label}")
            speeds = [timing.speed(engine, workload) for _ in range(runs)]
            limit = limits.speed(model, counted, workload)
            results[label] = WorkloadResult(median(speeds), speeds, limit, median(speeds) / limit)
    if with_profile:
        with closing(CpuBackend(model, options)) as backend:
            for label, result in results.items():
                announce(f"Profiling {label}")
                seconds = timing.profile(backend, model.vocab_size, WORKLOADS[label])
                results[label] = replace(result, seconds_per_token=seconds)
    info = engine.info
    return BenchReport(
        checkpoint.name, info.summary, info.numerics_id, limits, results, skipped, room
    )


def _limits(options: EngineOptions) -> Roofline:
    if options.backend == "cpu":
        return Roofline.measure(options.threads or host.usable_cores())
    require_torch()
    from rorqual.backends.torch.device import open_device
    from rorqual.tools.bench.verify.speed import measure_limits

    return measure_limits(open_device(options.device))


def _capacity(engine: Engine) -> Capacity:
    limits, size = engine.limits, engine.stats().kv_bytes_capacity
    tokens = limits.pages * limits.page_tokens
    return Capacity(size, tokens, limits.page_tokens, limits.step_tokens, limits.step_logits)


def _fits(workload: Workload, engine: Engine) -> bool:
    """Say whether a workload fits, with its last token and a spare page for each stream."""
    tokens, limits = workload.prompt + workload.generated, engine.limits
    pages = workload.streams * (tokens + limits.page_tokens) / limits.page_tokens
    return 0 < tokens < engine.info.max_context and pages <= limits.pages
