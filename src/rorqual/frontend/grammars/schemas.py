"""Derives the JSON Schemas that a tool call's arguments must follow."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rorqual.frontend.conversation import Tool
from rorqual.structured_output.keywords import Loss, constraining, lists_parameters

Schema = Mapping[str, Any]

_LENIENT_BYTES = 1 << 20  # Of a grammar, which such tools then keep far below its limit.
# A larger tool might not compile within the sandbox's limits.
_LENIENT_TOOL_BYTES, _LENIENT_PARAMETERS = 32 << 10, 512
_DEFINITIONS = ("$defs", "definitions")
_LOCAL_REFERENCE = re.compile(r'(?<=[{ ]"\$ref": "#)(?=[/"])')
_BEYOND_DEFINITIONS = re.compile(r'"\$ref": "#(?!/\$defs/|/definitions/)')
_MARKUP = re.compile(r"[<\n]")  # A string with these might be taken for its own end.


class Parameter(NamedTuple):
    name: str | None  # None stands for any number of parameters, of any name.
    schema: Schema
    required: bool = False


class Strings(NamedTuple):
    """These are the values of a schema that a model can write as it does without a grammar."""

    choices: Sequence[str] | None  # None stands for any string.
    nullable: bool = False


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
            size, properties = len(json.dumps(schema)), schema.get("properties")
            is_wide = isinstance(properties, Mapping) and len(properties) > _LENIENT_PARAMETERS
            # A parameter that has a reference may take all of the schema with it.
            copied = size * (1 + json.dumps(properties).count("$ref"))
            fits = size <= _LENIENT_TOOL_BYTES and copied <= room and not is_wide
            held[name] = replace(tool, strict=fits, lenient=True)
            room -= copied * fits
    return held


def constraints(schema: Schema) -> Schema:
    """Give the keywords that limit a value."""
    return {keyword: schema[keyword] for keyword in constraining(dict(schema))}


def plain_strings(schema: Schema) -> Strings | None:
    """Read a schema that allows any string or lists some, and at most null besides."""
    values: list[object] = []
    unseen: list[object] = [schema]
    seen, is_any = set[int](), False
    while unseen:
        if id(node := unseen.pop()) in seen:
            continue
        seen.add(id(node))
        limits = dict(constraints(node)) if isinstance(node, Mapping) else {}
        types = limits.pop("type", None)
        types = [types] if isinstance(types, str) else types
        match types, list(limits.items()):
            case None, [("$ref", reference)]:
                unseen.append(_definition(schema, reference))
            case None, [("anyOf", [*options]) | ("allOf", [_] as options)]:
                unseen += options
            case [*names], [] if all(name in ("string", "null") for name in names):
                is_any |= "string" in names
                values += [None] * ("null" in names)
            case None | ["string"] | ["string", "null"], [("enum", [*listed])]:
                values += [each for each in listed if each is not None or types != ["string"]]
            case None | ["string"], [("const", str(value))]:
                values.append(value)
            case _:
                return None
    choices = [each for each in values if isinstance(each, str) and not _MARKUP.search(each)]
    if len(choices) + values.count(None) < len(values) or not (choices or is_any):
        return None
    return Strings(None if is_any else choices, None in values)


def is_raw(schema: Schema) -> bool:
    """Say whether a value is written as it is between tags. Any other is JSON there."""
    return not constraints(schema) or plain_strings(schema) is not None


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
    target = _definition(schema, schema.get("$ref"))
    if target is None or constraints(schema).keys() - {"$ref", "type"}:
        return schema
    return {**target, **{k: v for k, v in schema.items() if k != "$ref"}}


def _definition(root: Schema, reference: object) -> Schema | None:
    match str(reference).split("/"):
        case ["#", group, name] if isinstance(named := root.get(group), Mapping):
            return target if isinstance(target := named.get(name), Mapping) else None
    return None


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
