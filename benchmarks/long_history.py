"""The first token of a turn on a long history after a restart, beside reading and computing alone.

Computing such a history takes minutes. So only its first record is computed, and the store's own
writer repeats that record's KV under the keys of the rest. The replies mean nothing, but the server
finds, reads, checks and attends to as many bytes as with a real history.
"""

import argparse
import random
import time
from collections import defaultdict
from concurrent.futures import wait
from pathlib import Path

from benchmarks.bench import scratch_folder
from benchmarks.report import Figure, Row, Runs, markdown
from benchmarks.restart import expect_hit, leave_page_cache, read_time
from benchmarks.server import TOKEN_IDS, Server, serve
from benchmarks.tools import BenchmarkError, progress
from rorqual.backends.layout import PAGE_TOKENS
from rorqual.core.options import StoreOptions
from rorqual.core.request import DEFAULT_TENANT, Scope
from rorqual.store import record
from rorqual.store.keys import Kind
from rorqual.store.store import RECORD_BYTES, Geometry, Store
from rorqual.util.host import cache_folder

SEED_TOKENS = 1024  # Enough to fill a record, for a model with 8 KiB of KV a token or more.


def records_in(store: Path) -> list[Path]:
    return list(store.glob("records/*/*/*"))


def fill(store: Path, numerics_id: str, history: list[int]) -> None:
    """Write the history's records, from the one with which it begins."""
    decoded = (
        record.decode(path.read_bytes(), str(path.relative_to(store)), None)
        for path in records_in(store)
    )
    header, sections = next(d for d in decoded if d[0].kind is Kind.KV and d[0].depth == 0)
    blocks = len(header.keys)

    def source(first: int, end: int) -> list[memoryview]:
        return [memoryview(each)[: len(each) // blocks * (end - first)] for each in sections]

    geometry = Geometry(numerics_id, PAGE_TOKENS, RECORD_BYTES // blocks)
    opened = Store.open(StoreOptions(locations=(str(store),)))
    try:
        wait(opened.save(geometry, Scope(DEFAULT_TENANT), history, source, None, None))
    finally:
        opened.close()


def time_turn(server: Server, history: list[int], tokens: int) -> float:
    body = {"prompt": history + random.choices(TOKEN_IDS, k=tokens), "max_tokens": 1}
    began = time.perf_counter()
    reply = server.post("/v1/completions", body)
    seconds = time.perf_counter() - began
    expect_hit(reply["usage"]["prompt_tokens_details"]["cached_tokens"], len(history))
    return seconds


def measure(arguments: argparse.Namespace, more: list[str], store: Path) -> list[Row]:
    options = ["--draft", "off", "--store", str(store), *more]
    history = random.choices(TOKEN_IDS, k=arguments.history + -arguments.history % PAGE_TOKENS)
    with serve(arguments.model, options, cache_folder()) as server:
        progress(server.summary)
        reply = server.post("/v1/completions", {"prompt": history[:SEED_TOKENS], "max_tokens": 1})
    fill(store, reply["system_fingerprint"], history)
    files, rows = records_in(store), list[Row]()
    for tokens in arguments.turns:
        for pause in arguments.pauses:
            runs: dict[str, list[float]] = defaultdict(list)
            for _ in range(arguments.runs):
                runs["Reading"].append(read_time(files))
                leave_page_cache(files)
                with serve(arguments.model, options, cache_folder()) as server:
                    time.sleep(pause)
                    runs["After a restart"].append(time_turn(server, history, tokens))
                    time.sleep(0.3)  # For its write.
                    runs["Computing"].append(time_turn(server, history, tokens))
                progress(", ".join(f"{name} {each[-1]:.3f} s" for name, each in runs.items()))
            each_run = zip(*runs.values(), strict=True)
            ratios = [restart / max(reading, turn) for reading, restart, turn in each_run]
            rows.append(
                {"Turn's tokens": Figure(tokens, ","), "Seconds since ready": Figure(pause, "g")}
                | {"MB": Figure(sum(file.stat().st_size for file in files) / 1e6, ",.0f")}
                | {name: Runs(each, ".3f") for name, each in runs.items()}
                | {"Restart ÷ the larger": Runs(ratios, ".2f")}
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the server.")
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    add("--history", type=int, default=30_000, help="tokens (default: 30000)")
    add("--turns", type=int, nargs="+", default=[32, 512], help="tokens (default: 32 512)")
    add("--pauses", type=float, nargs="+", default=[0, 3], help="before the turn (default: 0 3)")
    add("--runs", type=int, default=3)
    with scratch_folder() as store:
        rows = measure(*parser.parse_known_args(), store)
    print(markdown("A turn on a long history", "Seconds to the first token.", rows))


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        raise SystemExit(str(error)) from None
