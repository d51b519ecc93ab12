"""`rorqual bench`"""

import json as json_module
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rorqual.cli.options import ConfigFile, ModelOptions, Repeatable
from rorqual.cli.tracing import TraceOptions, facts, print_facts
from rorqual.core.errors import RorqualError, StartupError
from rorqual.core.options import BackendName, EngineOptions
from rorqual.util.units import format_seconds

if TYPE_CHECKING:
    from rorqual.tools.bench.report import BenchReport
    from rorqual.tools.traces.timeline import Timeline

_TIMEOUT_SECONDS = 3600


def bench(
    model: str | None = None,
    /,
    *,
    workload: Repeatable = None,
    runs: int = 3,
    profile: bool = False,
    verify: bool = False,
    tune: bool = False,
    trace: Path | None = None,
    shape: TraceOptions = TraceOptions(),  # noqa: B008 (it is frozen)
    api_key: Repeatable = None,
    served_model: str | None = None,
    json: bool = False,
    options: ModelOptions = ModelOptions(),  # noqa: B008 (it is frozen)
    config: ConfigFile = None,
) -> None:
    """Measure a model's speed on this machine, and its share of the machine's limit.

    With a server's URL and --trace, replay that trace against the server.

    Parameters
    ----------
    model
        A name on the Hugging Face hub, a folder or a GGUF file; or with --trace, a URL.
    workload
        prefill, prefill-4k, decode, decode-4k or 8-streams; repeat it for several. By default, all.
    runs
        Timed runs of each workload. The median counts.
    profile
        Also give the time of each operation.
    verify
        Check the torch back end on this machine's device: its kernels against their references,
        the same-bits promise, and its speed. With no model it makes random ones, offline.
    tune
        Time the tiles of the torch back end's products on this GPU, and save the quickest.
    trace
        A trace to replay against any OpenAI-compatible server.
    api_key
        The key to send to that server. Of several, the first.
    served_model
        The model to ask it for. By default, the first that it lists.
    json
        Print JSON.
    """
    if verify or tune:
        if trace or profile:
            raise StartupError("--verify and --tune take neither --trace nor --profile")
        engine = replace(options, backend="torch").for_engine(max_queue=1)
        _on_device(model, engine, workload, runs, tune=tune, verify=verify, json=json)
        return
    if model is None:
        raise StartupError("name a model to measure, or use --verify")
    if bool(trace) != model.startswith(("http://", "https://")):
        raise StartupError("--trace and a server's URL, such as http://127.0.0.1:8000, go together")
    if trace:
        _replay(model, api_key[0] if api_key else None, served_model, shape.read(trace), json)
        return

    from rorqual.models.loaders.checkpoint import Checkpoint
    from rorqual.tools.bench.report import check_workloads, measure

    engine = options.for_engine(max_queue=1)
    check_workloads(workload, runs)
    report = measure(Checkpoint.open(model), engine, workload, runs, profile, _announce)
    lines = [f"{report.model} with {report.summary}", *_lines(report, options.backend)]
    print(json_module.dumps(asdict(report), indent=1) if json else "\n".join(lines))


def _on_device(
    model: str | None,
    options: EngineOptions,
    workloads: list[str] | None,
    runs: int,
    *,
    tune: bool,
    verify: bool,
    json: bool,
) -> None:
    from rorqual.backends.opening import require_torch

    require_torch()
    from rorqual.tools.bench.verify import verdict
    from rorqual.tools.bench.verify.jobs import Finding

    findings: list[Finding] = []

    def report(finding: Finding) -> None:
        findings.append(finding)
        print(f"{finding.line}\n", end="", file=sys.stderr if json else sys.stdout, flush=True)

    if tune:
        verdict.tune(model, options, report)
    if verify:
        verdict.verify(model, options, workloads, runs, report)
    failures = [each.name for each in findings if each.passed is False]
    if json:
        results = {"findings": [asdict(each) for each in findings], "failures": failures}
        print(json_module.dumps(results, indent=1))
    if failures:
        raise RorqualError(f"the torch back end fails these checks: {'; '.join(failures)}")
    if verify and not json:
        print("\nEvery check passed.")


def _announce(line: str) -> None:
    print(line, file=sys.stderr)


def _replay(
    url: str, secret: str | None, model: str | None, timeline: "Timeline", json: bool
) -> None:
    from rorqual.tools.bench.replay import probe_server, replay
    from rorqual.tools.client import Client
    from rorqual.tools.plan.measures import Measures, waits

    client = Client(url, secret, _TIMEOUT_SECONDS)
    support = probe_server(client, model)
    span = format_seconds(timeline.seconds)
    print(f"Sending {len(timeline.arrivals):,} requests over {span}", file=sys.stderr)
    result = replay(timeline, client, support)
    if not result.served:
        raise RorqualError(f"every request failed: {result.failures[0]}")
    measures, failed = Measures.of(result.served), len(result.failures)
    if json:
        extras = {"failed": failed, "failures": result.causes, "late_seconds": result.most_late}
        report = asdict(measures) | extras | {"waits": waits(result.served)}
        print(json_module.dumps(report, indent=1))
        return
    print_facts(facts(measures))
    print_facts([("Sent late", f"by at most {format_seconds(result.most_late)}")])
    if failed:
        print_facts([("Failed", f"{failed:,} more")])
        print_facts(("", f"{count:,}: {cause}") for cause, count in result.causes.items())


def _lines(report: "BenchReport", backend: BackendName) -> Iterator[str]:
    limits = report.limits
    rates = f"in 8 bits and {limits.float32 / 1e9:.0f} G in float32"
    yield (
        f"This machine reads {limits.bandwidth / 1e9:.1f} GB/s, and does {limits.int8 / 1e9:.0f} G "
        f"operations/s {rates if backend == 'cpu' else 'in torch.matmul'}."
    )
    yield f"\n{'WORKLOAD':12}{'TOKENS/S':>10}{'LIMIT':>10}{'SHARE':>7}"
    for name, each in report.workloads.items():
        yield f"{name:12}{each.tokens_per_second:10.1f}{each.limit:10.1f}{each.share_of_limit:7.0%}"
    for name in report.skipped:
        yield f"{name:12}  skipped: the context or the KV cache is too small"
    for name, each in report.workloads.items():
        if seconds := each.seconds_per_token:
            yield f"\n{name.upper():32}{'µs/TOKEN':>10}{'SHARE':>7}"
            for operation, spent in seconds.items():
                yield f"{operation:32}{spent * 1e6:10.1f}{spent / sum(seconds.values()):7.1%}"
