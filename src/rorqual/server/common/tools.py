"""Parses tools, and the choice among them, in OpenAI's APIs.

Chat Completions nests what Responses writes flat. Proxies mix the two, so both are read anywhere.
"""

from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from rorqual.core.errors import UnsupportedError
from rorqual.frontend.conversation import Tool, ToolChoice
from rorqual.prompt.parts import full_name
from rorqual.server.common.content import required
from rorqual.server.common.encoding import Json

TOOL_SEARCH = "tool_search"  # A type of tool, which the model sees as a function of that name.


class InputGrammar(msgspec.Struct, omit_defaults=True):
    syntax: str | None = None
    definition: str | None = None
    grammar: "InputGrammar | None" = None


class ToolSpec(msgspec.Struct, omit_defaults=True):
    type: str | None = None
    function: "ToolSpec | None" = None
    custom: "ToolSpec | None" = None
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    input_schema: Json | None = None  # Anthropic's name, which some clients send here too.
    strict: bool | None = None
    defer_loading: bool | None = None
    format: InputGrammar | None = None  # Of a custom tool's text.
    tools: "list[ToolSpec] | None" = None  # A namespace's.
    execution: str | None = None  # Who runs a tool search.

    @property
    def is_tool_search(self) -> bool:
        return self.type == TOOL_SEARCH and self.execution == "client"


class ToolChoiceSpec(msgspec.Struct):
    type: str | None = None
    function: "ToolChoiceSpec | None" = None
    custom: "ToolChoiceSpec | None" = None
    allowed_tools: "ToolChoiceSpec | None" = None
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "list[ToolChoiceSpec] | None" = None

    def full_name(self, path: str) -> str:
        named = self.function or self.custom or self
        return full_name(named.namespace, required(named.name, f"{path}.name"))


GivenChoice = Literal["auto", "none", "required", "any"] | ToolChoiceSpec | None

MODES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "required": "required",
    "any": "required",
}
_CALLABLE = (None, "function", "custom")


def read_tools(specs: Sequence[ToolSpec] | None, path: str) -> list[Tool]:
    """Read the tools that the model can call. Hosted ones, such as web search, are left out."""
    # No one would ever load the tools that wait for a hosted search.
    defers = not any(spec.type == TOOL_SEARCH and not spec.is_tool_search for spec in specs or ())
    return list(_tools(specs or (), path, None, defers))


def read_choice(given: GivenChoice, parallel: bool | None, path: str) -> ToolChoice:
    parallel = parallel is not False
    if not isinstance(given, ToolChoiceSpec):
        return ToolChoice(MODES[given or "auto"], None, parallel)
    if given.type in MODES:  # As Anthropic spells it.
        return ToolChoice(MODES[given.type], None, parallel)
    if given.type in (*_CALLABLE, "tool"):
        return ToolChoice("required", [given.full_name(path)], parallel)
    if given.type != "allowed_tools":
        raise UnsupportedError(path, f"forcing a tool of type {given.type!r:.40}")
    allowed = given.allowed_tools or given
    names = [
        tool.full_name(f"{path}.tools[{index}]")
        for index, tool in enumerate(required(allowed.tools, f"{path}.tools"))
        if tool.type in _CALLABLE
    ]
    if not names and allowed.mode == "auto":
        return ToolChoice("none")
    return ToolChoice(allowed.mode, names, parallel)


def _tools(
    specs: Sequence[ToolSpec], path: str, namespace: str | None, defers: bool
) -> Iterator[Tool]:
    for index, spec in enumerate(specs):
        at = f"{path}[{index}]"
        if spec.type == "namespace":
            group = full_name(namespace, required(spec.name, f"{at}.name"))
            yield from _tools(spec.tools or (), f"{at}.tools", group, defers)
        elif spec.is_tool_search:
            yield Tool(TOOL_SEARCH, spec.description or "", spec.parameters, path=at)
        elif spec.type in _CALLABLE or spec.function:
            tool = spec.function or spec.custom or spec
            at += ".function" if spec.function else ".custom" if spec.custom else ""
            yield Tool(
                tool.name or "",
                _description(tool),
                tool.parameters or tool.input_schema,
                strict=bool(tool.strict or spec.strict),
                namespace=namespace,
                custom=spec.type == "custom",
                deferred=defers and bool(tool.defer_loading or spec.defer_loading),
                path=at,
            )


def _description(tool: ToolSpec) -> str:
    """Describe a tool. A custom one's grammar is often all that says what its text is like."""
    description = tool.description or ""
    if tool.format and (grammar := tool.format.grammar or tool.format).definition:
        description += f"\n\nThe input follows this {grammar.syntax} grammar:\n{grammar.definition}"
    return description
