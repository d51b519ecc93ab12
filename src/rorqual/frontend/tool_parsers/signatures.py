"""Finds a tool's parameters and their types, however its schema spells them.

No schema is checked beforehand, so whatever is not understood here allows everything.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from rorqual.frontend.conversation import Tool
from rorqual.frontend.grammars.schemas import is_raw, parameters_of

# The names of JSON's types, in which "number" leaves out the integers. Each string that a schema
# lists is there too, after a quote.
Types = frozenset[str]

ANY: Types = frozenset(("string", "integer", "number", "boolean", "null", "array", "object"))
_NAMES = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}
_MAX_DEPTH = 64


def type_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _NAMES.get(type(value), "null")


class Signature:
    """A signature is what a tool's schema says of the names and types of its parameters."""

    def __init__(self, tool: Tool, *, declared: bool = True) -> None:
        self.tool, self.declared = tool, declared
        self.parameters: dict[str, list[object]] = {}  # With each schema that describes one.
        self.required: set[str] = set()
        self._others: list[object] = []  # The schemas of parameters that are not named.
        self._has_properties = False
        self._root = tool.schema
        self._types: dict[int, Types] = {}  # By a schema's identity, so that each is read once.
        self._gather(self._root, True, set(), 0)

    @cached_property
    def held_as_json(self) -> set[str | None]:
        """These parameters a grammar has the model write as JSON, even if they are strings."""
        held = parameters_of(self.tool) if self.tool.strict else ()
        return {each.name for each in held if not is_raw(each.schema)}

    def takes(self, key: str) -> bool:
        return key in self.parameters or bool(self._others) or not self._has_properties

    def types(self, key: str) -> Types:
        found = (self._resolve(each, 0) for each in self.parameters.get(key, self._others))
        return frozenset().union(*(types for types in found if types != ANY)) or ANY

    def _gather(self, schema: object, binding: bool, seen: set[int], depth: int) -> None:
        if not isinstance(schema, Mapping) or id(schema) in seen or depth > _MAX_DEPTH:
            return
        seen.add(id(schema))
        if isinstance(properties := schema.get("properties"), Mapping):
            self._has_properties = True
            for key, each in properties.items():
                self.parameters.setdefault(key, []).append(each)
        if others := schema.get("additionalProperties") or bool(schema.get("patternProperties")):
            self._others.append(others)
        if binding:
            self.required.update(key for key in _listed(schema, "required") if isinstance(key, str))
        for part in self._parts(schema):
            self._gather(part, binding, seen, depth + 1)
        for option in (*_listed(schema, "anyOf"), *_listed(schema, "oneOf")):
            self._gather(option, False, seen, depth + 1)

    def _resolve(self, schema: object, depth: int) -> Types:
        if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
            return ANY
        if id(schema) not in self._types:
            self._types[id(schema)] = ANY  # For a schema that refers to itself.
            limits = [limit for limit in self._limits(schema, depth + 1) if limit]
            choices = (each for limit in limits for each in limit - ANY)
            nullable = ["null"] * (schema.get("nullable") is True)
            self._types[id(schema)] = ANY.intersection(*limits).union(choices, nullable)
        return self._types[id(schema)]

    def _limits(self, schema: Mapping[str, Any], depth: int) -> Iterator[Types]:
        """Give the types that each keyword allows, or none for one that is absent."""
        names = {str(name).lower() for name in _listed(schema, "type")}
        yield ANY & (names | {"integer"} if "number" in names else names)
        values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
        strings = (f'"{value}' for value in values if isinstance(value, str))
        yield frozenset((*map(type_of, values), *strings))
        for part in self._parts(schema):
            yield self._resolve(part, depth)
        for keyword in ("anyOf", "oneOf"):
            yield frozenset().union(*(self._resolve(s, depth) for s in _listed(schema, keyword)))

    def _parts(self, schema: Mapping[str, Any]) -> Iterator[object]:
        """Give the schemas that hold wherever this one does."""
        yield from _listed(schema, "allOf")
        if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
            target: object = self._root
            for step in unquote(reference).split("/")[1:]:
                if isinstance(target, list):
                    target = {str(place): each for place, each in enumerate(target)}
                step = step.replace("~1", "/").replace("~0", "~")
                target = target.get(step) if isinstance(target, Mapping) else None
            yield target


class Signatures:
    """These are the signatures of the tools that may be called. Each is made when it is needed."""

    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self.tools = tools
        self._made: dict[str, Signature] = {}

    def find(self, name: str) -> Signature:
        """Find a tool by its full name, or else by a short one that no other tool has."""
        short = name.removeprefix("functions.")  # As OpenAI's models name them.
        if not (tool := self.tools.get(name) or self._by_short_name.get(short)):
            return Signature(Tool(name), declared=False)
        if tool.full_name not in self._made:
            self._made[tool.full_name] = Signature(tool)
        return self._made[tool.full_name]

    @cached_property
    def _by_short_name(self) -> dict[str, Tool | None]:
        tools: dict[str, Tool | None] = {}
        for tool in self.tools.values():
            tools[tool.name] = None if tool.name in tools else tool
        return tools


def _listed(schema: Mapping[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    return list(value) if isinstance(value, list | tuple) else [value]
