"""The steps in which a drafter proposes its tokens, and what is made of their results."""

import math
from collections.abc import Callable, Sequence
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from rorqual.backends.layout import PAGE_TOKENS, State
from rorqual.backends.ops import BlockDrafter, Drafter, KnowsFrequentTokens
from rorqual.backends.step import Anchor, Chunk, DraftBlock, LogitsRequest, Step
from rorqual.core.events import Token

_MTP_DRAFTS = 3
_LEAST_CHANCE = 0.2  # That all drafts so far are right. Below it, a further pass is not worth it.
# Tokenizers number their tokens roughly by frequency, so the lowest ids stand in for a list.
_FREQUENT_SHARE, _LEAST_FREQUENT = 1 / 8, 4096


class SmallVocabulary:
    """The tokens that a drafter scores: the frequent ones, and each request's own.

    No request's tokens count for another, whose timing would tell of them.
    """

    def __init__(self, drafter: Drafter, size: int) -> None:
        listed = drafter.frequent_tokens if isinstance(drafter, KnowsFrequentTokens) else None
        lowest = slice(max(int(_FREQUENT_SHARE * size), _LEAST_FREQUENT))
        self.frequent = np.zeros(size, np.bool_)
        self.frequent[listed or lowest] = True

    def of(self, anchor: Anchor) -> NDArray[np.bool_]:
        """Say for each token whether it may be drafted."""
        scored = self.frequent.copy()
        scored[[anchor.token, *anchor.recent, *anchor.sampling.logit_bias]] = True
        return scored


def block_size(drafter: Drafter) -> int:
    """Give the most tokens that a drafter proposes at once."""
    return len(drafter.markov.temperatures) if isinstance(drafter, BlockDrafter) else _MTP_DRAFTS


def draft_in_turn(
    anchors: Sequence[Anchor],
    drafts_from: Callable[[list[int]], int],
    run: Callable[[Step, list[Anchor]], list[Token]],
) -> list[DraftBlock]:
    """Run a drafter once for each draft. A draft's confidence is the probability that it had."""
    blocks = [DraftBlock([], []) for _ in anchors]
    starts = [drafts_from(each.pages[: each.position // PAGE_TOKENS]) for each in anchors]
    going = list(zip(anchors, starts, blocks, strict=True))
    for depth in range(_MTP_DRAFTS):
        step = Step()
        for row, (anchor, start, block) in enumerate(going):
            chunk = Chunk(
                block.tokens[-1:] or [anchor.token], anchor.position + depth, anchor.pages
            )
            chunk.attention_start, chunk.bidirectional = start, True
            lagging = chunk.start - anchor.rope_lag
            chunk.rope_positions = [(lagging, lagging, lagging)]
            step.chunks.append(chunk)
            step.logits_requests.append(LogitsRequest(row, anchor.sampling, logprobs=0))
        tokens = run(step, [anchor for anchor, _, _ in going])
        for (_, _, block), token in zip(going, tokens, strict=True):
            block.tokens.append(token.id)
            block.confidences.append(_or_zero(math.exp(token.logprob or 0)))
        if not (going := [g for g in going if math.prod(g[2].confidences) >= _LEAST_CHANCE]):
            break
    return blocks


def block_step(
    drafter: BlockDrafter,
    states: Sequence[State],
    anchors: Sequence[Anchor],
    drafts_from: Callable[[list[int]], int],
) -> Step:
    """Make the step that runs one block for each anchor.

    A block's keys go where the context of its positions will, which overwrites them.
    `drafts_from` gives the position after the last of some pages that lacks the drafter's context.
    """
    step, block = Step(), len(drafter.markov.temperatures)
    for anchor in anchors:
        position, pages = anchor.position, anchor.pages
        tokens = [anchor.token, *[drafter.mask_token] * (block - 1)]
        chunk = Chunk(tokens, position, pages, anchor.window_pages, bidirectional=True)
        if any(state.window for state in states):
            chunk.attention_start = anchor.attention_start
        else:
            chunk.attention_start = drafts_from(pages[: position // PAGE_TOKENS])
        step.chunks.append(chunk)
        first = len(step.logits_requests)
        step.logits_requests += [LogitsRequest(first + k, anchor.sampling) for k in range(block)]
    return step


def read_blocks(
    drafter: BlockDrafter, tokens: list[int], log_odds: Sequence[float]
) -> list[DraftBlock]:
    """Cut a pass's results, which have one block after another, into blocks."""
    block = len(temperatures := drafter.markov.temperatures)
    pairs = zip(log_odds, cycle(temperatures))
    chances = [_or_zero(0.5 + 0.5 * math.tanh(odds / each / 2)) for odds, each in pairs]
    starts = range(0, len(tokens), block)
    return [DraftBlock(tokens[at : at + block], chances[at : at + block]) for at in starts]


def _or_zero(chance: float) -> float:
    return 0.0 if math.isnan(chance) else chance
