"""Derives the JSON Schemas that a tool call's arguments must follow."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rorqual.core.errors import RequestError
from rorqual.frontend.conversation import Tool
from rorqual.structured_output.culprits import keyword_refusal

Schema = Mapping[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$id", "$comment"}
_FLAT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}


class Parameter(NamedTuple):
    name: str | None  # None stands for any number of parameters, of any name.
    schema: Schema
    required: bool = False


def arguments_schema(tool: Tool) -> Schema:
    """Give the schema to enforce. Only strict and custom tools are held to their own."""
    if not (tool.custom or tool.strict):
        return {"type": "object"}
    if tool.schema.get("type", "object") != "object":
        raise _tool_refusal(tool, "type", "a tool's arguments are an object")
    return {"type": "object", **tool.schema}


def constraints(schema: Schema) -> Schema:
    """Give the keywords that limit a value."""
    return {key: schema[key] for key in schema.keys() - _ANNOTATIONS - {*_DEFINITIONS}}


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
    """List a tool's parameters, for a tool parser whose model writes each by itself."""
    if not (tool.custom or tool.strict):
        yield Parameter(None, {})
        return
    schema = tool.schema
    keywords = {"$ref"} if '"$ref": "#"' in json.dumps(schema) else schema.keys()
    if beyond := keywords - _FLAT:
        raise _tool_refusal(tool, min(beyond), "this model writes each parameter by itself")
    names, properties = schema.get("required", []), schema.get("properties", {})
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise _tool_refusal(tool, "required", "it must be a list of names")
    if not isinstance(properties, Mapping) or not all(
        isinstance(each, Mapping | bool) for each in properties.values()
    ):
        raise _tool_refusal(tool, "properties", "it must hold a schema for each name")
    required = dict.fromkeys(names)
    for name in {**properties, **required}:
        if (part := properties.get(name, True)) is not False:
            yield Parameter(name, _alone(part, schema), name in required)


def _alone(child: object, root: Schema) -> Schema:
    """Give a part of a schema, with the definitions that it may refer to."""
    if not isinstance(child, Mapping):
        return {}
    if "$ref" not in json.dumps(child):
        return child
    return {**{keyword: root[keyword] for keyword in _DEFINITIONS if keyword in root}, **child}


def origin_of(tool: Tool) -> tuple[str, str]:
    """Give the tool in words, and the path of its schema."""
    return f"tool {tool.full_name!r}", f"{tool.path}.parameters"


def _tool_refusal(tool: Tool, keyword: str, reason: str) -> RequestError:
    return keyword_refusal(*origin_of(tool), [], keyword, reason)
