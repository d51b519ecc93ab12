"""How the CPU back end's speed grows with its threads, on random weights in real models' shapes.

Run it on an idle machine.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.report import Figure, Row, markdown
from benchmarks.tools import progress
from rorqual.core.options import EngineOptions
from rorqual.tools.bench.report import measure
from rorqual.tools.bench.verify import models
from rorqual.util import host

_LARGE = models.config_of("Qwen3-8B", shallow=False, tiny=False)
_SMALL = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
CONFIGS = {
    "Qwen3-0.6B": _LARGE | _SMALL | {"num_hidden_layers": 28, "tie_word_embeddings": True},
    "Qwen3-8B": _LARGE,
    "Qwen3-30B-A3B": models.config_of("Qwen3-30B-A3B", shallow=False, tiny=False),
}


def main() -> None:
    cores = host.usable_cores()
    parser = argparse.ArgumentParser("python -m benchmarks.threads", description=__doc__)
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("--weights", default="q8")
    parser.add_argument("--threads", type=int, nargs="+")
    parser.add_argument("--workloads", nargs="+", default=["prefill", "decode", "8-streams"])
    parser.add_argument("--runs", type=int, default=3)
    arguments, rows = parser.parse_args(), list[Row]()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RORQUAL_CACHE"] = folder  # For the packed weights.
        name = arguments.model
        checkpoint = models.RandomCheckpoint.create(name, CONFIGS[name], Path(folder))
        for threads in arguments.threads or [cores >> i for i in range(cores.bit_length())]:
            options = EngineOptions(threads=threads, weights=arguments.weights, memory=2 << 30)
            report = measure(checkpoint, options, arguments.workloads, arguments.runs, False, str)
            row: Row = {
                "Threads": str(threads),
                "GB/s": Figure(report.limits.bandwidth / 1e9, ".0f"),
            }
            for label, each in report.workloads.items():
                row[f"`{label}`"] = f"{each.tokens_per_second:,.1f} ({each.share_of_limit:.0%})"
            rows.append(row)
            progress(" ".join(map(str, row.values())))
    print(markdown(name, f"{report.summary}. Tokens a second, and the share of the limit.", rows))


if __name__ == "__main__":
    main()
