import pytest
from hypothesis import given
from hypothesis import strategies as st

from rorqual.core.request import Scope
from rorqual.engine.cache.prefix_cache import PrefixCache, common_prefix

SIZE = 3
sequences = st.lists(st.integers(0, 1), min_size=1, max_size=12)


def cache(pool, tokens):
    pages = [pool.allocate() for _ in range(0, len(tokens), SIZE)]
    pool.publish(Scope(), pages, tokens, 0, len(tokens))
    pool.release(pages)


def hit(pool, tokens):
    return pool.match(Scope(), tokens, len(tokens)).length


@pytest.mark.slow
@given(st.lists(sequences, max_size=12), sequences)
def test_a_match_is_the_longest_prefix_ever_cached(cached, wanted):
    pool = PrefixCache(100, SIZE)
    for tokens in cached:
        cache(pool, tokens)
    assert hit(pool, wanted) == max((common_prefix(wanted, tokens) for tokens in cached), default=0)
    # One page for each distinct stretch, and none for a stretch that a longer one covers.
    ends = {tuple(t[: i + SIZE]) for t in cached for i in range(0, len(t), SIZE)}
    covered = {a for a in ends for b in ends if len(a) % SIZE and a != b and b[: len(a)] == a}
    assert (pool.held, pool.idle) == (0, len(ends - covered))


def test_eviction_takes_the_end_of_the_least_recently_used_chain():
    pool = PrefixCache(7, SIZE)
    old, renewed = [1] * 9, [2] * 9
    for tokens in (renewed, old, renewed, [3] * 6):
        cache(pool, tokens)
    assert (hit(pool, old), hit(pool, renewed)) == (6, 9)
