"""SmolVLM on photographs: agreement with transformers, and the time to the first token."""

import argparse
import asyncio
import base64
import io
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import distribution
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.quality import Floats, kl, log_softmax
from benchmarks.report import Figure, Row, Runs, markdown
from benchmarks.server import Server, serve
from benchmarks.tools import BenchmarkError, progress
from rorqual.core.errors import RorqualError
from rorqual.core.events import Token
from rorqual.core.options import EngineOptions, StoreOptions
from rorqual.frontend.pipeline import Pipeline
from rorqual.frontend.settings import Settings
from rorqual.loading import open_pipeline
from rorqual.server.chat_completions.request import ChatHistory
from rorqual.server.parsing import convert
from rorqual.tools.bench.workloads import Workload

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURES = ("astronaut.png", "rocket.jpg", "page.png")  # Of those that scikit-image installs.
DESCRIBE, ANOTHER = "Describe this picture in detail.", "Which colours does it have?"
REPLY_TOKENS = 64
CHAT = "/v1/chat/completions"


def photograph(name: str) -> bytes:
    return Path(distribution("scikit-image").locate_file(f"skimage/data/{name}")).read_bytes()


@dataclass(frozen=True)
class Question:
    file: bytes = field(repr=False)
    text: str = DESCRIBE
    detail: str = "auto"

    @property
    def messages(self) -> list[dict[str, object]]:
        url = f"data:image/png;base64,{base64.b64encode(self.file).decode()}"
        image = {"type": "image_url", "image_url": {"url": url, "detail": self.detail}}
        return [{"role": "user", "content": [image, {"type": "text", "text": self.text}]}]


@dataclass(frozen=True)
class Answer:
    prompt: Sequence[int]
    tokens: list[int]
    logits: Floats  # From which each token was taken.

    @classmethod
    def of(cls, pipeline: Pipeline, question: Question, length: int = REPLY_TOKENS) -> "Answer":
        chat = convert({"messages": question.messages}, ChatHistory).conversation()
        settings = Settings.of(temperature=0, max_tokens=length, ignore_eos=True)
        [reply] = pipeline.prepare("answer", [chat], settings).replies

        async def generate() -> list[Token]:
            events = pipeline.service.generate(replace(reply.request, keep_logits=True))
            return [event async for event in events if isinstance(event, Token)]

        tokens = asyncio.run(generate())
        logits = np.stack([np.frombuffer(token.logits, np.float32) for token in tokens])
        return cls(reply.request.prompt, [token.id for token in tokens], logits)


class Transformers:
    def __init__(self, model: str | Path, dtype: str = "float32") -> None:
        self._processor = transformers.AutoProcessor.from_pretrained(model)
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
        self._model.requires_grad_(False)
        self._rows: dict[Question, object] = {}

    def first_token(self, question: Question) -> int:
        """All the way from the file, as a server must go."""
        outputs = self._model(**self._inputs(question), logits_to_keep=1)
        self._rows[question] = outputs.image_outputs
        return int(outputs.logits.argmax())

    def logits(self, question: Question, answer: Answer) -> Floats:
        """At each place of the answer, given its tokens so far."""
        if self._inputs(question)["input_ids"][0].tolist() != list(answer.prompt):
            raise BenchmarkError("transformers makes other tokens of the prompt")
        if question not in self._rows:
            self.first_token(question)
        outputs = self._model(
            torch.tensor([[*answer.prompt, *answer.tokens[:-1]]]),
            mm_encoder_outputs={"image": self._rows[question]},
            logits_to_keep=len(answer.tokens),
        )
        return outputs.logits[0].numpy()

    def _inputs(self, question: Question) -> dict[str, object]:
        content = [{"type": "image"}, {"type": "text", "text": question.text}]
        messages = [{"role": "user", "content": content}]
        return self._processor(
            text=self._processor.apply_chat_template(messages, add_generation_prompt=True),
            images=[[Image.open(io.BytesIO(question.file))]],
            do_image_splitting=question.detail != "low",
            return_tensors="pt",
        )


def divergence(reference: Floats, other: Floats) -> float:
    return float(kl(log_softmax(reference), log_softmax(other)).mean())


