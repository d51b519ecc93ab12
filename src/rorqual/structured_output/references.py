"""Finds the part of a JSON Schema that a `$ref` names. Nothing is ever fetched."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

_DATA = ("const", "enum", "examples")  # What looks like an id in these is none.
_LONGEST_NAME = 100


class Located(NamedTuple):
    """This is a part of a schema, with its path from the root, such as `.properties.a.anyOf[0]`."""

    value: Any
    path: str = ""

    def child(self, step: str | int) -> "Located":
        name = f"[{step}]" if isinstance(step, int) else f".{step[:_LONGEST_NAME]}"
        return Located(self.value[step], self.path + name)


class References:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = Located(root)
        self._id = "id" if "draft-04" in str(root.get("$schema")) else "$id"

    def target(self, holder: Mapping[str, Any]) -> Located | None:
        """Give what the `$ref` of this part names, if that is in the schema."""
        named, bases = self._index
        address, _, fragment = _joined(bases.get(id(holder), ""), holder["$ref"]).partition("#")
        if not (document := named.get(address)):
            return None
        if fragment and not fragment.startswith("/"):
            return named.get(f"{address}#{fragment}")
        # Many schemas give their parts ids, and still mean every pointer to start at the root.
        return _pointed_at(document, fragment) or _pointed_at(self._root, fragment)

    @cached_property
    def _index(self) -> tuple[dict[str, Located], dict[int, str]]:
        """The parts that have an address, and the base address of each part that has a `$ref`."""
        named, bases, unseen = {"": self._root}, {}, [(self._root, "")]
        while unseen:
            part, base = unseen.pop()
            if isinstance(node := part.value, dict):
                if isinstance(name := node.get(self._id), str):
                    address = _joined(base, name).removesuffix("#")
                    named.setdefault(address, part)
                    named.setdefault(base := address.partition("#")[0], part)
                if isinstance(anchor := node.get("$anchor"), str):
                    named.setdefault(f"{base}#{anchor}", part)
                bases[id(node)] = base
            steps = node.keys() - _DATA if isinstance(node, dict) else range(len(node))
            inner = (step for step in sorted(steps) if isinstance(node[step], dict | list))
            unseen += [(part.child(step), base) for step in inner]
        return named, bases


def _joined(base: str, reference: str) -> str:
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return reference


def _pointed_at(part: Located, pointer: str) -> Located | None:
    try:
        for step in unquote(pointer).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            part = part.child(int(name) if isinstance(part.value, list) else name)
    except (LookupError, TypeError, ValueError):
        return None
    return part
