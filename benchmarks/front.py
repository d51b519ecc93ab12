"""Time the front end alone: a server in its own process, over a service that answers at once."""

import argparse
import asyncio
import gc
import http.client
import json
import multiprocessing
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median, quantiles

from benchmarks.report import Figure, Row, markdown
from benchmarks.tools import BenchmarkError, progress
from rorqual.core.options import StoreOptions
from rorqual.server.app import create_app
from rorqual.server.auth.checks import KeyAuth
from rorqual.server.auth.keyring import Keyring
from rorqual.server.http.listener import Listener
from rorqual.server.http.server import HttpServer
from rorqual.server.limits import Accounts
from rorqual.server.metering.ledger import Ledger
from rorqual.server.metering.meter import Meter
from rorqual.server.registry.registry import ModelRegistry
from rorqual.store.store import Store
from tests.checkpoints import GRANITE_MOE
from tests.scripted import ScriptedService, real_processor
from tests.server.crowd import check_crowd, crowd_script, hear_crowd
from tests.server.sdks import APIS, Api, Responses, assistant, result, system, tool, user

TOKENS = 100_000
FOLLOW_UPS = 40
COLD_TURNS = 3  # Of the whole conversation, under salts that have cached nothing.
STREAMS, WORDS = 1000, 20
TOOLS = [
    tool(f"tool_{n}", f"Does job {n}, and says how it went. " * 8, path={"type": "string"})
    for n in range(30)
]
VOCABULARY = Path(argparse.__file__).read_text().split()  # Code and prose that every Python has.

Address = tuple[str, int]


def arguments_at(turn: int) -> str:
    return json.dumps({"path": f"src/file_{turn}.py"})


def serve(ready: Connection, folder: Path, crowded: bool) -> None:
    """With a key, a usage file and a store for the metadata, as a real server has."""
    service = ScriptedService(processor=real_processor(GRANITE_MOE), max_context=2**17)

    def call_a_tool(request):
        service.requests.clear()
        call = f'{{"name": "tool_1", "arguments": {arguments_at(request.sampling.seed)}}}'
        return [f"<|tool_call|>[{call}]"]

    service.script = crowd_script(service, STREAMS, WORDS) if crowded else call_a_tool
    store = Store.open(StoreOptions(locations=(str(folder / "store"),)))
    accounts = Accounts(Meter(Ledger(folder / "usage.db")))
    pipeline = replace(service.pipeline(), metadata=store.metadata)
    app = create_app(ModelRegistry.of(pipeline), KeyAuth(Keyring(["test"])), accounts)
    listener = Listener.open("127.0.0.1", 0)
    gc.freeze()  # As `rorqual serve` does.
    HttpServer(app, listener, lambda: ready.send(listener.socket.getsockname())).run_until_stopped()


@contextmanager
def server(*, crowded: bool) -> Iterator[Address]:
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.Process(target=serve, args=(theirs, Path(folder), crowded))
        process.start()
        theirs.close()
        try:
            yield ours.recv()
        finally:
            process.kill()
            process.join()


def converse(address: Address, api: Api, words: int, chained: bool) -> Row:
    """An agent's conversation grows by real turns. Those after it has TOKENS are timed."""
    draw = random.Random(0)
    history = [system("You are an agent. " * 200), user("Tidy the project.")]
    fields: dict[str, object] = {}
    times: list[float] = []
    turn = 0

    def ask(extra: dict[str, object]) -> tuple[dict, float]:
        body = json.dumps(api.json(*history, tools=TOOLS, extra=extra | {"seed": turn})).encode()
        start = time.perf_counter()
        connection.request("POST", api.path, body, {"x-api-key": "test"})
        data = connection.getresponse().read()
        milliseconds = (time.perf_counter() - start) * 1000
        if "usage" not in (answer := json.loads(data)):
            raise BenchmarkError(f"{api.path} answered {answer}")
        return answer, milliseconds

    with closing(http.client.HTTPConnection(*address)) as connection:
        while len(times) < FOLLOW_UPS:
            turn += 1
            answer, milliseconds = ask(fields)
            tokens = answer["usage"].get("prompt_tokens") or answer["usage"]["input_tokens"]
            if tokens >= TOKENS:
                times.append(milliseconds)
            call_id = call_id_in(answer)
            answered = result(call_id, " ".join(draw.choices(VOCABULARY, k=words)))
            history += [assistant("", (call_id, "tool_1", arguments_at(turn))), answered]
            if chained:
                history, fields = [answered], {"previous_response_id": answer["id"]}
        cold = [] if chained else [ask({"cache_salt": str(n)})[1] for n in range(COLD_TURNS)]
    return {
        "API": type(api).__name__ + " by `previous_response_id`" * chained,
        "Messages": Figure(2 * turn, ","),
        "Tokens": Figure(tokens, ","),
        "Median ms": Figure(median(times), ".1f"),
        "90th percentile": Figure(quantiles(times, n=10)[-1], ".1f"),
        "Slowest": Figure(max(times), ".1f"),
        "Cold": Figure(median(cold), ".0f") if cold else "",
    }


def call_id_in(answer: dict) -> str:
    match answer:
        case (
            {"choices": [{"message": {"tool_calls": [{"id": id_}]}}]}
            | {"output": [{"call_id": id_}]}
            | {"content": [{"id": id_}]}
        ):
            return id_
    raise BenchmarkError(f"there is no call in {answer}")


def follow_ups(sizes: list[int]) -> str:
    rows = []
    for words in sizes:
        for kind, chained in [*((kind, False) for kind in APIS), (Responses, True)]:
            progress(f"{kind.__name__}, with results of {words} words")
            with server(crowded=False) as address, kind("http://{}:{}".format(*address)) as api:
                rows.append(converse(address, api, words, chained))
    caption = f"From sending a request to its answer's last byte, over {FOLLOW_UPS} turns."
    return markdown("A follow-up turn", caption, rows)


def crowd() -> str:
    with server(crowded=True) as address:
        start = time.perf_counter()
        bodies = asyncio.run(hear_crowd(address, STREAMS))
        seconds = time.perf_counter() - start
    events, tokens = check_crowd(bodies, WORDS)
    row: Row = {
        "Streams": Figure(STREAMS, ","),
        "Tokens": Figure(tokens, ","),
        "Events": Figure(events, ","),
        "Seconds": Figure(seconds, ".1f"),
        "Tokens/s": Figure(tokens / seconds, ",.0f"),
    }
    return markdown("Streams at once", "Every stream's text and events were whole.", [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--words", type=int, nargs="+", default=[150, 40], help="in each result (default: 150 40)")
    add("--only", choices=["turns", "streams"], help="one of the two measurements")
    arguments = parser.parse_args()
    if arguments.only != "streams":
        print(follow_ups(arguments.words))
    if arguments.only != "turns":
        print(crowd())


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        raise SystemExit(str(error)) from None
