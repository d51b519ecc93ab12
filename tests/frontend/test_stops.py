from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rorqual.frontend.detokenizer import StopScanner


def scan(stops, pieces):
    scanner, text = StopScanner(stops), ""
    for piece in pieces:
        text += scanner.add(piece)
        if scanner.found is not None:
            break
    return text + scanner.flush(), scanner.found


def by_definition(stops, text):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ending, key=len)
            return text[: end - len(stop)], stop
    return text, None


@pytest.mark.slow
@settings(max_examples=500)
@given(
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    text=st.text("abc", max_size=16),
    cuts=st.lists(st.integers(0, 16)),
)
def test_every_chunking_gives_the_same_result(stops, text, cuts):
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), 16])]
    assert scan(stops, pieces) == by_definition(stops, text)


def test_only_a_possible_beginning_is_held_back():
    scanner = StopScanner(["END NOW"])
    assert [scanner.add(piece) for piece in ("ok E", "ND", "S E")] == ["ok ", "", "ENDS "]
    assert scanner.flush() == "E"
