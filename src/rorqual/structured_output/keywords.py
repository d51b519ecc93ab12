"""Rewrites a JSON Schema in the keywords that llguidance has, and notes those that are lost.

Annotations and keywords that constrain nothing are left out. A keyword that llguidance lacks is
said in other words where that means the same. Only definitions that something refers to are kept.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rorqual.core.errors import RequestError
from rorqual.structured_output.references import Located, References
from rorqual.structured_output.unions import TaggedUnion, tagged_union

Node = dict[str, Any]

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_FORMATS = (
    *("date-time", "date", "time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_UUID = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"
_MOST_DEPENDENCIES = 4  # Each doubles the forms of its object.

_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
# The keywords that constrain a value, each with the types that it says something of.
_SUBJECTS = {
    keyword: types
    for types, keywords in [
        (_TYPES, ("type", "const", "enum", "not", "if", "$dynamicRef", "$recursiveRef")),
        (_TYPES, _APPLICATORS),
        (("integer", "number"), BOUNDS),
        (("string",), ("minLength", "maxLength", "pattern", "format")),
        (("array",), ("items", "prefixItems", "additionalItems", "unevaluatedItems")),
        (("array",), ("minItems", "maxItems", "uniqueItems", "contains")),
        (("object",), ("properties", "patternProperties", "additionalProperties", "required")),
        (("object",), ("minProperties", "maxProperties", "propertyNames")),
        (("object",), ("unevaluatedProperties", *_DEPENDENCIES)),
    ]
    for keyword in keywords
}
_TAKE_A_SCHEMA = ("items", "additionalItems", "additionalProperties")
_TAKE_SCHEMAS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
_IN_PLACE = {*_APPLICATORS, *_DEPENDENCIES, "if", "contains", "$dynamicRef", "$recursiveRef"}
_OF_PARAMETERS = ("type", "properties", "required", "additionalProperties", "unevaluatedProperties")
# Keywords that mean nothing in a schema of an older draft.
_SINCE_2019 = (*_UNEVALUATED, "dependentRequired", "dependentSchemas")
_TOO_NEW = {
    "draft-04": (*_SINCE_2019, "if", "contains", "propertyNames"),
    "draft-06": (*_SINCE_2019, "if"),
    "draft-07": _SINCE_2019,
}
_NO_GRAMMAR = "no grammar can express it"


@dataclass(frozen=True, slots=True)
class Loss:
    """A loss is a keyword that is not enforced, or without a keyword, the whole schema."""

    path: str  # Of the part that has the keyword.
    keyword: str
    reason: str
    invalid: bool = False  # The schema is at fault, and not our means.

    def field(self, schema_path: str) -> str:
        """Give its place in the request."""
        field = f"{schema_path}{self.path}.{self.keyword}".rstrip(".")
        return field if len(field) <= 400 else f"{field[:198]}...{field[-198:]}"

    def refusal(self, owner: str, schema_path: str) -> RequestError:
        place = f" at {self.path[1:][-200:]}" if self.path else ""
        culprit = f"{owner}: the keyword {self.keyword!r}{place}" if self.keyword else owner
        return RequestError(f"{culprit} cannot be enforced: {self.reason}", self.field(schema_path))


@dataclass(frozen=True, slots=True)
class Part:
    """This is one object of the rewritten schema."""

    node: Node
    path: str
    stands_for: str | None = None  # The caller's keyword that all of it says in other words.


class _LostError(Exception):
    def __init__(self, reason: str = _NO_GRAMMAR, invalid: bool = False) -> None:
        self.reason, self.invalid = reason, invalid


class Rewritten:
    """This is a schema in llguidance's keywords.

    `by_parameter` says that it is a tool's, whose parameters are matched one by one. Nothing at its
    top that spans them is enforced then.
    """

    def __init__(self, schema: Mapping[str, Any], by_parameter: bool = False) -> None:
        self.losses: list[Loss] = []
        self.parts: list[Part] = []
        self._references = References(schema)
        self._names = {id(schema): "#"}  # Of the parts that are referred to.
        self._definitions: dict[str, Node | bool] = {}
        self._undefined: deque[tuple[str, Located]] = deque()
        self._nodes: defaultdict[int, list[Node]] = defaultdict(list)  # By what they were made of.
        self._unions: list[TaggedUnion] = []
        draft = str(schema.get("$schema"))
        self._too_new = next((new for name, new in _TOO_NEW.items() if name in draft), ())
        possible = _OF_PARAMETERS if lists_parameters(schema) else ("type",)
        self._root = self._object(Located(schema), possible if by_parameter else _SUBJECTS)
        while self._undefined:  # Not by recursion, since a chain of references may be long.
            name, target = self._undefined.popleft()
            self._definitions[name] = self._schema(target)
        # In the branches themselves, since llguidance cannot add to a reference that is recursive.
        for tag, branches in self._unions:
            for node in (node for branch in branches for node in self._nodes[id(branch)]):
                node["required"] = [*dict.fromkeys([*node.get("required", ()), tag])]

    @property
    def schema(self) -> Node:
        return self._root | ({"$defs": self._definitions} if self._definitions else {})

    def _schema(self, part: Located) -> Node | bool:
        _expect(_is_schema(part.value), "a schema")
        return part.value if isinstance(part.value, bool) else self._object(part)

    def _object(self, part: Located, possible: Container[str] = _SUBJECTS) -> Node:
        node: Node = {}
        self._nodes[id(part.value)].append(node)
        conjuncts: list[Node] = []
        for keyword in filter(lambda each: _constrains(part.value, each), part.value):
            try:
                if keyword not in possible:
                    raise _LostError("this model writes each parameter by itself")
                if (others := self._in_other_words(part, keyword)) is None:
                    node |= self._as_it_is(part, keyword)
                    continue
            except _LostError as lost:
                if keyword not in self._too_new:
                    self.losses.append(Loss(part.path, keyword, lost.reason, lost.invalid))
                continue
            conjuncts += others
            self.parts += [Part(other, part.path, keyword) for other in others]
        if conjuncts:
            node["allOf"] = [*node.get("allOf", ()), *conjuncts]
        self.parts.append(Part(node, part.path))
        return node

    def _as_it_is(self, part: Located, keyword: str) -> Node:
        """Check a keyword that llguidance has, and rewrite the schemas in it."""
        given = part.child(keyword)
        value = given.value
        if keyword in _UNEVALUATED:
            if part.value.keys() & _IN_PLACE or isinstance(part.value.get("items"), list):
                raise _LostError
            return {_UNEVALUATED[keyword]: self._schema(given)}
        if keyword == "$ref":
            value = self._reference(part)
        elif keyword in _TAKE_SCHEMAS and isinstance(value, list):
            _expect(all(map(_is_schema, value)), "a list of schemas")
            value = [self._schema(given.child(place)) for place in range(len(value))]
        elif keyword in _TAKE_A_SCHEMA:
            value = self._schema(given)
        elif keyword in ("properties", "patternProperties"):
            _expect(_names_schemas(value), "a schema for each name")
            value = {name: self._schema(given.child(name)) for name in value}
        else:
            value = _checked(keyword, value)
        return {keyword: value}

    def _in_other_words(self, part: Located, keyword: str) -> list[Node] | None:
        """Give schemas that together mean what a keyword does, unless it can stay."""
        if keyword == "not":
            return [_negation(part.value["not"])]
        if keyword == "propertyNames":
            return list(self._limits_on_names(part.value[keyword]))
        if keyword in _DEPENDENCIES:
            return self._dependencies(part.child(keyword))
        if keyword == "oneOf" and (union := tagged_union(part.value, self._references)):
            self._unions.append(union)
            return [{"anyOf": self._as_it_is(part, keyword)[keyword]}]
        if keyword == "oneOf" and "anyOf" in part.value:  # So that it can become an `anyOf` too.
            return [self._as_it_is(part, keyword)]
        return None

    def _reference(self, part: Located) -> str:
        _expect(isinstance(reference := part.value["$ref"], str), "a string")
        if not (target := self._references.target(part.value)):
            raise _LostError("it names nothing in the schema", invalid=reference.startswith("#"))
        _expect(_is_schema(target.value), "the place of a schema")
        if (key := id(target.value)) not in self._names:
            self._undefined.append((name := f"d{len(self._names)}", target))
            self._names[key] = f"#/$defs/{name}"
        return self._names[key]

    def _limits_on_names(self, names: Any) -> Iterator[Node]:
        if constraining(names) == {"$ref"} and isinstance(names["$ref"], str):
            names = target.value if (target := self._references.target(names)) else names
        if names is False:
            names = {"enum": []}
        _expect(_is_schema(names), "a schema")
        for keyword in sorted(constraining(names)):
            value = names[keyword]
            match keyword:
                case "type" if "string" in _listed(value):
                    continue
                case "enum" | "const":
                    allowed = {name: True for name in _listed(value) if isinstance(name, str)}
                    yield {"properties": allowed, "additionalProperties": False}
                    continue
                case "minLength" | "maxLength":
                    least = _checked(keyword, names.get("minLength", 0))
                    most = _checked(keyword, names["maxLength"]) if "maxLength" in names else ""
                    pattern = rf"^[\s\S]{{{least},{most}}}$"
                case "pattern":
                    pattern = _checked(keyword, value)
                case "format" if value == "uuid":
                    pattern = _UUID
                case _:
                    raise _LostError
            yield {"patternProperties": {pattern: True}, "additionalProperties": False}

    def _dependencies(self, given: Located) -> list[Node]:
        """Say of each property that it is absent, or that what depends on it holds."""
        _expect(isinstance(given.value, dict), "an object")
        names = [name for name, needs in given.value.items() if needs not in ([], {}, True)]
        if len(names) > _MOST_DEPENDENCIES:
            raise _LostError(f"it has more than {_MOST_DEPENDENCIES} entries")
        choices = []
        for name in names:
            needs = given.child(name)
            if isinstance(needs.value, list | str):
                needs = needs._replace(value={"required": _listed(needs.value)})
            choices.append({"anyOf": [{"properties": {name: False}}, self._schema(needs)]})
        return choices


def lists_parameters(schema: Mapping[str, Any]) -> bool:
    """Say whether a tool's `properties` are all the parameters that a model needs to write."""
    properties = schema.get("properties", {})
    if not (_names_schemas(properties) and _are_names(schema.get("required", []))):
        return False
    if schema.keys() & {"patternProperties", "$ref"}:
        return False
    closed = False in (schema.get("additionalProperties"), schema.get("unevaluatedProperties"))
    return closed or (bool(properties) and not schema.keys() & _APPLICATORS)


