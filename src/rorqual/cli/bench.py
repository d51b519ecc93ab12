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
        the same-bits promise, and its speed. By default with a SmolLM2 model.
    trace
        A trace to replay against any OpenAI-compatible server.
    api_key
        The key to send to that server. Of several, the first.
    served_model
        The model to ask it for. By default, the first that it lists.
    json
        Print JSON.
    """
    if verify:
        if trace or profile:
            raise StartupError("--verify takes neither --trace nor --profile")
        engine = replace(options, backend="torch").for_engine(max_queue=1)
        _verify(model, engine, workload, runs, json)
        return
    if model is None:
        raise StartupError("name a model to measure, or use --verify")
    if bool(trace) != model.startswith(("http://", "https://")):
        raise StartupError("--trace and a server's URL, such as http://127.0.0.1:8000, go together")
    if trace:
        _replay(model, api_key[0] if api_key else None, served_model, shape.read(trace), json)
        return

    from rorqual.tools.bench.report import measure

    report = measure(model, options.for_engine(max_queue=1), workload, runs, profile, _announce)
    lines = [f"{report.model} with {report.summary}", *_lines(report, options.backend)]
    print(json_module.dumps(asdict(report), indent=1) if json else "\n".join(lines))


def _verify(
    model: str | None, options: EngineOptions, workloads: list[str] | None, runs: int, json: bool
) -> None:
    from rorqual.backends.opening import require_torch

    require_torch()
    from rorqual.tools.bench.verify.verdict import verify

    verdict = verify(model, options, workloads, runs, _announce)
    failures = verdict.failures()
    if json:
        print(json_module.dumps(asdict(verdict) | {"failures": failures}, indent=1))
    else:
        speed = ["", *_lines(verdict.speed, "torch")] if verdict.speed else []
        print(*verdict.lines(), *speed, *([] if failures else ["\nEvery check passed."]), sep="\n")
    if failures:
        raise RorqualError(f"the torch back end fails on {verdict.device}: {'; '.join(failures)}")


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
