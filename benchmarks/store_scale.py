"""Show that look-up time, start-up time and memory do not grow with the store."""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from unittest import mock

from benchmarks.report import Figure, Row, Runs, markdown
from benchmarks.tools import BenchmarkError, progress, run
from rorqual.core.request import Scope
from rorqual.store.catalog import Catalog
from rorqual.store.faults import Faults
from rorqual.store.keys import Chain
from rorqual.store.tier_io import TierIo
from rorqual.store.tiers.directory import DirectoryTier

RECORD_BLOCKS = 12
CHAIN_BLOCKS = 96
BLOCK_BYTES = 16
SAMPLES = 1000


def chain(number: int) -> Chain:
    return Chain.of("benchmark", Scope(), [number] * CHAIN_BLOCKS, 1)


def open_tier_io(folder: Path, index: str = "index") -> TierIo:
    tier, faults = DirectoryTier(folder / "store"), Faults(str(folder))
    catalog = Catalog(
        tier, faults, size=None, daily_writes=None, index_folder=folder / index, background=False
    )
    return TierIo(tier, catalog, faults)


def save(tier_io: TierIo, blocks: Chain) -> None:
    tier_io.save(blocks, RECORD_BLOCKS, lambda a, b: [bytes((b - a) * BLOCK_BYTES)], 86400, 0)


def fill(folder: Path, chains: int) -> None:
    with mock.patch("os.fsync"), closing(open_tier_io(folder)) as tier_io:
        tier_io.catalog.maintain()
        for number in range(chains):
            save(tier_io, chain(number))
        tier_io.catalog.flush()


def measure(folder: Path, chains: int) -> dict[str, float]:
    """Run in a new process, so that it remembers nothing and its memory is its own."""

    def timed(action, *arguments):
        start = time.perf_counter()
        result = action(*arguments)
        return time.perf_counter() - start, result

    def look_up(number: int, expected: int) -> float:
        seconds, extents = timed(tier_io.find, chain(number), RECORD_BLOCKS)
        if sum(len(extent.keys) for extent in extents) != expected:
            raise BenchmarkError(f"chain {number} did not have {expected} blocks in the store")
        return seconds

    def start() -> TierIo:
        tier_io = open_tier_io(folder)
        tier_io.find(chain(0), RECORD_BLOCKS)
        return tier_io

    start_up, tier_io = timed(start)
    sample = random.sample(range(chains), min(SAMPLES, chains))
    figures = {
        "Start-up, ms": start_up * 1e3,
        "Hit, µs": median(look_up(number, CHAIN_BLOCKS) for number in sample) * 1e6,
        "Miss, µs": median(look_up(chains + number, 0) for number in sample) * 1e6,
        "Renewal, µs": median(timed(save, tier_io, chain(number))[0] for number in sample) * 1e6,
    }
    figures["Memory, MB"] = peak_memory()
    tier_io.close()
    with closing(open_tier_io(folder, f"index-{os.getpid()}")) as tier_io:
        figures["Index rebuilt, s"] = timed(tier_io.catalog.maintain)[0]
        if tier_io.catalog.stored_records != chains * CHAIN_BLOCKS // RECORD_BLOCKS:
            raise BenchmarkError("the rebuilt index lacks records")
    return figures | {"Memory then, MB": peak_memory()}


def peak_memory() -> float:
    # Not `getrusage`, whose peak includes the parent's.
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.store_scale", description=__doc__)
    add = parser.add_argument
    add("--blocks", nargs="+", type=int, default=[100_000, 1_000_000])
    add("--runs", type=int, default=5, help="processes for each size (default: 5)")
    add("--folder", type=Path, help="where to make the stores (default: the temporary folder)")
    add("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(*arguments.blocks, arguments.runs) < 1:
        parser.error("--blocks and --runs must be from 1 up")
    counts = {blocks: -(-blocks // CHAIN_BLOCKS) for blocks in arguments.blocks}
    if arguments.measure:
        print(json.dumps(measure(arguments.measure, *counts.values())))
        return
    # `run` works in a scratch folder, where this package is not to be found.
    path = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        folders = {blocks: Path(scratch, str(blocks)).resolve() for blocks in counts}
        for blocks, folder in folders.items():
            progress(f"Writing {blocks:,} blocks")
            fill(folder, counts[blocks])
        runs = {blocks: [] for blocks in counts}
        for _ in range(arguments.runs):  # In turns, so that a busy spell touches all sizes.
            for blocks, folder in folders.items():
                command = ["-m", "benchmarks.store_scale", "--measure", folder, "--blocks", blocks]
                runs[blocks].append(json.loads(run(sys.executable, *command)))
    rows: list[Row] = [
        {
            "Blocks": Figure(blocks, ","),
            "Records": Figure(counts[blocks] * CHAIN_BLOCKS // RECORD_BLOCKS, ","),
            **{name: Runs([each[name] for each in results], ".1f") for name in results[0]},
        }
        for blocks, results in runs.items()
    ]
    print(markdown("Scale", f"Chains of {CHAIN_BLOCKS} blocks, in the page cache.", rows))


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
