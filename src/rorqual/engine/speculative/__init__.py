"""Speculation: where drafts come from, and which of them a step verifies."""

from collections import Counter, abc
from dataclasses import dataclass, field, replace

from rorqual.core.service import DraftStats
from rorqual.engine.cache.manager import CacheManager
from rorqual.engine.cache.prefix_cache import common_prefix
from rorqual.engine.cost import CostModel
from rorqual.engine.sequence import Sequence
from rorqual.engine.speculative.drafter import DrafterRunner
from rorqual.engine.speculative.guess import Calibration, Guess
from rorqual.engine.speculative.lookup import NgramLookup, Replies
from rorqual.engine.speculative.phrases import LONGEST_CONTEXT, PhraseTable
from rorqual.engine.speculative.policy import DraftCosts, Policy, Stream, most_tokens_a_second

_LULL = 16  # Tokens without a forced one, after which steps stop waiting for the grammar.
_PRICED_EVERY = 32  # Tokens. Costs change slowly, and pricing takes time from the kernels' threads.


@dataclass(frozen=True, slots=True)
class _Offer:
    """Drafts for one sequence, of which a grammar forces the first `forced`."""

    source: str = "grammar"
    tokens: abc.Sequence[int] = ()
    survivals: abc.Sequence[float] = ()
    forced: int = 0


_NOTHING = _Offer()


@dataclass(slots=True)
class _Follower:
    lookup: NgramLookup
    calibrations: dict[str, Calibration]
    forces_until: int  # Its grammar is expected to force more tokens before this position.
    phrases: PhraseTable | None  # If they serve its tenant.
    guesses: dict[str, Guess | None] = field(default_factory=dict)  # The latest of each source.


