"""The step in which a drafter proposes its blocks, and what is made of its results."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from rorqual.backends.layout import PAGE_TOKENS, State
from rorqual.backends.ops import Drafter
from rorqual.backends.step import Anchor, Chunk, DraftBlock, LogitsRequest, Step


def block_step(
    drafter: Drafter,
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


def read_blocks(drafter: Drafter, tokens: ArrayLike, log_odds: ArrayLike) -> list[DraftBlock]:
    temperatures = drafter.markov.temperatures
    drawn, odds = (np.reshape(each, (-1, len(temperatures))) for each in (tokens, log_odds))
    confidences = np.nan_to_num(0.5 + 0.5 * np.tanh(odds / temperatures / 2))
    return list(map(DraftBlock, drawn.tolist(), confidences.tolist()))
