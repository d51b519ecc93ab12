"""One run of `rorqual bench --verify`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rorqual.backends.torch.device import open_device
from rorqual.core.options import EngineOptions
from rorqual.models import load_model
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.bench.report import BenchReport, check_workloads, measure
from rorqual.tools.bench.verify import kernels, serving, speed
from rorqual.tools.bench.verify.kernels import KernelResult

_LARGE, _SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Verdict:
    model: str
    device: str
    promises_same_bits: bool
    kernels: list[KernelResult]
    serving: serving.Serving
    races: list[speed.Comparison]
    speed: BenchReport | None

    def failures(self) -> list[str]:
        failed = [f"{each.name} disagrees" for each in self.kernels if not each.agrees]
        failed += [] if self.serving.agrees else ["the model disagrees with the CPU back end"]
        if self.promises_same_bits:
            failed += [f"{f.name} depends on its batch" for f in self.kernels if not f.same_bits]
            ways = self.serving.same_bits.items()
            failed += [f"the model's bits differ {way}" for way, same in ways if not same]
        return failed

    def lines(self) -> Iterator[str]:
        def bits(same: bool) -> str:
            return "yes" if same else "NO" if self.promises_same_bits else "no (not promised)"

        yield f"{self.model} with {self.serving.summary}"
        if self.kernels:
            yield f"\n{'KERNEL':36}{'ERROR':>9}{'ALLOWED':>9}  SAME BITS"
        for each in self.kernels:
            yield f"{each.name:36}{each.error:9.1e}{each.tolerance:9.0e}  {bits(each.same_bits)}"
        yield f"\nKL from the CPU back end: {self.serving.kl:.1e} (limit {serving.KL_TOLERANCE})"
        yield from (f"Same bits {way}: {bits(s)}" for way, s in self.serving.same_bits.items())
        if self.races:
            yield f"\n{'OPERATION':36}{'µs':>9}{'RIVAL':>9}{'SPEED':>7}"
        for race in self.races:
            times = f"{race.seconds * 1e6:9.1f}{race.rival_seconds * 1e6:9.1f}"
            yield f"{race.name:36}{times}{race.rival_seconds / race.seconds:7.0%} of {race.rival}"


def verify(
    name: str | None,
    options: EngineOptions,
    workloads: Sequence[str] | None,
    runs: int,
    announce: Callable[[str], object],
) -> Verdict:
    check_workloads(workloads, runs)
    device = open_device(options.device)
    name = name or (_SMALL if device.is_host else _LARGE)
    model = load_model(Checkpoint.open(name), options.lora)
    interpreted = device.is_host and device.same_bits  # It is slow, and its speed means nothing.
    cases = kernels.RAGGED if interpreted else {}
    if not device.is_host:
        cases = kernels.RAGGED | kernels.REAL
    findings = []
    for label, case in cases.items():
        announce(f"Checking {label}")
        findings.append(case.check(label, device))
    announce(f"Checking {name}")
    served = serving.check(model, options, *((33, 2) if interpreted else (490, 40)))
    report, races = None, []
    if not interpreted:
        report = measure(name, options, workloads or ("prefill", "decode"), runs, False, announce)
        races = speed.races(device)
    return Verdict(name, device.name, device.same_bits, findings, served, races, report)