class Speculator:
    """Gathers drafts from every source, and chooses among them: the scheduler's `Drafts`."""

    def __init__(
        self,
        cache: CacheManager,
        cost: CostModel,
        drafter: DrafterRunner | None = None,
        policy: Policy = most_tokens_a_second,
        phrases: PhraseTable | None = None,
    ) -> None:
        self._cache, self._phrases = cache, phrases
        self._cost, self._drafter, self._policy = cost, drafter, policy
        self.replies = Replies()
        self._followers: dict[Sequence, _Follower] = {}
        self._calibrations = {source: Calibration() for source in ("lookup", "phrases", "drafter")}
        self._verifying: list[tuple[Sequence, int, _Offer, int]] = []
        self._priced: tuple[tuple[int, int], DraftCosts] | None = None
        sources = ["lookup", "grammar", *["phrases"] * bool(phrases), *["drafter"] * bool(drafter)]
        self._counts: dict[str, Counter[str]] = {source: Counter() for source in sources}

    def look_ahead(self, streams: list[Sequence], room: int) -> bool:
        """Look drafts up, and say whether some are likely once the tokens being sampled are known.

        If not, the next step need not wait for them.
        """
        if not streams or not room:
            return False
        if any(
            each.constraint and each.known < self._follow(each).forces_until for each in streams
        ):
            return True
        costs = self._costs(streams)
        if self._drafter and self._drafter.is_due(streams, costs):
            return True
        ahead = [self._look_up(each, costs).survivals[each.awaits_token :] for each in streams]
        asked = map(Stream, (each.computed for each in streams), ahead)
        return any(ahead) and any(self._policy(list(asked), self._cost, room))

    def propose(self, streams: list[Sequence], room: int, spare: int) -> dict[Sequence, list[int]]:
        ready = [each for each in streams if not each.awaits_token and each.most_drafts]
        if not ready or not room:
            return {}
        costs = self._costs(streams)
        offers = {each: self._look_up(each, costs) for each in ready}
        cost, before = self._cost, self.drafting_seconds
        if self._drafter and len(ready) == sum(each.most_drafts > 0 for each in streams):
            self._improve(offers, self._drafter, costs, spare)
        if drafting := self.drafting_seconds - before:
            cost = cost.after_waiting(drafting)

        survivals = {each: offers[each].survivals[: each.most_drafts] for each in ready}
        asked = [Stream(each.computed, survivals.get(each, ())) for each in streams]
        drafts = {}
        for each, wanted in zip(streams, self._policy(asked, cost, room), strict=True):
            if offer := offers.get(each):
                self._count("drafted", offer, len(offer.tokens))
            if offer and (count := wanted and self._reserve(each, wanted, spare)):
                drafts[each] = list(offer.tokens[:count])
                self._verifying.append((each, each.known, offer, count))
        return drafts

    def settled(self, seconds: float) -> None:
        """Count the drafts that a step has verified, now that its tokens are known."""
        if self._drafter:
            self._drafter.step_took(seconds)
        waiting = []
        for entry in self._verifying:
            sequence, position, offer, count = entry
            if sampled := sequence.tokens[position : min(sequence.known, position + count)]:
                self._count("verified", offer, count)
                self._count("accepted", offer, common_prefix(sampled, offer.tokens))
            elif not sequence.finished:
                waiting.append(entry)
        self._verifying = waiting

    def leaves(self, sequence: Sequence) -> None:
        self._followers.pop(sequence, None)
        self._priced = None
        start = len(sequence.request.prompt)
        if sequence.finished and sequence.known > start + 2:
            self.replies.add(sequence.request.scope, sequence.tokens[start : sequence.known])

    def erase(self, selects: abc.Callable[[str], bool]) -> None:
        self.replies.erase(selects)
        if self._phrases:
            self._phrases.erase(selects)

    @property
    def drafting_seconds(self) -> float:
        return self._drafter.spent if self._drafter else 0

    def stats(self) -> tuple[DraftStats, ...]:
        return tuple(DraftStats(source=name, **counts) for name, counts in self._counts.items())

    def _costs(self, streams: list[Sequence]) -> DraftCosts:
        batch = len(streams), streams[0].computed // _PRICED_EVERY
        if not self._priced or self._priced[0] != batch:
            self._priced = batch, DraftCosts.of([each.computed for each in streams], self._cost)
        return self._priced[1]

    def _reserve(self, sequence: Sequence, drafts: int, spare: int) -> int:
        """Find pages for up to so many drafts, and return for how many."""
        following = sequence.computed + 1
        return self._cache.reserve(sequence, following + drafts, spare) - following

    def _look_up(self, sequence: Sequence, costs: DraftCosts) -> _Offer:
        follower, known, scope = self._follow(sequence), sequence.known, sequence.request.scope
        if (lookup := follower.lookup).is_due(known, costs.draft):
            lookup.extend(sequence.ids(lookup.length, known))
            self._replace(sequence, "lookup", lookup.guess(self.replies.of(scope)))
            self._replace(sequence, "phrases", self._with_phrases(sequence, costs.draft))
        if lookup.length != known:
            return self._offer(sequence, None, costs.draft)
        found, pooled = follower.guesses["lookup"], follower.guesses["phrases"]
        offer = self._offer(sequence, pooled or found, costs.draft)
        if pooled and found and offer.tokens == found.tokens[: len(offer.tokens)]:
            return replace(offer, source="lookup")  # Phrases get credit only for what they add.
        return offer

    def _with_phrases(self, sequence: Sequence, least: float) -> Guess | None:
        follower, known = self._followers[sequence], sequence.known
        if not follower.phrases:
            return None
        guess, chance = follower.guesses["lookup"], follower.calibrations["lookup"].chance
        found = zip(guess.tokens, map(chance, guess.claims), strict=True) if guess else ()
        recent = sequence.ids(max(known - LONGEST_CONTEXT, 0), known)
        return follower.phrases.guess(recent, known, found, least)

    def _improve(
        self,
        offers: dict[Sequence, _Offer],
        drafter: DrafterRunner,
        costs: DraftCosts,
        spare: int,
    ) -> None:
        gains = {sequence: costs.gain(offer.survivals) for sequence, offer in offers.items()}
        masks = drafter.block - 1
        chosen = [
            each
            for each in drafter.choose(gains, costs)
            if self._reserve(each, masks, spare) == masks
        ]
        for sequence, guess in zip(
            chosen, drafter.run(chosen, self._cache) if chosen else (), strict=True
        ):
            self._replace(sequence, "drafter", guess)
            offer = self._offer(sequence, guess, 0)
            drafter.note(list(offer.survivals))
            if costs.gain(offer.survivals) >= gains[sequence]:
                offers[sequence] = offer

    def _follow(self, sequence: Sequence) -> _Follower:
        if sequence not in self._followers:
            own = {name: Calibration(common) for name, common in self._calibrations.items()}
            served = self._phrases and self._phrases.serves(sequence.request.scope.tenant)
            self._followers[sequence] = _Follower(
                NgramLookup(sequence.known),
                own,
                sequence.known + _LULL,
                self._phrases if served else None,
            )
        return self._followers[sequence]

    def _replace(self, sequence: Sequence, source: str, guess: Guess | None) -> None:
        follower = self._followers[sequence]
        if old := follower.guesses.get(source):
            end = min(old.position + len(old.tokens), sequence.known)
            follower.calibrations[source].learn(old, sequence.tokens[old.position : end])
        follower.guesses[source] = guess

    def _offer(self, sequence: Sequence, guess: Guess | None, least: float) -> _Offer:
        """What the grammar forces, and as much of the guess as has a chance above `least`."""
        forced = sequence.constraint.forced() if sequence.constraint else []
        if not (forced or guess):
            return _NOTHING
        survivals = [1.0] * len(forced)
        if forced:
            self._followers[sequence].forces_until = sequence.known + len(forced) + _LULL
        if not (guess and guess.tokens) or guess.tokens[: len(forced)] != forced:
            return _Offer("grammar", forced, survivals, len(forced))
        calibration, survival = self._followers[sequence].calibrations[guess.source], 1.0
        for claim in guess.claims[len(forced) :]:
            if (survival := survival * calibration.chance(claim)) <= least:
                break
            survivals.append(survival)
        if sequence.constraint and not forced and not sequence.constraint.allows(guess.tokens[0]):
            return _NOTHING
        return _Offer(guess.source, guess.tokens[: len(survivals)], survivals, len(forced))

    def _count(self, what: str, offer: _Offer, tokens: int) -> None:
        self._counts["grammar"][what] += (forced := min(tokens, offer.forced))
        self._counts[offer.source][what] += tokens - forced
