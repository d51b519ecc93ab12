"""JSON Schemas, as far as llguidance can enforce them."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from llguidance import LLMatcher

from rorqual.errors import RequestError
from rorqual.prompt.conversation import Tool

Schema = Mapping[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$id", "$comment"}
_FLAT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
_MOST_TRIED = 1000  # Parts of one schema, in the search for a fault.
# Room to indent, but not to run on for ever.
_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}


class Parameter(NamedTuple):
    name: str | None  # None stands for any number of parameters, of any name.
    schema: Schema
    required: bool = False


def with_options(schema: Schema) -> Schema:
    return {**schema, "x-guidance": _OPTIONS}


def arguments_schema(tool: Tool) -> Schema:
    """Only a strict tool is held to its schema, so the others cost nothing."""
    if not (tool.custom or tool.strict):
        return {"type": "object"}
    if tool.schema.get("type", "object") != "object":
        raise _tool_refusal(tool, "type", "a tool's arguments are an object")
    return {"type": "object", **tool.schema}


def check_tool(tool: Tool) -> None:
    check_schema(arguments_schema(tool), *_owner(tool))


def is_any_string(schema: Schema) -> bool:
    keywords = schema.keys() - _ANNOTATIONS - {*_DEFINITIONS}
    return keywords == {"type"} and schema["type"] == "string"


def parameters_of(tool: Tool) -> list[Parameter]:
    """For a dialect that writes each parameter by itself."""
    if not (tool.custom or tool.strict):
        return [Parameter(None, {})]
    schema = tool.schema
    keywords = {"$ref"} if '"$ref": "#"' in json.dumps(schema) else schema.keys()
    if beyond := keywords - _FLAT:
        raise _tool_refusal(tool, min(beyond), "this model writes each parameter by itself")
    required = schema.get("required", ())
    properties = {**dict.fromkeys(required, True), **schema.get("properties", {})}
    return [
        Parameter(name, _alone(properties[name], schema), name in required)
        for name in dict.fromkeys((*schema.get("properties", ()), *required))
        if properties[name] is not False
    ]


def check_schema(schema: Schema, owner: str, path: str) -> None:
    """Raise an error that names the property and keyword, unless all can be enforced."""
    if not (reason := _complaint(schema)):
        return
    steps: list[str] = []
    node = schema
    while found := next(_faulty_children(node, schema), None):
        more, node, reason = found
        steps += more
    # The culprit is a keyword without which the rest would do, or else one that fails alone.
    keywords = sorted(islice(node, _MOST_TRIED), key=lambda keyword: keyword == "type")
    cures = (k for k in keywords if not _complaint(_alone(_without(node, k), schema)))
    loners = (k for k in keywords if _complaint(_alone({k: node[k]}, schema)))
    raise _refusal(owner, path, steps, next(cures, None) or next(loners, keywords[0]), reason)


def last_line(complaint: str) -> str:
    """The cause, without the excerpt of a pattern that llguidance puts before it."""
    lines = complaint.strip().splitlines()
    causes = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return (causes or lines)[0].split(". Enable")[0][:200]


def _complaint(schema: Schema) -> str:
    grammar = json.dumps({"grammars": [{"json_schema": with_options(schema)}]})
    complaint = LLMatcher.validate_grammar(grammar)
    return complaint and last_line(complaint)


def _faulty_children(node: Schema, root: Schema) -> Iterator[tuple[list[str], Schema, str]]:
    for steps, child in islice(_children(node), _MOST_TRIED):
        if isinstance(child, Mapping) and (reason := _complaint(_alone(child, root))):
            yield steps, child, reason


def _children(node: Schema) -> Iterator[tuple[list[str], object]]:
    for keyword in (*_DEFINITIONS, "properties", "patternProperties"):
        if isinstance(named := node.get(keyword), Mapping):
            yield from (([keyword, name], child) for name, child in named.items())
    for keyword in ("anyOf", "allOf", "oneOf", "prefixItems"):
        if isinstance(listed := node.get(keyword), list):
            yield from (([f"{keyword}[{place}]"], child) for place, child in enumerate(listed))
    yield from (([keyword], node.get(keyword)) for keyword in ("items", "additionalProperties"))


def _alone(child: object, root: Schema) -> Schema:
    """A part of a schema, with the definitions that it may refer to."""
    if not isinstance(child, Mapping):
        return {}
    if "$ref" not in json.dumps(child):
        return child
    return {**{keyword: root[keyword] for keyword in _DEFINITIONS if keyword in root}, **child}


def _without(schema: Schema, keyword: str) -> Schema:
    return {key: value for key, value in schema.items() if key != keyword}


def _owner(tool: Tool) -> tuple[str, str]:
    return f"tool {tool.full_name!r}", f"{tool.path}.parameters"


def _tool_refusal(tool: Tool, keyword: str, reason: str) -> RequestError:
    return _refusal(*_owner(tool), [], keyword, reason)


def _refusal(owner: str, path: str, steps: list[str], keyword: str, reason: str) -> RequestError:
    place = f" at {'.'.join(steps)[-200:]}" if steps else ""
    return RequestError(
        f"{owner}: the keyword {keyword[:60]!r}{place} cannot be enforced: {reason}",
        ".".join((path, *steps, keyword))[:400],
    )
