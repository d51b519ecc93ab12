"""A drafter on held-out questions: scheduled by confidence, always verified, and idle.

Run it on an idle machine.
"""

import argparse
import asyncio
import json
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest.mock import patch

import msgspec

from benchmarks.airline import CORPUS
from benchmarks.report import Figure, Row, Runs, markdown
from benchmarks.tools import BenchmarkError, progress
from rorqual.backends import cpu
from rorqual.core.events import Token
from rorqual.core.options import EngineOptions
from rorqual.core.request import Request, Sampling, Scope
from rorqual.core.service import ServiceInfo
from rorqual.engine import Engine
from rorqual.engine.loop import Speculation, speculate
from rorqual.engine.speculative import Speculator
from rorqual.engine.speculative.drafter import DrafterRunner
from rorqual.engine.speculative.policy import Stream, most_tokens_a_second
from rorqual.frontend.conversation import Conversation
from rorqual.loading import open_processor
from rorqual.models import load_model
from rorqual.models.dspark import load_drafter
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.server.chat_completions.request import ChatHistory
from rorqual.store.store import Store


class WithoutLookup(Speculator):
    def _look_up(self, sequence, prices):
        self._follow(sequence)
        return self._offer(sequence, None, 0)


class EveryRound(DrafterRunner):
    def choose(self, gains, prices):
        return list(gains)


class NeverRight(DrafterRunner):
    def run(self, sequences, cache):
        return [replace(each, tokens=[0] * self.block) for each in super().run(sequences, cache)]


def every_draft(streams: Sequence[Stream], cost: object, room: int) -> list[int]:
    return [len(stream.survivals) for stream in streams]


def drafter_alone(rounds: type[DrafterRunner], policy: object) -> Speculation:
    return lambda backend, cache, cost: WithoutLookup(
        cache, cost, rounds(backend, cost.fixed), policy
    )


# Whether each loads the drafter, and how it speculates.
WAYS: dict[str, tuple[bool, Speculation | None]] = {
    "off": (False, None),
    "scheduled": (True, drafter_alone(DrafterRunner, most_tokens_a_second)),
    "always": (True, drafter_alone(EveryRound, every_draft)),
    "idle": (True, drafter_alone(NeverRight, most_tokens_a_second)),
    "lookup": (False, speculate),
    "both": (True, speculate),
}


def open_engine(model: str, drafter: str | None, speculation: Speculation | None) -> Engine:
    network, options = load_model(Checkpoint.open(model)), EngineOptions(memory=1 << 30)
    with patch.object(cpu, "STEP_READS", 256):  # So that 32 streams can verify five each.
        backend = cpu.CpuBackend(network, options, load_drafter(drafter))
    info = ServiceInfo(numerics_id="", vocab_size=network.vocab_size, max_context=1024, summary="")
    return Engine(backend, Store(), info, 1024, speculation=speculation)


async def run(engine: Engine, requests: Sequence[Request]) -> tuple[float, list[list[int]]]:
    """Tokens a second and the replies, in scopes that have seen the prompts and no reply."""

    async def reply(request: Request) -> list[int]:
        return [event.id async for event in engine.generate(request) if isinstance(event, Token)]

    requests = [replace(each, scope=Scope(salt=os.urandom(8).hex())) for each in requests]
    await asyncio.gather(*(reply(replace(each, max_tokens=1)) for each in requests))
    began = time.perf_counter()
    replies = await asyncio.gather(*map(reply, requests))
    return sum(map(len, replies)) / (time.perf_counter() - began), replies


def compare(engines: dict[str, Engine], requests: list[Request], streams: int, turns: int) -> Row:
    speeds: dict[str, list[float]] = {name: [] for name in engines}
    for turn in range(turns + 1):  # The first warms up.
        batch = [requests[(turn * streams + i) % len(requests)] for i in range(streams)]
        replies = []
        for name in reversed(engines) if turn % 2 else engines:
            speed, reply = asyncio.run(run(engines[name], batch))
            speeds[name] += [speed] if turn else []
            replies.append(reply)
        if any(reply != replies[0] for reply in replies):
            raise BenchmarkError("drafts changed a reply")

    off = speeds.pop("off")
    return {"Streams": str(streams), "off": Figure(median(off), ".0f")} | {
        name: Runs([a / b for a, b in zip(each, off, strict=True)], ".3f")
        for name, each in speeds.items()
    }


def asking(question: str) -> Conversation:
    body = {"messages": [{"role": "user", "content": question}]}
    return msgspec.convert(body, ChatHistory).conversation()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.drafter", description=__doc__)
    parser.add_argument("drafter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=Path, default=CORPUS.with_name("gsm8k_test.jsonl"))
    parser.add_argument("--last", type=int, default=119, help="questions that training never saw")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4, 16, 32])
    parser.add_argument("--turns", type=int, default=7, help="or more, to answer 24 questions")
    parser.add_argument("--ways", nargs="+", choices=[*WAYS][1:], default=[*WAYS][1:])
    arguments = parser.parse_args()

    processor, lines = (
        open_processor(arguments.model),
        arguments.questions.read_text("utf-8").splitlines(),
    )
    requests = [
        Request(
            id="",
            prompt=processor.encode_chat(asking(json.loads(line)["question"]), 1024),
            sampling=Sampling(temperature=0),
            max_tokens=128,
            stop_tokens=frozenset(processor.defaults.stop_tokens),
        )
        for line in lines[-arguments.last :]
    ]
    with ExitStack() as stack:
        engines = {}
        for name in ("off", *arguments.ways):
            loads, speculation = WAYS[name]
            engine = open_engine(arguments.model, arguments.drafter if loads else None, speculation)
            engines[name] = stack.enter_context(closing(engine))
        rows = []
        for streams in arguments.streams:
            rows.append(compare(engines, requests, streams, max(arguments.turns, 24 // streams)))
            progress(" ".join(map(str, rows[-1].values())))
    print(markdown("Drafter", "Greedy tokens a second when off, and multiples of that.", rows))


if __name__ == "__main__":
    main()