def constraining(schema: object) -> set[str]:
    """Give those of a schema's keywords that constrain a value."""
    return {k for k in schema if _constrains(schema, k)} if isinstance(schema, dict) else set()


def _allows_all(schema: object) -> bool:
    return schema is True or (isinstance(schema, dict) and not schema.keys() & _SUBJECTS)


def _constrains(node: Node, keyword: str) -> bool:
    if keyword not in _SUBJECTS:
        return False
    value, types = node[keyword], _listed(node.get("type", [*_TYPES]))
    if _SUBJECTS[keyword] is not _TYPES and not any(t in types for t in _SUBJECTS[keyword]):
        return False
    match keyword:
        case "format":
            return value in _FORMATS  # Any other is an annotation.
        case "minLength" | "minItems" | "minProperties":
            return bool(value != 0)
        case "minimum" | "maximum":  # Zod writes out the range of a double.
            return bool(value != (1 if keyword == "maximum" else -1) * sys.float_info.max)
        case "required":
            return value not in ([], False)
        case "properties" | "patternProperties":
            return bool(value != {})
        case "uniqueItems":
            return value is not False and node.get("maxItems") not in (0, 1)
        case "contains":
            return node.get("minContains") != 0 or "maxContains" in node
        case "not":
            return value is not False
        case "if":
            return not all(_allows_all(node.get(branch, True)) for branch in ("then", "else"))
        case "propertyNames":
            says = constraining(value) == {"type"} and "string" in _listed(value["type"])
            return not (says or _allows_all(value))
        case "additionalProperties":
            return not _allows_all(value)
        case "additionalItems":
            return isinstance(node.get("items"), list)
        case "unevaluatedProperties" | "unevaluatedItems":
            sibling = _UNEVALUATED[keyword]
            return not (_allows_all(value) or _is_schema(node.get(sibling)))
    return keyword not in _DEPENDENCIES or value != {}


