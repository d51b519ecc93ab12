"""One run of `rorqual bench --verify`: which checks a device gets, and in what order."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from rorqual.backends.torch import memory
from rorqual.backends.torch.device import Device, open_device
from rorqual.core.errors import StartupError
from rorqual.core.options import EngineOptions
from rorqual.models import load_generator
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.report import check_workloads, measure
from rorqual.tools.bench.verify import http, kernels, models, serving, speed
from rorqual.tools.bench.verify.jobs import Finding, Job, TimeLimits, run_apart
from rorqual.util import host

_PROCESS_BYTES = 6 << 30  # Of the device's memory and of the host's, for one check.
_CACHE_BYTES = 1 << 30
_PATIENCE_SECONDS = 240
_SECONDS = 450  # Of 8 minutes. The rest is for the imports before, and to end the last processes.
_LENGTHS, _INTERPRETED_LENGTHS = serving.Lengths(702, 40, 11), serving.Lengths(62, 6, 1)


class _Subject(NamedTuple):
    """A model to check. A user's folder may well have the name of a random one."""

    name: str
    is_random: bool

    def open(self, device: Device, *, shallow: bool) -> AbstractContextManager[Checkpoint]:
        if self.is_random:
            return _random(self.name, device, shallow=shallow)
        return nullcontext(Checkpoint.open(self.name))


def verify(
    name: str | None,
    options: EngineOptions,
    workloads: Sequence[str] | None,
    runs: int,
    report: Callable[[Finding], object],
) -> None:
    """Check a device with the named model, or else with random ones. Report each result at once."""
    check_workloads(workloads, runs)
    # A named model may be of any size.
    limits = TimeLimits() if name else TimeLimits(_PATIENCE_SECONDS, time.monotonic() + _SECONDS)
    device, subjects = open_device(options.device), _subjects(name)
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
    checks = [Job(each.name, partial(_serve, each, small)) for each in subjects]
    checks += [] if interpreted else [Job("HTTP", partial(_serve_http, small))]
    checks += [Job(each, partial(_check_kernel, each, options.device)) for each in cases]
    timed = {"Speed of operations": partial(speed.races, options.device)}
    timed |= {f"Speed of {s.name}": partial(_time, s, options, workloads, runs) for s in subjects}
    timings = [] if interpreted else [Job(*each, only_measures=True) for each in timed.items()]
    if device.is_host:
        for job in checks + timings:
            for finding in job.findings():
                report(finding)
        return
    room = min(device.free_bytes(), host.available_memory()) // _PROCESS_BYTES
    run_apart(checks, 1 if name else max(min(room, host.usable_cores()), 1), report, limits)
    for job in timings:  # Each has all the device.
        run_apart([job], 1, report, limits)


def tune(name: str | None, options: EngineOptions, report: Callable[[Finding], object]) -> None:
    """Search for the quickest tiles for the named model, or else for the random ones."""
    device = open_device(options.device)
    if not device.same_bits:
        raise StartupError(
            f"only Triton's kernels have tiles, and {device.name} runs plain PyTorch"
        )
    from rorqual.tools.bench.verify import tuning

    for each in _subjects(name):
        with each.open(device, shallow=False) as checkpoint, memory.starting(device):
            for finding in tuning.tune(each.name, load_generator(checkpoint, options.lora), device):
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


def _serve(subject: _Subject, options: EngineOptions) -> Iterator[Finding]:
    device = open_device(options.device)
    lengths = _INTERPRETED_LENGTHS if device.is_host and device.same_bits else _LENGTHS
    with subject.open(device, shallow=True) as checkpoint:
        yield from serving.Trial(checkpoint, options, lengths).findings()


def _serve_http(options: EngineOptions) -> Iterator[Finding]:
    device = open_device(options.device)
    with _random(next(iter(models.MODELS)), device, shallow=True) as checkpoint:
        checkpoint.save()
        load = (8, 8) if device.is_host else (64, 100)
        yield from http.under_load(str(checkpoint.folder), options, *load, device.same_bits)


def _time(
    subject: _Subject, options: EngineOptions, workloads: Sequence[str] | None, runs: int
) -> Iterator[Finding]:
    device = open_device(options.device)
    with subject.open(device, shallow=False) as checkpoint:
        report = measure(checkpoint, options, workloads, runs, False, lambda line: None)
    name = checkpoint.name  # It says what was left out to make it fit.
    yield Finding(name, None, report.summary.rpartition(", ")[0], asdict(report.limits))
    for label, each in report.workloads.items():
        detail = f"{each.tokens_per_second:,.0f} tokens/s, {each.share_of_limit:.0%} of the limit"
        yield Finding(f"{name}, {label}", None, detail, asdict(each))


def _subjects(name: str | None) -> list[_Subject]:
    return [_Subject(name, False)] if name else [_Subject(each, True) for each in models.MODELS]


@contextmanager
def _random(name: str, device: Device, *, shallow: bool) -> Iterator[models.RandomCheckpoint]:
    config = models.config_of(name, shallow=shallow, tiny=device.is_host)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = models.RandomCheckpoint.create(name, config, Path(folder))
        yield checkpoint.within(device.free_bytes() * 4 // 5)
