"""Cuts a step into micro-batches, so that every stage has one to work on."""

from dataclasses import replace

from rorqual.backends.step import Chunk, Step

_LEAST_PIECE = 16  # Tokens. A shorter piece of a prompt does not pay for reading the weights again.


def micro_batches(step: Step, count: int) -> list[Step]:
    """Give up to `count` steps of about equal rows, which compute the same if run in order.

    They share no chunk with the step, whose block tables may change once it is launched.
    Placeholders still count the previous step's requests as a whole.
    """
    left = [
        replace(each, pages=tuple(each.pages), window_pages=tuple(each.window_pages))
        for each in reversed(step.chunks)
    ]
    rows, done = sum(len(chunk.tokens) for chunk in left), 0
    batches: list[Step] = []
    while left:
        first, chunks = done, list[Chunk]()
        goal = done - (done - rows) // (count - len(batches))
        while left and done < goal:
            chunk, at = left.pop(), max(goal - done, _LEAST_PIECE)
            # Drafts, which are tentative, stay with the token that they follow.
            if at + _LEAST_PIECE <= len(chunk.tokens) - chunk.tentative and chunk.can_cut(at):
                chunk, rest = chunk.cut(at)
                left.append(rest)
            chunks.append(chunk)
            done += len(chunk.tokens)
        requests = [
            replace(each, row=each.row - first)
            for each in step.logits_requests
            if first <= each.row < done
        ]
        batches.append(Step(chunks, requests))
    batches[0] = replace(step, chunks=batches[0].chunks, logits_requests=batches[0].logits_requests)
    return batches