def _checked(keyword: str, value: Any) -> Any:
    """Check the value of a keyword that holds no schema."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if keyword in _COUNTS:
        _expect(is_number and 0 <= value < 2**1000 and value == int(value), "a whole number")
        return int(value)
    if keyword in BOUNDS:
        is_switch = keyword.startswith("exclusive") and isinstance(value, bool)  # As in draft 4.
        _expect(is_number or is_switch, "a number")
    elif keyword == "type":
        _expect(all(each in _TYPES for each in _listed(value)), "a type of JSON, or a list of them")
    elif keyword == "required":
        if value is True:  # As draft 3 has it, beside a property's type.
            raise _LostError("it must be a list of names")
        _expect(_are_names(value), "a list of names")
    elif keyword in ("pattern", "format"):
        _expect(isinstance(value, str), "a string")
    elif keyword == "enum" or keyword in _TAKE_SCHEMAS:
        _expect(isinstance(value, list), "a list")
    elif keyword != "const":
        raise _LostError
    return value


def _negation(schema: Any) -> Node:
    """Negate a schema that allows everything, or only names types or required properties."""
    if _allows_all(schema):
        return {"anyOf": [False]}
    if constraining(schema) == {"type"}:
        types = _listed(_checked("type", schema["type"]))
        if "number" in types or "integer" not in types:  # No keyword asks for a fraction.
            types += ["integer"] if "number" in types else []
            return {"anyOf": [{"type": each} for each in _TYPES if each not in types] or [False]}
    if constraining(schema) == {"required"}:
        names = _checked("required", schema["required"])
        return {"type": "object", "anyOf": [{"properties": {name: False}} for name in names]}
    raise _LostError


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise _LostError(f"it must be {what}", invalid=True)


def _listed(value: Any) -> list[Any]:
    return [*value] if isinstance(value, list) else [value]


def _is_schema(value: object) -> bool:
    return isinstance(value, dict | bool)


def _names_schemas(value: object) -> bool:
    return isinstance(value, Mapping) and all(map(_is_schema, value.values()))


def _are_names(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
