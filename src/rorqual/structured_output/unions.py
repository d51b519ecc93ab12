"""Recognises tagged unions: a `oneOf` whose branches differ in the value of one property.

No value fits two such branches, so the `oneOf` means the same as an `anyOf`.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rorqual.structured_output.references import References

_DEEPEST = 4  # Unions within unions.


class TaggedUnion(NamedTuple):
    tag: str  # The name of the property.
    branches: list[Mapping[str, Any]]  # With references followed, and inner unions opened.


def tagged_union(union: Mapping[str, Any], references: References) -> TaggedUnion | None:
    """Find the property that tells a union's branches apart, if there is one.

    Each branch must require it, unless the union names it as its `discriminator`. pydantic then
    requires it too, even where a branch gives it a default.
    """
    branches = [*_leaves(union["oneOf"], references, _DEEPEST)]
    if not branches or not all(branch.get("type") == "object" for branch in branches):
        return None
    declared = union.get("discriminator")
    declared = declared.get("propertyName") if isinstance(declared, dict) else None
    for name in (declared, *_required(branches[0])):
        is_required = name == declared or all(name in _required(each) for each in branches)
        if isinstance(name, str) and is_required:
            tags = [_values(branch, name, references) for branch in branches]
            if all(tags) and sum(map(len, tags)) == len(set().union(*tags)):
                return TaggedUnion(name, branches)
    return None


def _leaves(branches: Any, references: References, depth: int) -> Iterator[Mapping[str, Any]]:
    for branch in branches if isinstance(branches, list) else [None]:
        node = _resolved(branch, references)
        inner = node.get("oneOf") or node.get("anyOf")
        if inner and depth and "type" not in node:
            yield from _leaves(inner, references, depth - 1)
        else:
            yield node


def _values(branch: Mapping[str, Any], name: str, references: References) -> set[object]:
    """Give all the values that a branch allows for a property, or none if they are not listed."""
    properties = branch.get("properties")
    node = _resolved(properties.get(name) if isinstance(properties, dict) else None, references)
    values = [node["const"]] if "const" in node else node.get("enum")
    is_listed = isinstance(values, list) and not any(isinstance(v, dict | list) for v in values)
    return set(values or ()) if is_listed else set()


def _required(branch: Mapping[str, Any]) -> list[Any]:
    return names if isinstance(names := branch.get("required"), list) else []


def _resolved(node: Any, references: References) -> Mapping[str, Any]:
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        node = target.value if (target := references.target(node)) else None
    return node if isinstance(node, dict) else {}
