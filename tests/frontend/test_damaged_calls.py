"""Valid calls with one marker dropped, doubled or moved give the intended calls, or the text."""

import json
from itertools import pairwise
from random import Random

import pytest

from tests.frontend.dialects import MARKER, PARSERS, parse, write

SAMPLE = ("copy", {"source": "a"})
AWKWARD = [
    *("a.txt", "", "3.10", "null", "  indented", "two\nlines", "a line\n", "😸 é", "C:\\new\\u"),
    *('say "hi"', "it's", "a, b: c", "if (x) {y[0]}", '{"name": "wait"}', "a < b > c", "```\nx"),
    *("</think>", "x" * 300),
]


def draw_calls(dialect, random):
    """Draw calls whose strings are awkward, or hold the dialect's own markers."""
    markers = MARKER.findall(write(dialect, SAMPLE))
    # Gemma has no way to write its quote inside a string.
    marked = [f"a {each} b" for each in markers if each != '<|"|>']
    calls = []
    for _ in range(1 if dialect == "harmony" else random.choice([1, 1, 2])):
        strings = random.choice([AWKWARD, AWKWARD, marked or AWKWARD])
        optional = {
            "target": random.choice(AWKWARD),
            "times": 12,
            "flags": [True, {"deep": random.choice(AWKWARD)}],
        }
        given = {key: value for key, value in optional.items() if random.random() < 0.5}
        calls.append(("copy", {"source": random.choice(strings), **given}))
    return [*calls[:-1], ("wait", {})] if random.random() < 0.1 else calls


def pieces_of(dialect, calls):
    """Split written calls so that the odd pieces are their markers, but for those in values."""
    hidden = json.loads(json.dumps(calls).replace("<", "\\ue000").replace("`", "\\ue001"))
    for _, given in hidden:
        if "source" in given:
            given["source"] = given["source"].replace("[", "\ue002")
    shown = str.maketrans("\ue000\ue001\ue002", "<`[")
    pieces = [piece.translate(shown) for piece in MARKER.split(write(dialect, *hidden))]
    assert "".join(pieces) == write(dialect, *calls)
    return pieces


def damage(dialect, pieces, random):
    """Drop, double or move a marker. It moves to beside another, or between two letters."""
    pieces, place = list(pieces), random.randrange(1, len(pieces), 2)
    marker, how = pieces[place], random.choice(["drop", "drop line", "double", "move", "move"])
    pieces[place] = random.choice(["", "\n"]).join([marker] * 2) if how == "double" else ""
    if how == "drop line" and f"\n{marker}\n" in write(dialect, SAMPLE):
        pieces[place + 1] = pieces[place + 1].removeprefix("\n")
    if how == "move":
        to = random.randrange(0, len(pieces), 2)
        text = pieces[to]
        inside = [at for at in range(1, len(text)) if text[at - 1 : at + 1].isalpha()][:20]
        at = random.choice([0, len(text), *random.sample(inside, min(1, len(inside)))])
        pieces[to] = text[:at] + marker + text[at:]
        how = "move back" if to < place else how
    return "".join(pieces), marker, how


def in_pieces(random):
    def cut(text):
        cuts = sorted(random.choices(range(len(text) + 1), k=8))
        return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]

    return cut


def is_among(found, intended):
    rest = iter(intended)
    return all(call in rest for call in found)


def faults(dialect, seeds):
    for seed in seeds:
        random = Random(seed)
        calls, tokens = draw_calls(dialect, random), dialect == "harmony" or random.random() < 0.5
        pieces = pieces_of(dialect, calls)
        if dialect == "llama3":
            pieces = ["", "<|python_tag|>", *pieces]
        intact = parse(dialect, "".join(pieces), tokens=tokens)
        if (intact.calls, intact.text) != (calls, ""):
            yield seed, "".join(pieces), intact.calls
            continue
        text, marker, how = damage(dialect, pieces, random)
        found = parse(dialect, text, tokens=tokens)
        for cut in (list, in_pieces(random)):
            assert parse(dialect, text, tokens=tokens, cut=cut) == found, (seed, text)
        is_text = is_among(found.calls, calls) and found.text.strip()
        # No reader can tell if a move gives the very spelling of other calls, or if it puts a later
        # call's marker into a value of a call that is whole and must be passed on.
        is_respelled = "move" in how and write(dialect, *found.calls) == text
        if how == "move back" and len(calls) > 1 and found.calls:
            lent = json.dumps(marker, ensure_ascii=False)[1:-1]
            first, meant = (json.dumps(c[0], ensure_ascii=False) for c in (found.calls, calls))
            is_respelled |= lent in first and len(first) - len(meant) >= len(lent) and not is_text
        if not (found.calls == calls or is_text or is_respelled):
            yield seed, text, found.calls


@pytest.mark.parametrize("dialect", PARSERS)
@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 600), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_a_damaged_call_is_never_a_different_call(dialect, seeds):
    assert list(faults(dialect, seeds)) == []
