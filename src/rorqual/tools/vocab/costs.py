"""What a generated, a computed and a cached token cost on this machine."""

import asyncio
import math
import random
import time
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Self

from rorqual.core.errors import StartupError
from rorqual.core.events import Token
from rorqual.core.options import EngineOptions
from rorqual.core.request import Request, Sampling
from rorqual.engine import Engine
from rorqual.models import load_generator
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.tools.vocab.traffic import Usage
from rorqual.train.progress import Progress

_SHORT, _LONG, _REPLY = 16, 1024, 48  # Tokens.
_RUNS = 3  # The fastest counts.


@dataclass(frozen=True, slots=True)
class Costs:
    """The seconds that one more token adds to a request."""

    generated: float
    computed: float
    cached: float  # Mostly the attention that a reply pays to it.

    def of(self, usage: Usage) -> float:
        prompts = self.computed * usage.computed + self.cached * usage.cached
        return prompts + self.generated * usage.generated

    @classmethod
    def parse(cls, milliseconds: str) -> Self:
        try:
            generated, computed, cached = map(float, milliseconds.split(","))
        except ValueError:
            generated = computed = cached = math.nan
        if not (generated > 0 and all(0 <= x < math.inf for x in (generated, computed, cached))):
            raise StartupError(
                "costs takes the milliseconds of a generated, a computed and a cached token, "
                f"such as 8,1,0.05, not {milliseconds!r}"
            )
        return cls(generated / 1000, computed / 1000, cached / 1000)

    @classmethod
    def measure(cls, checkpoint: Checkpoint, options: EngineOptions) -> Self:
        """Time one stream without drafts: a long prompt, then replies to it and to a short one."""
        model = load_generator(checkpoint, options.lora)
        with closing(Engine.open(model, replace(options, draft="off"))) as engine:
            length = min(_LONG, engine.info.max_context - _REPLY - 1)
            if length < 2 * _SHORT:
                raise StartupError("the context is too short to time tokens in; give --costs")
            progress, runs = Progress("timing", _RUNS), []
            for _ in range(_RUNS):
                prompt = random.choices(range(model.vocab_size), k=length)
                prefill, after_long = asyncio.run(_time(engine, prompt))
                runs.append((prefill, after_long, asyncio.run(_time(engine, prompt[:_SHORT]))[1]))
                progress.advance()
        prefill, after_long, after_short = map(min, zip(*runs, strict=True))
        attention = max(after_long - after_short, 0) / (length - _SHORT)
        return cls(after_short / _REPLY, prefill / length, attention)


@dataclass(frozen=True, slots=True)
class Pricing:
    """Where costs come from: the operator, or else a timing with these options."""

    options: EngineOptions
    given: Costs | None = None

    def of(self, model: str) -> Costs:
        return self.given or Costs.measure(Checkpoint.open(model), self.options)


async def _time(engine: Engine, prompt: list[int]) -> tuple[float, float]:
    """Give the seconds until a reply's first token, and those of the rest."""
    greedy, began = Sampling(temperature=0), time.perf_counter()
    events = engine.generate(Request(id="", prompt=prompt, sampling=greedy, max_tokens=_REPLY + 1))
    times = [time.perf_counter() async for event in events if isinstance(event, Token)]
    return times[0] - began, times[-1] - times[0]