def timed(action: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def quickest_dtype() -> str:
    """bfloat16 is several times quicker or slower than float32, by the CPU."""

    def seconds(dtype: str) -> float:
        matrix = torch.randn(512, 512).to(getattr(torch, dtype))
        return min(timed(torch.nn.functional.linear, matrix, matrix) for _ in range(3))

    return min(("float32", "bfloat16"), key=seconds)


def ask(server: Server, question: Question, salt: str, encodes: int) -> float:
    """Seconds to a reply of one token."""
    counter = 'rorqual_images_total{outcome="encoded"}'
    body = {"messages": question.messages, "max_tokens": 1, "cache_salt": salt}
    before, seconds = server.metric(counter), timed(server.post, CHAT, body)
    if (encoded := server.metric(counter) - before) != encodes:
        raise BenchmarkError(f"{encoded:g} images were encoded, not {encodes}")
    return seconds


def longest_gap(server: Server, question: Question) -> float:
    """In a stream that runs while another request's picture is encoded and answered."""

    async def run() -> float:
        asking = asyncio.create_task(asyncio.to_thread(ask, server, question, "gap", 1))
        gaps = []
        while not asking.done():
            arrivals = await server.stream(Workload(prompt=16, generated=200, streams=1))
            gaps += [later - earlier for (earlier, _), (later, _) in pairwise(arrivals)]
        await asking
        return max(gaps)

    return asyncio.run(run())


def speed(
    model: str, questions: dict[str, Question], peer: Transformers, threads: int, runs: int
) -> tuple[str, dict]:
    """A caption, and seconds by picture and step. The two take turns, as a host's speed drifts."""
    seconds = defaultdict(list)
    salts = [os.urandom(8).hex() for _ in range(runs)]
    with tempfile.TemporaryDirectory() as cache:
        options = ["--threads", str(threads), "--store", f"{cache}/store"]
        with serve(model, options, Path(cache)) as server:
            first = next(iter(questions.values()))
            ask(server, replace(first, detail="low"), "warm", 1)
            peer.first_token(replace(first, detail="low"))
            for salt in salts:
                for name, question in questions.items():
                    seconds[name, "new"].append(ask(server, question, salt, 1))
                    again = replace(question, text=ANOTHER)
                    seconds[name, "again"].append(ask(server, again, salt, 0))
                    seconds[name, "peer"].append(timed(peer.first_token, question))
                    ours, theirs = seconds[name, "new"][-1], seconds[name, "peer"][-1]
                    progress(f"{name}: Rorqual {ours:.2f} s, transformers {theirs:.2f} s")
            body = {"messages": first.messages, "cache_salt": salts[0]}
            resent = median(timed(server.post, "/tokenize", body) for _ in range(21))
            gap = longest_gap(server, first)
        with serve(model, options, Path(cache)) as server:
            for salt in salts:
                for name, question in questions.items():
                    later = replace(question, text="Where was it taken?")
                    seconds[name, "restart"].append(ask(server, later, salt, 0))
    caption = (
        f"Rorqual ran with {server.summary.partition(' with ')[2].partition(', context')[0]}. "
        f"A stream beside a new picture waited {gap * 1e3:.0f} ms at most for a token. Tokenising "
        f"a request with a known picture of {len(first.file) >> 10} KiB took {resent * 1e3:.1f} ms."
    )
    return caption, seconds


def agreement(
    model: str, questions: dict[str, Question], reference: Transformers, options: EngineOptions
) -> Row:
    ours, theirs = [], []
    with open_pipeline(model, options, store_options=StoreOptions(locations=())) as pipeline:
        for name, question in questions.items():
            answer = Answer.of(pipeline, question)
            progress(
                f"{options.weights}, {name}: {pipeline.processor.tokenizer.decode(answer.tokens)}"
            )
            ours.append(answer.logits)
            theirs.append(reference.logits(question, answer))
    got, wanted = np.concatenate(ours), np.concatenate(theirs)
    return {
        "Weights": options.weights,
        "Mean KL": Figure(divergence(wanted, got), ".2g"),
        "Same likeliest token": f"{(got.argmax(1) == wanted.argmax(1)).sum()} of {len(got)}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vision", description=__doc__)
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--pictures", nargs="+", default=PICTURES, help="of scikit-image's")
    parser.add_argument("--weights", nargs="*", default=["stored", "q8"], help="to compare")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=7)
    arguments = parser.parse_args()
    model, threads = arguments.model, arguments.threads
    questions = {name: Question(photograph(name)) for name in arguments.pictures}
    torch.set_num_threads(threads)
    peer = Transformers(model, dtype := quickest_dtype())
    caption, seconds = speed(model, questions, peer, threads, arguments.runs)
    rows: list[Row] = []
    for name, question in questions.items():
        theirs = seconds[name, "peer"]
        rows.append(
            {
                "Picture": "{}, {}x{}".format(name, *Image.open(io.BytesIO(question.file)).size),
                f"transformers, {dtype}": Runs(theirs, ".1f"),
                "Rorqual": Runs(seconds[name, "new"], ".1f"),
                "Times as fast": Figure(median(theirs) / median(seconds[name, "new"]), ".2f"),
                "A second question": Runs(seconds[name, "again"], ".3f"),
                "A third, after a restart": Runs(seconds[name, "restart"], ".3f"),
            }
        )
    print(markdown("Seconds to the first token", caption, rows), flush=True)

    reference = peer if dtype == "float32" else Transformers(model)
    formats = [EngineOptions(threads=threads, weights=each) for each in arguments.weights]
    if rows := [agreement(model, questions, reference, options) for options in formats]:
        caption = f"With transformers in float32, over {REPLY_TOKENS} tokens of each description."
        print(markdown("Agreement", caption, rows))


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, RorqualError) as error:
        sys.exit(f"error: {error}")
