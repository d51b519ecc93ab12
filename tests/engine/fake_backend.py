"""A back end whose KV is a hash of all tokens so far, so that any wrong page changes the reply."""

from rorqual.backends.step import Limits, Outcome
from rorqual.events import Token

VOCAB_SIZE = 4


def choose(state, sampling, history):
    """Depends on all that a real draw does."""
    return hash((state, sampling.seed, sampling.choice, tuple(history))) % VOCAB_SIZE


def state_of(tokens):
    state = 0
    for token in tokens:
        state = hash((state, token))
    return state


def expected_ids(request, context):
    tokens = [*request.prompt, *request.output]
    while len(tokens) < min(len(request.prompt) + request.max_tokens, context):
        if len(tokens) > len(request.prompt) and tokens[-1] in request.stop_tokens:
            break
        history = tokens[:-1] if request.sampling.penalises else ()
        tokens.append(choose(state_of(tokens), request.sampling, history))
    return tokens[len(request.prompt) + len(request.output) :]


class FakeBackend:
    page_bytes = 1
    numerics_id = summary = "fake"

    def __init__(self, pages=1000, page_tokens=4, step_tokens=64, step_reads=16, rates=(1, 0.1)):
        self.limits = Limits(
            pages=pages, page_tokens=page_tokens, step_tokens=step_tokens, step_reads=step_reads
        )
        self.rates = rates  # Seconds for a step, and for each token.
        self.memory = [[None] * page_tokens for _ in range(pages)]
        self.previous = []

    def launch(self, step):
        size = self.limits.page_tokens
        for source, target in step.copies:
            self.memory[target] = self.memory[source].copy()
        states, written = [], set()
        for chunk in step.chunks:
            for position, token in enumerate(chunk.tokens, chunk.start):
                state = self._context(chunk, position)
                states.append(hash((state, self.previous[~token].id if token < 0 else token)))
                place = (chunk.pages[position // size], position % size)
                assert place not in written, "two sequences write one slot"
                written.add(place)
                self.memory[place[0]][place[1]] = (state, states[-1])
        for chunk in step.chunks:  # A real step reads after all its writes.
            self._context(chunk, chunk.start + len(chunk.tokens))
        assert 0 < len(states) <= self.limits.step_tokens
        assert len(step.reads) <= self.limits.step_reads
        assert [read.row for read in step.reads] == sorted({read.row for read in step.reads})

        self.previous = [self._read(read, states[read.row]) for read in step.reads]
        return Done(Outcome(self.previous, self.rates[0] + self.rates[1] * len(states)))

    def close(self):
        pass

    def _context(self, chunk, length):
        """Reads the whole context, as attention does, and checks that it is one chain."""
        state, size = 0, self.limits.page_tokens
        for position in range(length):
            before, after = self.memory[chunk.pages[position // size]][position % size]
            assert before == state, "a page holds another sequence's tokens"
            state = after
        return state

    def _read(self, read, state):
        drawn = choose(state, read.sampling, read.history)
        return Token(drawn if read.token is None else read.token, logprob=state)


class Done:
    def __init__(self, outcome):
        self.outcome = outcome

    def wait(self):
        return self.outcome
