"""Relaxes a rewritten schema that llguidance refuses, by as few keywords as it can find.

The work is bounded by counts and never by a clock, so a gateway and its workers relax alike.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

from rorqual.structured_output.keywords import BOUNDS, Loss, Node, Part, Rewritten

Fault = Callable[[Node], str]  # Says why llguidance refuses a schema, or nothing.

_SEARCH_BYTES = 1 << 20  # Of schemas that one search may try, beyond its first few trials.
_OF_ONE_OBJECT = ("patternProperties", "minProperties", "maxProperties", *BOUNDS)
# What may be given up, in this order. `oneOf` becomes `anyOf`, which seldom allows much more.
_TIERS = (
    ("oneOf",),
    (*_OF_ONE_OBJECT, "pattern", "minLength", "maxLength", "minItems", "maxItems"),
    ("$ref", "allOf", "anyOf"),
)
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


class _Cuts:
    """This takes keywords out of one part of a schema, and puts them back in their order."""

    def __init__(self, part: Part) -> None:
        self.part, self.whole = part, dict(part.node)
        self.reasons: dict[str, str] = {}  # By the keywords that are out.

    def set(self, keyword: str, reason: str | None) -> None:
        """Take a keyword out for a reason, or put it back."""
        self.reasons.pop(keyword, None)
        self.reasons |= {keyword: reason} if reason else {}
        node = self.part.node
        node.clear()
        for name, value in self.whole.items():
            if name not in self.reasons:
                node[name] = value
            elif name == "oneOf":
                node["anyOf"] = value
        if "patternProperties" in self.reasons:  # Or it would apply to those properties too.
            node.pop("additionalProperties", None)

    def losses(self) -> Iterable[Loss]:
        for keyword in self.whole:
            if keyword in self.reasons or keyword not in self.part.node:
                reason = self.reasons.get(keyword, "it depends on patternProperties")
                yield Loss(self.part.path, self.part.stands_for or keyword, reason)


_Cut = tuple[_Cuts, str]


def relax(rewritten: Rewritten, fault: Fault) -> str:
    """Relax a schema in place, and note its losses. Return the fault that is left, if one is."""
    if not fault(rewritten.schema):
        return ""
    remembered = cache(lambda text: fault(json.loads(text)))

    def fault_of(node: Node) -> str:
        complaint = remembered(json.dumps(_shallow(node)))
        return complaint if _is_curable(complaint) else ""

    # Most faults show in one object by itself, which is far quicker to try than the whole.
    for part in rewritten.parts:
        rewritten.losses += _relax_pattern(part, lambda node: remembered(json.dumps(node)))
    # The earlier of two that clash is kept, and that should be a keyword as the caller wrote it.
    parts = [_Cuts(part) for part in sorted(rewritten.parts, key=lambda p: bool(p.stands_for))]
    for each in parts:
        if cuts := _cuts([each], _OF_ONE_OBJECT):
            _search([cuts], partial(fault_of, each.part.node), 2 * len(cuts))
    trials = 8 + min(_SEARCH_BYTES // len(json.dumps(rewritten.schema)), 256)
    tiers = [_cuts(parts, keywords) for keywords in _TIERS]
    complaint = _search(tiers, lambda: fault(rewritten.schema), trials)
    rewritten.losses += [loss for each in parts for loss in each.losses()]
    return complaint


def _search(tiers: Sequence[list[_Cut]], fault: Callable[[], str], trials: int) -> str:
    """Cut tiers of keywords until the fault is gone, and put back by halves what was not needed."""
    groups: list[list[_Cut]] = []
    first = complaint = fault()
    for cuts in filter(None, tiers):
        if not _is_curable(complaint):
            break
        _set(cuts, complaint)
        groups.append(cuts)
        complaint = fault()
    if complaint:
        _set([cut for cuts in groups for cut in cuts], None)
        return first if _is_curable(complaint) else complaint
    while groups and (trials := trials - 1) >= 0:
        _set(cuts := groups.pop(), None)
        if complaint := fault():
            _set(cuts, complaint)
            half = len(cuts) // 2
            groups += [cuts[half:], cuts[:half]] if half else []
    return ""


def _cuts(parts: Iterable[_Cuts], keywords: Sequence[str]) -> list[_Cut]:
    return [(each, name) for each in parts for name in keywords if name in each.part.node]


def _set(cuts: Iterable[_Cut], reason: str | None) -> None:
    for each, keyword in cuts:
        each.set(keyword, reason)


def _is_curable(complaint: str) -> bool:
    """Tell a limit of llguidance from a schema that nothing can match, which is the caller's."""
    return bool(complaint) and not complaint.startswith("Unsatisfiable")


def _shallow(node: Node) -> Node:
    """Give an object's own keywords, with every schema in them left open."""
    shallow = {k: v for k, v in node.items() if k in (*_OF_ONE_OBJECT, "type", "required")}
    for keyword in node.keys() & {"properties", "patternProperties"}:
        shallow[keyword] = dict.fromkeys(node[keyword], True)
    return shallow | {"additionalProperties": node.get("additionalProperties") is not False}


def _relax_pattern(part: Part, fault: Fault) -> Iterable[Loss]:
    """Keep what can be kept of a pattern that is refused. It goes before a format."""
    pattern = part.node.get("pattern")
    if pattern and _is_curable(complaint := fault({"type": "string", "pattern": pattern})):
        part.node["pattern"] = looser = _without_look_around(pattern)
        if fault({"type": "string", "pattern": looser}):
            del part.node["pattern"]
        yield Loss(part.path, "pattern", complaint)
    both: Node = {name: part.node[name] for name in ("pattern", "format") if name in part.node}
    if len(both) == 2 and fault({"type": "string", **both}):
        del part.node["format"]
        yield Loss(part.path, "format", "no text has both the format and the pattern")


def _without_look_around(pattern: str) -> str:
    """Give a pattern that matches all that this one does, without its assertions."""
    kept, depth = [], 0  # Of the groups within an assertion.
    for piece in _PATTERN_PIECE.findall(pattern):
        if depth:
            depth += piece.startswith("(") - (piece == ")")
        elif (opens := piece.startswith("(?")) or piece in (r"\b", r"\B"):
            kept.append("(?:)")  # A quantifier may follow.
            depth = opens
        else:
            kept.append(piece)
    return "".join(kept)
