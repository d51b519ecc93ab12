"""Derives the JSON Schemas that a tool call's arguments must follow."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from rorqual.frontend.conversation import Tool
from rorqual.structured_output.keywords import Loss, constraining, lists_parameters

Schema = Mapping[str, Any]

_LENIENT_BYTES = 1 << 20  # Of a grammar, which such tools then keep far below its limit.
_DEFINITIONS = ("$defs", "definitions")
_LOCAL_REFERENCE = re.compile(r'(?<=[{ ]"\$ref": "#)(?=[/"])')
_BEYOND_DEFINITIONS = re.compile(r'"\$ref": "#(?!/\$defs/|/definitions/)')


class Parameter(NamedTuple):
    name: str | None  # None stands for any number of parameters, of any name.
    schema: Schema
    required: bool = False


def arguments_schema(tool: Tool) -> Schema:
    """Give the schema to enforce. Only strict and custom tools are held to their own."""
    if not (tool.custom or tool.strict):
        return {"type": "object"}
    schema = _without_root_reference(tool.schema)
    if not tool.lenient and schema.get("type", "object") != "object":
        raise Loss("", "type", "a tool's arguments are an object").refusal(*origin_of(tool))
    return {"type": "object", **schema} | {"type": "object"}


def as_required(tools: Mapping[str, Tool]) -> dict[str, Tool]:
    """Hold tools to their schemas as far as can be, for a reply that must call one of them."""
    held, room = dict(tools), _LENIENT_BYTES
    for name, tool in tools.items():
        if not (tool.strict or tool.custom):
            schema = _without_root_reference(tool.schema)
            # A parameter that has a reference may take all of the schema with it.
            size = len(json.dumps(schema)) * (
                1 + json.dumps(schema.get("properties")).count("$ref")
            )
            held[name] = replace(tool, strict=size <= room, lenient=True)
            room -= size if size <= room else 0
    return held


def constraints(schema: Schema) -> Schema:
    """Give the keywords that limit a value."""
    return {keyword: schema[keyword] for keyword in constraining(dict(schema))}


def is_any_string(schema: Schema) -> bool:
    return constraints(schema) == {"type": "string"}


def string_choices(schema: Schema) -> list[str]:
    """Give the strings that a schema lists, if it says no more than that."""
    choices = schema.get("enum")
    if constraints(schema) not in ({"enum": choices}, {"type": "string", "enum": choices}):
        return []
    are_strings = isinstance(choices, list) and all(isinstance(each, str) for each in choices)
    return list(schema["enum"]) if are_strings else []


def parameters_of(tool: Tool) -> Iterator[Parameter]:
    """List a tool's parameters, for a tool parser whose model writes each by itself.

    The sandbox refuses, or names, whatever else the top of the schema says.
    """
    if not lists_parameters(schema := arguments_schema(tool)):
        yield Parameter(None, {})
        return
    properties, required = schema.get("properties", {}), dict.fromkeys(schema.get("required", []))
    for name in {**properties, **required}:
        part = properties.get(name, schema.get("additionalProperties", True))
        if part is not False and part != {"not": {}}:
            yield Parameter(name, _alone(part, schema), name in required)


def _without_root_reference(schema: Schema) -> Schema:
    """Put a definition in place of a schema that only refers to it, as a recursive model's does."""
    match str(schema.get("$ref")).split("/"):
        case ["#", group, name] if constraints(schema).keys() <= {"$ref", "type"}:
            named = schema.get(group)
            if isinstance(named, Mapping) and isinstance(target := named.get(name), Mapping):
                return {**target, **{k: v for k, v in schema.items() if k != "$ref"}}
    return schema


def _alone(child: object, root: Schema) -> Schema:
    """Give a part of a schema, with all that it may refer to."""
    if not isinstance(child, Mapping):
        return {}
    if "$ref" not in json.dumps(child):
        return child
    alone = {**{keyword: root[keyword] for keyword in _DEFINITIONS if keyword in root}, **child}
    if not _BEYOND_DEFINITIONS.search(json.dumps(alone)):
        return alone
    moved = _LOCAL_REFERENCE.sub("/$defs/arguments", json.dumps([child, root]))
    part, arguments = json.loads(moved)
    return {**part, "$defs": {"arguments": arguments}}


def origin_of(tool: Tool) -> tuple[str, str]:
    """Give the tool in words, and the path of its schema."""
    return f"tool {tool.full_name!r}", f"{tool.path}.parameters"
