"""One run of `rorqual bench --verify`: which checks a device gets, and in what order."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from rorqual.backends.torch import memory
from rorqual.backends.torch.device import Device, open_device
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions
from rorqual.models import load_generator
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.report import check_workloads, measure
from rorqual.tools.bench.verify import http, kernels, models, serving, speed
from rorqual.tools.bench.verify.jobs import Finding, Job, run_apart
from rorqual.util import host

_PROCESS_BYTES = 6 << 30  # Of the device's memory and of the host's, for one check.
_CACHE_BYTES = 1 << 30
_PATIENCE_SECONDS = 240
_LENGTHS, _INTERPRETED_LENGTHS = serving.Lengths(702, 40, 11), serving.Lengths(62, 6, 1)


def verify(
    name: str | None,
    options: EngineOptions,
    workloads: Sequence[str] | None,
    runs: int,
    report: Callable[[Finding], object],
) -> None:
    """Check a device with the named model, or else with random ones. Report each result at once."""
    check_workloads(workloads, runs)
    device, names = open_device(options.device), [name] if name else list(models.MODELS)
    if name:
        load_generator(Checkpoint.open(name), options.lora)  # It is refused or fetched first.
    interpreted = device.is_host and device.same_bits  # It is slow, and its speed means nothing.
    cases = kernels.RAGGED if interpreted else {}
    if not device.is_host:
        cases = kernels.REAL | kernels.RAGGED
    small = replace(
        options,
        memory=options.memory or _CACHE_BYTES,
        threads=options.threads or min(host.usable_cores(), 4),
    )
    checks = [Job(each, partial(_serve, each, small)) for each in names]
    checks += [] if interpreted else [Job("HTTP", partial(_serve_http, small))]
    checks += [Job(each, partial(_check_kernel, each, options.device)) for each in cases]
    timed = [Job(each, partial(_time, each, options, workloads, runs)) for each in names]
    timings = [] if interpreted else [Job("races", partial(speed.races, options.device)), *timed]
    if device.is_host:
        for job in checks + timings:
            for finding in job.findings():
                report(finding)
        return
    patience = None if name else _PATIENCE_SECONDS  # A named model may be of any size.
    room = min(device.free_bytes(), host.available_memory()) // _PROCESS_BYTES
    run_apart(checks, 1 if name else max(min(room, host.usable_cores()), 1), report, patience)
    for job in timings:  # Each has all the device.
        run_apart([job], 1, report, patience)


def tune(name: str | None, options: EngineOptions, report: Callable[[Finding], object]) -> None:
    """Search for the quickest tiles for the named model, or else for the random ones."""
    device = open_device(options.device)
    if not device.same_bits:
        raise StartupError(
            f"only Triton's kernels have tiles, and {device.name} runs plain PyTorch"
        )
    from rorqual.tools.bench.verify import tuning

    for each in [name] if name else models.MODELS:
        with _opened(each, device, shallow=False) as checkpoint, memory.starting(device):
            for finding in tuning.tune(each, load_generator(checkpoint, options.lora), device):
                report(finding)
        device.release()


def _check_kernel(name: str, device_name: str | None) -> Iterator[Finding]:
    device = open_device(device_name)
    if not device.is_host:
        torch.set_num_threads(2)  # Other checks run beside it.
    result = (kernels.RAGGED | kernels.REAL)[name].check(name, device)
    detail = f"error {result.error:.1e} of {result.tolerance:.0e} allowed"
    detail += "" if result.same_bits else ", and its bits depend on its batch"
    passed = result.agrees and (result.same_bits or not device.same_bits)
    yield Finding(name, passed, detail, asdict(result))


def _serve(name: str, options: EngineOptions) -> Iterator[Finding]:
    device = open_device(options.device)
    lengths = _INTERPRETED_LENGTHS if device.is_host and device.same_bits else _LENGTHS
    with _opened(name, device, shallow=True) as checkpoint:
        yield from serving.Trial(checkpoint, options, lengths).findings()


def _serve_http(options: EngineOptions) -> Iterator[Finding]:
    device = open_device(options.device)
    with _random(next(iter(models.MODELS)), device, shallow=True) as checkpoint:
        checkpoint.save()
        load = (8, 8) if device.is_host else (64, 100)
        yield from http.under_load(str(checkpoint.folder), options, *load, device.same_bits)


def _time(
    name: str, options: EngineOptions, workloads: Sequence[str] | None, runs: int
) -> Iterator[Finding]:
    device = open_device(options.device)
    with _opened(name, device, shallow=False) as checkpoint:
        report = measure(checkpoint, options, workloads, runs, False, lambda line: None)
    name = checkpoint.name  # It says what was left out to make it fit.
    yield Finding(name, None, report.summary.rpartition(", ")[0], asdict(report.limits))
    for label, each in report.workloads.items():
        detail = f"{each.tokens_per_second:,.0f} tokens/s, {each.share_of_limit:.0%} of the limit"
        yield Finding(f"{name}, {label}", None, detail, asdict(each))


def _opened(name: str, device: Device, *, shallow: bool) -> AbstractContextManager[Checkpoint]:
    if name in models.MODELS:
        return _random(name, device, shallow=shallow)
    return nullcontext(Checkpoint.open(name))


@contextmanager
def _random(name: str, device: Device, *, shallow: bool) -> Iterator[models.RandomCheckpoint]:
    config = models.config_of(name, shallow=shallow, tiny=device.is_host)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = models.RandomCheckpoint.create(name, config, Path(folder))
        yield checkpoint.within(device.free_bytes() * 4 // 5)
