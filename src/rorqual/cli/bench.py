"""`rorqual bench`"""

import json as json_module
import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from rorqual.cli.options import ConfigFile, ModelOptions, Repeatable

if TYPE_CHECKING:
    from rorqual.bench.report import Report


def bench(
    model: str,
    /,
    *,
    workload: Repeatable = None,
    runs: int = 3,
    profile: bool = False,
    json: bool = False,
    options: ModelOptions = ModelOptions(),  # noqa: B008 (it is frozen)
    config: ConfigFile = None,
) -> None:
    """Measure a model's speed on this machine, and its share of the machine's limit.

    Parameters
    ----------
    model
        A name on the Hugging Face hub, a folder or a GGUF file.
    workload
        prefill, prefill-4k, decode, decode-4k or 8-streams; repeat it for several. By default, all.
    runs
        Timed runs of each workload. The median counts.
    profile
        Also give the time of each operation.
    json
        Print JSON.
    """
    from rorqual.bench.report import measure

    announce = partial(print, file=sys.stderr)
    report = measure(model, options.for_engine(max_queue=1), workload, runs, profile, announce)
    print(json_module.dumps(asdict(report), indent=1) if json else "\n".join(_lines(report)))


def _lines(report: "Report") -> Iterator[str]:
    limits = report.limits
    yield f"{report.model} with {report.summary}"
    yield (
        f"This machine reads {limits.bandwidth / 1e9:.1f} GB/s, and does {limits.int8 / 1e9:.0f} G "
        f"operations/s in 8 bits and {limits.float32 / 1e9:.0f} G in float32."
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
