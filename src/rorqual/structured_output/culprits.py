"""The search for the keyword that keeps a JSON Schema from being enforced."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote

from rorqual.core.errors import RequestError

Schema = Mapping[str, Any]

_MOST_KEYWORDS = 40  # Of one part of a schema. Real ones have a handful.


class Culprit(NamedTuple):
    steps: list[str]  # From the root to the part that has the keyword.
    keyword: str
    reason: str


def find_culprit(schema: Schema, fault: Callable[[Schema], str]) -> Culprit | None:
    """Descend to the smallest part that has a fault by itself.

    Sound references are left out first, so a part is tried without all that it refers to, and each
    level of the descent reads the schema once.
    """
    steps: list[str] = []
    node, reason = _without_references(schema, schema), ""
    while found := next(_faulty_children(node, fault), None):
        more, node, reason = found
        steps += more
    if not (reason := reason or fault(node)):
        return None
    # The culprit is a keyword without which the rest would do, or else one that fails alone.
    keywords = sorted(islice(node, _MOST_KEYWORDS), key=lambda keyword: keyword == "type")
    cures = (k for k in keywords if not fault({o: v for o, v in node.items() if o != k}))
    loners = (k for k in keywords if fault({k: node[k]}))
    return Culprit(steps, next(cures, None) or next(loners, keywords[0]), reason)


def keyword_refusal(
    owner: str, path: str, steps: list[str], keyword: str, reason: str
) -> RequestError:
    place = f" at {'.'.join(steps)[-200:]}" if steps else ""
    return RequestError(
        f"{owner}: the keyword {keyword[:60]!r}{place} cannot be enforced: {reason}",
        ".".join((path, *steps, keyword))[:400],
    )


def _faulty_children(
    node: Schema, fault: Callable[[Schema], str]
) -> Iterator[tuple[list[str], Schema, str]]:
    for steps, child in _children(node):
        if isinstance(child, Mapping) and child and (reason := fault(child)):
            yield steps, child, reason


def _children(node: Schema) -> Iterator[tuple[list[str], object]]:
    for keyword in ("properties", "patternProperties"):
        yield from _named(node, keyword)
    for keyword in ("anyOf", "allOf", "oneOf", "prefixItems"):
        if isinstance(listed := node.get(keyword), list):
            yield from (([f"{keyword}[{place}]"], child) for place, child in enumerate(listed))
    yield from (([keyword], node.get(keyword)) for keyword in ("items", "additionalProperties"))
    for keyword in ("$defs", "definitions"):  # Last, since nothing may refer to a faulty one.
        yield from _named(node, keyword)


def _named(node: Schema, keyword: str) -> Iterator[tuple[list[str], object]]:
    if isinstance(named := node.get(keyword), Mapping):
        yield from (([keyword, name], child) for name, child in named.items())


def _without_references(value: Any, root: Schema) -> Any:
    if isinstance(value, list):
        return [_without_references(each, root) for each in value]
    if not isinstance(value, Mapping):
        return value
    return {
        key: _without_references(each, root)
        for key, each in value.items()
        if not (key == "$ref" and isinstance(each, str) and _resolves(each, root))
    }


def _resolves(reference: str, root: Schema) -> bool:
    first, *steps = unquote(reference).split("/")
    node: Any = root
    try:
        for step in steps:
            name = step.replace("~1", "/").replace("~0", "~")
            node = node[int(name) if isinstance(node, list) else name]
    except (LookupError, TypeError, ValueError):
        return False
    return first.startswith("#")
