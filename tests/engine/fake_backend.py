"""A back end whose KV is a hash of all tokens so far, so that any wrong page changes the reply."""

import pickle
import random

from rorqual.backends.step import MOST_TENTATIVE, DraftBlock, Limits, PartInfo, StepOutput
from rorqual.core.events import Token

VOCAB_SIZE = 4
WINDOW_LAYERS = 3


def choose(state, sampling, history):
    """Depends on all that a real draw does."""
    return hash((state, sampling.seed, sampling.choice, tuple(history))) % VOCAB_SIZE


def state_of(tokens):
    state = 0
    for token in tokens:
        state = hash((state, token))
    return state


def expected_ids(request, context, pictures=()):
    tokens = [*request.prompt, *request.output]
    rows = {at: row for each in pictures for at, row in zip(each.positions, each.rows, strict=True)}
    while len(tokens) < min(len(request.prompt) + request.max_tokens, context):
        if len(tokens) > len(request.prompt) and tokens[-1] in request.stop_tokens:
            break
        history = tokens[:-1] if request.sampling.penalises else ()
        state = state_of(rows.get(at, token) for at, token in enumerate(tokens))
        tokens.append(choose(state, request.sampling, history))
    return tokens[len(request.prompt) + len(request.output) :]


class FakeBackend:
    """With a window, a token's window state is its hash and how many of its layers are exact.

    With a block, its drafter knows the truth but for penalties, and lies in some share of cases.
    Under replay, its decoder's windows tell where they began. An image's row is one number.
    With states, a recurrent block holds the hash of the tokens before its position.
    """

    numerics_id = summary = "fake"

    def __init__(
        self,
        pages=1000,
        page_tokens=4,
        step_tokens=64,
        step_logits=16,
        rates=(1, 0.1),
        *,
        window=0,
        window_pages=0,
        block=0,
        lies=0.0,
        replayed=0,
        approximate=False,
        states=0,
    ):
        self.limits = Limits(
            pages=pages,
            page_tokens=page_tokens,
            step_tokens=step_tokens,
            step_logits=step_logits,
            window_pages=window_pages,
            recurrent_blocks=states,
            window_back=max(window - 1, 0),
            window_reach=max(window - 1, 0) * (WINDOW_LAYERS - 1),
            draft_block=block,
            replayed=replayed,
            approximate=approximate,
        )
        self.parts = {"kv": PartInfo("fake", 1 << 20)}
        if window:
            self.parts["window"] = PartInfo("fake window", 1)
        if states:
            self.parts["recurrent"] = PartInfo("fake recurrent", 1)
        self.block_bytes = dict.fromkeys(self.parts, 1)
        self.states, self.logs = [None] * states, [None] * states
        self.rates = rates  # Seconds for a step, and for each token.
        self.memory = [[None] * page_tokens for _ in range(pages)]
        self.window_memory = [[None] * page_tokens for _ in range(window_pages)]
        self.late_memory = [[None] * page_tokens for _ in range(window_pages)]
        self.previous = []
        self.lies, self.random, self.blocks = lies, random.Random(0), 0

    def launch(self, step):
        for memory, copies in (self.memory, step.copies), (self.window_memory, step.window_copies):
            for source, target in copies:
                memory[target] = memory[source].copy()
        for source, target in step.recurrent_copies:
            self.states[target], self.logs[target] = self.states[source], None
        states, late, written = [], [], set()
        for chunk in step.chunks:
            for position, token in enumerate(chunk.tokens, chunk.start):
                state = self._context(chunk.pages, position)
                drawn = self.previous[~token].id if token < 0 else token
                states.append(hash((state, chunk.embeddings.get(position - chunk.start, drawn))))
                exact = self._slide(chunk, position, states[-1], written) or self.limits.approximate
                late.append(position >= chunk.decoder_start)
                if self.limits.replayed and late[-1]:
                    assert exact, "the decoder was given a token from a window that was cut short"
                    self._replay(chunk, position, states[-1], written)
                if position >= chunk.kept:
                    assert exact, "a token was computed from a window that was cut short"
                    self._write(self.memory, chunk.pages, position, (state, states[-1]), written)
            if self.states:
                self._recur(chunk, states[-len(chunk.tokens) :], written)
        for chunk in step.chunks:  # A real step reads after all its writes.
            self._context(chunk.pages, chunk.start + len(chunk.tokens))
            self._window(chunk, chunk.start)
        assert 0 < len(states) <= self.limits.step_tokens
        assert len(step.logits_requests) <= self.limits.step_logits
        assert all(late[read.row] for read in step.logits_requests)
        assert [read.row for read in step.logits_requests] == sorted(
            {read.row for read in step.logits_requests}
        )

        tokens = [token for chunk in step.chunks for token in chunk.tokens]
        self.previous = [self._read(r, states[r.row], tokens) for r in step.logits_requests]
        return Done(StepOutput(self.previous, self.rates[0] + self.rates[1] * len(states)))

    def draft(self, anchors):
        self.blocks += len(anchors)
        return [self._block(anchor) for anchor in anchors]

    def export_pages(self, pages, part="kv"):
        memory = self._memory_of(part)
        size = 32 * self.limits.page_tokens
        return [b"".join(pickle.dumps(memory[page]).ljust(64 + size) for page in pages)]

    def import_pages(self, pages, sections, part="kv"):
        memory, [data] = self._memory_of(part), sections
        for i, page in enumerate(pages):
            memory[page] = pickle.loads(data[i * len(data) // len(pages) :])

    def close(self):
        pass

    def _memory_of(self, part):
        return {"window": self.window_memory, "recurrent": self.states}.get(part, self.memory)

    def _recur(self, chunk, after, written):
        """Advance a state as the kernels do, and check it against the hashes in the pages."""
        block, end = chunk.recurrent_block, chunk.start + len(chunk.tokens)
        for each in (block, *chunk.snapshots.values()):
            assert ("recurrent", each) not in written, "two sequences write one state"
            written.add(("recurrent", each))
        assert chunk.tentative <= MOST_TENTATIVE
        assert all(chunk.start < position <= end for position in chunk.snapshots)
        stands = chunk.start - chunk.pending
        hashes = [self.states[block] if stands else 0, *(self.logs[block] or ())[: chunk.pending]]
        assert hashes == [self._context(chunk.pages, n) for n in range(stands, chunk.start + 1)]
        hashes += after
        for position, snapshot in chunk.snapshots.items():
            self.states[snapshot] = hashes[position - stands]
        self.states[block], *self.logs[block] = hashes[end - chunk.tentative - stands :]

    def _at(self, memory, pages, position):
        page, slot = divmod(position, self.limits.page_tokens)
        assert pages[page] >= 0, "a page that was given up is in use"
        return memory[pages[page]][slot]

    def _write(self, memory, pages, position, value, written):
        page, slot = divmod(position, self.limits.page_tokens)
        place = (id(memory), pages[page], slot)
        assert place not in written, "two sequences write one slot"
        written.add(place)
        memory[pages[page]][slot] = value

    def _context(self, pages, length):
        """Reads the whole context, as attention does, and checks that it is one chain."""
        state = 0
        for position in range(length):
            before, after = self._at(self.memory, pages, position)
            assert before == state, "a page holds another sequence's tokens"
            state = after
        return state

    def _window(self, chunk, position):
        """The fewest exact layers among the earlier tokens that this one sees."""
        first = max(position - self.limits.window_back, 0)
        depths = [0] if first < chunk.attention_start else [WINDOW_LAYERS]
        for earlier in range(max(first, chunk.attention_start), position):
            state, depth = self._at(self.window_memory, chunk.window_pages, earlier)
            assert state == self._at(self.memory, chunk.pages, earlier)[1], "a wrong window page"
            depths.append(depth)
        return min(depths)

    def _slide(self, chunk, position, state, written):
        if not self.window_memory:
            return True
        depth = self._window(chunk, position)
        value = (state, min(depth + 1, WINDOW_LAYERS))
        self._write(self.window_memory, chunk.window_pages, position, value, written)
        return depth == WINDOW_LAYERS

    def _replay(self, chunk, position, state, written):
        for earlier in range(
            max(position - self.limits.window_back, chunk.decoder_start), position
        ):
            own = (chunk.decoder_start, self._at(self.memory, chunk.pages, earlier)[1])
            assert self._at(self.late_memory, chunk.window_pages, earlier) == own
        value = (chunk.decoder_start, state)
        self._write(self.late_memory, chunk.window_pages, position, value, written)

    def _block(self, anchor):
        block = self.limits.draft_block
        assert len(anchor.pages) * self.limits.page_tokens >= anchor.position + block
        state, tokens = self._context(anchor.pages, anchor.position), [anchor.token]
        for _ in range(block):
            state = hash((state, tokens[-1]))
            lie = self.random.random() < self.lies
            tokens.append((choose(state, anchor.sampling, ()) + lie) % VOCAB_SIZE)
        return DraftBlock(tokens[1:], [0.95] * block)

    def _read(self, read, state, tokens):
        drafts = tokens[read.row - read.drafts : read.row] if read.sampling.penalises else ()
        drawn = choose(state, read.sampling, [*read.history, *drafts])
        return Token(drawn if read.token is None else read.token, logprob=state)


class Done:
    def __init__(self, outcome):
        self.outcome = outcome

    def allow(self, masks):
        assert len(masks) == len(self.outcome.tokens)

    def wait(self):
        return self.outcome
