"""Drives the step loop by hand, so that a test decides exactly how requests meet."""

import random
import threading
from contextlib import closing
from dataclasses import dataclass, field, replace

from rorqual.backends import opening
from rorqual.backends.step import DraftBlock
from rorqual.core.errors import RorqualError
from rorqual.core.events import Finished, Prefilled, Prefilling, Token
from rorqual.core.options import EngineOptions
from rorqual.core.request import ReasoningBudget, Request, Sampling
from rorqual.engine.cache.block_pool import SnapshotPool
from rorqual.engine.grammar import Grammars
from rorqual.engine.loop import StepLoop
from rorqual.engine.reasoning import ReasoningTracker
from rorqual.engine.sequence import Sequence
from rorqual.engine.speculative import Speculator
from rorqual.engine.speculative.drafter import DrafterRunner
from rorqual.models import load_model
from rorqual.models.dspark import load_drafter
from rorqual.models.loaders.checkpoint import Checkpoint
from rorqual.store.store import Store

CLOSING = [40, 41, 1]  # Of a tiny model's reasoning. The last is its closer.


def open_backend(model, **options):
    network = load_model(Checkpoint.open(str(model)), options.get("lora"))
    drafter = load_drafter(options.get("draft"))
    return closing(opening.open_backend(network, EngineOptions(**options), drafter))


def patient_grammars(vocabulary, vocab_size):
    """Grammars whose masks are never late, so that plans repeat exactly."""
    return closing(Grammars(vocabulary, vocab_size, places=10_000, timeout=600))


def constraint_for(grammars, request):
    opened, _ = grammars.open(request)
    return opened.result()


def random_tokens(count, seed=0, vocab_size=300):
    return random.Random(seed).choices(range(vocab_size), k=count)


def request_for(prompt, max_tokens=8, sampling=None, **fields):
    sampling = sampling or Sampling(seed=7)
    fields = {"id": "test", "logprobs": 3, "keep_logits": True} | fields
    return Request(prompt=prompt, max_tokens=max_tokens, sampling=sampling, **fields)


def budget_of(tokens):
    return ReasoningBudget(tokens=tokens, closings=[CLOSING], closers=[CLOSING[-1:]])


def verify_up_to(most):
    """A policy that asks nothing of the clock."""

    def policy(streams, cost, room):
        counts = []
        for stream in streams:
            counts.append(min(len(stream.survivals), most, room - sum(counts)))
        return counts

    return policy


class EveryRound(DrafterRunner):
    def choose(self, gains, prices):
        return list(gains)


def drafting(policy, phrases=None):
    """A `speculation` that uses the drafter, if there is one, whether or not that pays."""

    def speculation(backend, cache, cost):
        rounds = EveryRound(backend, cost.fixed) if backend.limits.draft_block else None
        return Speculator(cache, Flat(), rounds, policy, phrases)

    return speculation


class Adversary:
    """A back end whose drafter knows the true replies, spoils most blocks, and is always sure.

    It tells requests apart by their seeds.
    """

    def __init__(self, backend, *replies):
        self.backend, self.random = backend, random.Random(0)
        self.limits = replace(backend.limits, draft_block=6)
        self.truths = {each.sequence.request.sampling.seed: each.sequence for each in replies}

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def draft(self, anchors):
        return [DraftBlock(self._spoil(anchor), [1.0] * 6) for anchor in anchors]

    def _spoil(self, anchor):
        truth = self.truths[anchor.sampling.seed]
        tokens = [*truth.tokens[anchor.position + 1 : truth.known], *[2] * 7][:7]
        tokens[self.random.randrange(7)] = self.random.choice([2, self.random.randrange(300)])
        return tokens[:6]


class Flat:
    """Costs by which every draft is worth offering."""

    pause = 0.0

    def after_waiting(self, seconds):
        return self

    def rows(self, count):
        return 1.0

    def attention(self, tokens, context, reads=0):
        return 0.0


@dataclass
class Reply:
    sequence: Sequence
    cached: int | None = None
    scores: tuple[Token, ...] = ()
    tokens: list[Token] = field(
        default_factory=list
    )  # Equal only if their logits are, bit for bit.
    reason: str | None = None

    @property
    def ids(self):
        return [token.id for token in self.tokens]


class Limited:
    """A back end that claims tighter limits, and keeps the steps that it is given."""

    def __init__(self, backend, limits):
        self.backend = backend
        self.limits = replace(backend.limits, **limits)
        self.steps = []

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def launch(self, step):
        self.steps.append(step)
        return self.backend.launch(step)


class Driver:
    """A fresh scheduler with an empty cache. Without a time budget, its plans repeat exactly."""

    def __init__(
        self,
        backend,
        step_seconds=1e9,
        store=None,
        grammars=None,
        speculation=None,
        pieces=None,
        largest_hit=0,
        **limits,
    ):
        self.grammars, self.pieces = grammars, pieces
        limited = Limited(backend, limits)
        self.woken = threading.Event()
        self.loop = StepLoop(
            limited, store or Store(), self.woken.set, step_seconds, speculation, largest_hit
        )
        self.scheduler = self.loop.scheduler
        self.pool, snapshots = self.loop.state.prefix_cache, self.loop.state.snapshot_kinds
        self.window_pool = snapshots[0].pool if snapshots else SnapshotPool(0)
        self.steps = limited.steps
        self.steps.clear()
        self.context = limited.limits.context
        self.replies = {}

    def add(self, request, pictures=()):
        constraint = constraint_for(self.grammars, request) if request.grammar else None
        budget = request.reasoning_budget
        reasoning = budget and ReasoningTracker(budget, self.pieces, 320)  # As tiny models have.
        sequence = Sequence(request, self.context, constraint, pictures, reasoning)
        self.scheduler.add(sequence)
        return self.replies.setdefault(sequence, Reply(sequence))

    def step(self, count=1):
        for _ in range(count):
            for sequence, event in self.loop.step():
                reply = self.replies[sequence]
                assert reply.reason is None, "an event followed the last"
                assert (reply.cached is None) == isinstance(event, Prefilling | Prefilled)
                match event:
                    case Prefilled():
                        reply.cached, reply.scores = event.cached_tokens, event.scores
                    case Token():
                        reply.tokens.append(event)
                    case Finished():
                        reply.reason = event.reason
                    case RorqualError():
                        reply.reason = str(event)

    def run(self, *requests):
        """Until all is served and saved."""
        replies = [self.add(request) for request in requests]
        for _ in range(100_000):
            self.woken.clear()
            self.step()
            if self.loop.idle_timeout is None and not self.loop.transfers.pinned:
                return replies
            self.woken.wait(0.05 if self.loop.idle_timeout is None else self.loop.idle_timeout)
        raise AssertionError("the scheduler makes no progress")

    def drafts(self, source):
        return next(each for each in self.loop.stats().drafts if each.source == source)

    @property
    def computed(self):
        return sum(len(chunk.tokens) for step in self.steps for chunk in step.chunks)


def alone(backend, request, **limits):
    """One cold request served alone: what every other way of serving it must equal."""
    return Driver(backend, **limits).run(request)[0]
